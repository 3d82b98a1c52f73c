#pragma once

#include <fenceline/status.h>

#include <memory>
#include <string>

#include "transport/base/list.h"
#include "transport/core/lane.h"
#include "transport/core/timers.h"

namespace fenceline::internal {

// Keeps one lane open to a service of a peer. It dials the peer, and opens a new generation
// whenever the last one breaks or starts to retire, without waiting for that one's fence.
class LaneKeeper : public ListNode<LaneKeeper> {
 public:
  class Owner {
   public:
    virtual std::shared_ptr<LaneUser> NewLaneUser() = 0;
    // Why there is no lane. The keeper goes on trying, also after kRefused.
    virtual void OnNoLane(const Status& reason) = 0;

   protected:
    ~Owner() = default;
  };

  LaneKeeper(Core& core, const std::string& address, std::string service, Owner& owner);
  // Leaves the present lane open; its user closes it.
  ~LaneKeeper();

  void OnPeerUp();
  void OnPeerDown(const Status& reason) { owner_.OnNoLane(reason); }
  // Returns whether this lane replaces an earlier one.
  bool OnLaneReady();
  void OnLaneGone(const Status& reason, bool carried_traffic);

 private:
  void Open();

  Core& core_;
  Peer& peer_;
  const std::string service_;
  Owner& owner_;
  Lane* lane_ = nullptr;
  bool was_ready_ = false;
  Duration backoff_{};
  Timer timer_;
};

}  // namespace fenceline::internal
