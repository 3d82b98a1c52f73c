#pragma once

#include <fenceline/status.h>

#include <optional>
#include <string>

#include "transport/base/list.h"
#include "transport/core/lane.h"
#include "transport/core/outage.h"
#include "transport/core/timers.h"

namespace fenceline::internal {

// Keeps one lane open to a service of a peer. It dials the peer, and opens a new generation
// whenever the last one breaks or starts to retire, without waiting for that one's fence.
class LaneKeeper : public ListNode<LaneKeeper> {
 public:
  class Owner {
   public:
    virtual Session& NewSession() = 0;
    virtual void OnNoLane(const Outage& outage) = 0;
    // If not, the keeper waits for Retry().
    virtual bool MayOpen() { return true; }
    // If so, this keeper waits for its rail's counterpart, and tries no other rail of the peer's.
    virtual bool HasAnotherRail() { return false; }

   protected:
    ~Owner() = default;
  };

  // How a generation has fared.
  struct Record {
    Status reason;  // Success if it was closed or is retiring.
    bool was_useful = false;
    bool was_displaced = false;
    bool has_stalled = false;
    bool has_tried_the_path = false;
    bool found_no_service = false;
  };

  // With no `rail` it takes them in turn, and so leaves one that fails.
  LaneKeeper(Core& core, const std::string& address, std::string service, Owner& owner,
             std::optional<uint32_t> rail = {});
  // Leaves the present lane open; its session closes it.
  ~LaneKeeper();

  void Retry();
  // Its last try at a lane, since the peer came up.
  bool has_failed() const { return has_failed_; }
  bool has_ready_lane() const { return lane_ != nullptr && lane_->ready(); }

  void OnPeerUp();
  void OnPeerDown();
  void OnPeerBusy();
  // Returns whether this lane replaces an earlier one.
  bool OnLaneReady();
  void OnLaneGone(const Record& record);

 private:
  void Open();
  Lane::Route NextRoute();
  Duration NextPause(const Record& record);

  Core& core_;
  Peer& peer_;
  const std::string service_;
  Owner& owner_;
  const std::optional<uint32_t> rail_;
  uint32_t turn_;
  Lane* lane_ = nullptr;
  bool has_failed_ = false;
  bool was_ready_ = false;
  TimePoint opened_at_;
  Duration backoff_{};
  // Each rebuild moves it on. One that would take it past the present has to wait.
  TimePoint allowance_ = TimePoint::min();
  uint32_t dead_ends_ = 0;  // Generations in a row that have carried nothing.
  uint32_t stalls_ = 0;
  Timer timer_;
};

}  // namespace fenceline::internal
