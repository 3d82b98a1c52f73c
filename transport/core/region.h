#pragma once

#include <fenceline/bytes.h>
#include <fenceline/engine.h>

#include <cstddef>
#include <map>
#include <span>
#include <vector>

#include "transport/base/pages.h"
#include "transport/core/lease.h"
#include "transport/core/machine.h"
#include "transport/device.h"

namespace fenceline::internal {

using LaneId = Id<Lane>;

// Memory that is registered with the device, or on its way there: the user's, or our own. Lanes may
// be given it at once, and wait for the registration.
//
// A Memory of several regions is its first, which holds the others. Leases of any of their bytes
// are on the first, so that they cost the same however many there are.
class Region final : public Counted {
 public:
  Region(Core& core, const MemoryRange& range, Pages pages = {});
  // Our own, in place of `like.bytes`. It stays mapped for as long as the region is held.
  static Result<Region*> Allocate(Core& core, size_t bytes, MemoryRange like);

  // The first region of `memory`, if it is registered with `core`.
  static Result<Region*> FirstOf(const Memory& memory, const Core& core);
  // The same, for a transport that takes only one.
  static Result<Region*> Of(const Memory& memory, const Core& core);
  // For memory that has passed that check.
  static Region& Behind(const Memory& memory) { return *memory.handle_; }
  // As Of(), for a transport that may copy from it.
  static Result<Region*> OfHost(const Memory& memory, const Core& core);

  // For the first region of a Memory.
  void Add(Region& next) { others_.emplace_back(next); }
  size_t count() const { return 1 + others_.size(); }
  Region& operator[](size_t index) { return index == 0 ? *this : *others_[index - 1]; }
  // Fails unless all are equally large, as one list of pages needs.
  Status CheckEqualSizes() const;

  const MemoryRange& range() const { return range_; }
  std::span<std::byte> bytes() const { return range_.bytes; }
  bool Contains(Bytes part) const;
  // Fails if it is known to have been freed.
  Status CheckAllocated() const;
  // Of them all together. It fails if one lies outside.
  Result<size_t> SizeOf(std::span<const Bytes> pieces) const;
  // The device only reads the source of a write, so `part` may be the user's constant bytes.
  Segment Part(Bytes part) const { return {const_cast<std::byte*>(part.data()), part.size(), id_}; }

  bool registering() const { return state_ == State::kRegistering; }
  // Why the device has refused it.
  const Status& status() const { return status_; }
  // Calls its OnRegistered().
  void ReportTo(Machine& machine) { watcher_ = machine; }

  // Ending it: take no new leases, and ask for those that are out until there is none. Then
  // Close(), which revokes the grants of it and those that it holds, and deregisters them.
  void AskForLeases(bool also_those_that_end_by_themselves);
  bool ending() const { return ending_; }
  bool has_leases() const { return !leases_.empty(); }
  void Close();
  bool deregistered() const { return state_ == State::kGone; }

  RailSet near_rails;  // As MemoryRange's.

 private:
  friend class Core;
  friend class Lane;
  friend class Lease;
  enum class State : uint8_t { kRegistering, kRegistered, kDeregistering, kGone };

  // Lanes that have a grant on it, or wait for it.
  void AddUser(LaneId lane) { ++users_[lane]; }
  void RemoveUser(LaneId lane);
  void OnRegistered(const CommandResult& result);
  void MaybeDeregister();
  void OnDeregistered();

  const MemoryRange range_;
  const Pages pages_;
  const RegionId id_;
  State state_ = State::kRegistering;
  Status status_;
  Shared<Machine> watcher_;
  std::vector<Shared<Region>> others_;
  List<Lease> leases_;
  std::map<LaneId, size_t> users_;
  bool ending_ = false;
  bool closing_ = false;
};

}  // namespace fenceline::internal
