#pragma once

#include <fenceline/status.h>

#include <optional>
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
    virtual Session& NewSession() = 0;
    // Why there is no lane. The keeper goes on trying, also after kRefused.
    virtual void OnNoLane(const Status& reason) = 0;
    // If not, the keeper waits for Retry().
    virtual bool MayOpen() { return true; }

   protected:
    ~Owner() = default;
  };

  // With no `rail` it takes them in turn, and so leaves one that fails.
  LaneKeeper(Core& core, const std::string& address, std::string service, Owner& owner,
             std::optional<uint32_t> rail = {});
  // Leaves the present lane open; its session closes it.
  ~LaneKeeper();

  void Retry();
  // Its last try at a lane, since the peer came up.
  bool has_failed() const { return has_failed_; }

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
  const std::optional<uint32_t> rail_;
  uint32_t turn_;
  Lane* lane_ = nullptr;
  bool has_failed_ = false;
  bool was_ready_ = false;
  Duration backoff_{};
  Timer timer_;
};

}  // namespace fenceline::internal
