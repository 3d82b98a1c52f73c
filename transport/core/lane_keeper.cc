#include "transport/core/lane_keeper.h"

#include <utility>

#include "transport/core/core.h"

namespace fenceline::internal {

LaneKeeper::LaneKeeper(Core& core, const std::string& address, std::string service, Owner& owner,
                       std::optional<uint32_t> rail)
    : core_(core),
      peer_(core.DialledPeer(address)),
      service_(std::move(service)),
      owner_(owner),
      rail_(rail),
      turn_(core.keepers_made_++),
      timer_(core.timers(), [this] { Open(); }) {
  peer_.AddKeeper(*this);
  timer_.Set(core.now());
}

LaneKeeper::~LaneKeeper() {
  if (lane_ != nullptr) lane_->ForgetKeeper();
  peer_.RemoveKeeper(*this);
}

// One that is backing off goes on doing so.
void LaneKeeper::Retry() {
  if (!timer_.pending()) timer_.Set(core_.now());
}

void LaneKeeper::OnPeerUp() {
  backoff_ = {};
  has_failed_ = false;
  owner_.OnNoLane({Code::kUnavailable, "the peer answered, but has not opened a lane yet"});
  timer_.Set(core_.now());
}

void LaneKeeper::Open() {
  if (lane_ != nullptr || !peer_.up() || !owner_.MayOpen()) return;
  const uint32_t rail = rail_.value_or(turn_++ % core_.limits().rails());
  const Result<Lane*> lane = core_.NewLane(&peer_, owner_.NewSession());
  if (!lane.ok()) return OnLaneGone(lane.status(), false);
  lane_ = *lane;
  lane_->Dial(*this, service_, rail);
}

bool LaneKeeper::OnLaneReady() { return std::exchange(was_ready_, true); }

// A lane that worked is replaced at once, however often that happens. Only failed tries back off.
void LaneKeeper::OnLaneGone(const Status& reason, bool carried_traffic) {
  lane_ = nullptr;
  has_failed_ = !reason.ok();
  if (carried_traffic) backoff_ = {};
  timer_.Set(core_.After(NextPause(backoff_, core_.settings().max_backoff, core_.random())));
  if (reason.ok()) return;
  core_.reporter().Log(LogLevel::kDebug, "{}: no lane: {}", peer_.name(), reason.message());
  owner_.OnNoLane(reason);
}

}  // namespace fenceline::internal
