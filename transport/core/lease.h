// The one owner of memory that the network may touch.
//
//   lent --Recall()--> asking --the peer confirms, or the work completes--> returned
//                         \--not within drain_timeout--> fencing --the device's event--> returned
//
// A lane holds a lease while it has work on those bytes, or its peer may reach them. The lease is
// returned only when no lane holds it, and a lane that has ended lets go only at its fence. So a
// transport says when it has finished with memory, and cannot hand it back early.
#pragma once

#include <fenceline/state.h>

#include <cstddef>
#include <optional>
#include <string_view>

#include "transport/base/list.h"
#include "transport/core/timers.h"

namespace fenceline::internal {

class Core;
class Lane;
class Lease;
class Machine;
class Oldest;
class Region;
struct Grant;

// One lane's claim on one lease.
struct Hold : ListNode<Lease>, ListNode<Lane> {
  void Release() {
    if (--count == 0) Drop();
  }
  void Drop();

  Lease* lease = nullptr;
  Lane* lane = nullptr;
  size_t count = 0;
  Grant* sole_grant = nullptr;  // Revoking it fences the lease, and spares the lane.
};

// It is used again after it has been returned.
class Lease : public ListNode<Lease> {
 public:
  explicit Lease(Core& core);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  // `borrower` is the machine that the user has lent the memory to, and is held until the return.
  void Lend(Region& region, Machine* borrower);
  bool lent() const { return region_ != nullptr; }
  Region& region() const { return *region_; }

  // Each count is released once, or by the lane's fence. The lane must not have ended.
  Hold& HoldOn(Lane& lane, size_t count = 1);
  void Release(const Lane& lane) { HoldOf(lane)->Release(); }
  bool held() const { return !holds_.empty(); }

  // These three do nothing once it is returned, and each may return it at once.
  // No new lane will hold it. Those that do are given any time.
  void Seal();
  // The same, but they are fenced if they still hold it after Settings::drain_timeout.
  void Recall();
  // The same, now.
  void Fence();

  // The memory's owner wants it back. Cancel the work, which recalls the lease.
  virtual void OnWanted() { Fence(); }
  // If so, the owner waits a moment before it asks.
  virtual bool ends_by_itself() const { return true; }

  // For one that is lent. It also shows its operation, if that waits only for this.
  EngineState::Lease Describe(Oldest& oldest) const;

 protected:
  ~Lease() { FL_CHECK(!lent()); }

  // These only take note: they are called from within lanes.
  virtual void OnReturned() = 0;
  virtual void OnFencing() {}
  // What it is lent for.
  virtual std::string_view purpose() const = 0;

 private:
  friend struct Hold;
  Hold* HoldOf(const Lane& lane) const;
  void ReturnIfFree();

  Core& core_;
  Region* region_ = nullptr;
  Machine* borrower_ = nullptr;
  List<Hold, Lease> holds_;
  TimePoint lent_at_;
  TimePoint sealed_at_;
  bool sealed_ = false;
  Timer fence_timer_;
};

}  // namespace fenceline::internal
