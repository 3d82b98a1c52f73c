#include "transport/core/lane_keeper.h"

#include <algorithm>
#include <utility>

#include "transport/core/core.h"

namespace fenceline::internal {
namespace {

// Lanes that work between their faults are replaced at once this often, and from then on this many
// times in the longest back-off. Each rebuild takes time from the peer's other clients.
constexpr int kRebuildBurst = 32;
constexpr int kRebuildsPerBackoff = 3;
constexpr int kDisplacementsPerBackoff = 10;  // There was nothing wrong with those.

}  // namespace

LaneKeeper::LaneKeeper(Core& core, const std::string& address, std::string service, Owner& owner,
                       std::optional<uint32_t> rail)
    : core_(core),
      peer_(core.DialledPeer(address)),
      service_(std::move(service)),
      owner_(owner),
      rail_(rail),
      turn_(core.keepers_made_++),
      timer_(core.timers(), [this] { Open(); }) {
  ++core.keepers_;
  peer_.AddKeeper(*this);
  timer_.Set(core.now());
}

LaneKeeper::~LaneKeeper() {
  if (lane_ != nullptr) lane_->ForgetKeeper();
  --core_.keepers_;
  peer_.RemoveKeeper(*this);
}

// One that is backing off goes on doing so.
void LaneKeeper::Retry() {
  if (!timer_.pending()) timer_.Set(core_.now());
}

void LaneKeeper::OnPeerUp() {
  backoff_ = {};
  has_failed_ = false;
  dead_ends_ = 0;
  owner_.OnNoLane({{Code::kUnavailable, "the peer has answered, and has not opened a lane yet"}});
  timer_.Set(core_.now());
}

void LaneKeeper::OnPeerDown() {
  if (!peer_.outage().reason.ok()) owner_.OnNoLane(peer_.outage());
}

// A failure says more.
void LaneKeeper::OnPeerBusy() {
  if (!has_ready_lane() && !has_failed_) owner_.OnNoLane({PeerIsBusy()});
}

void LaneKeeper::Open() {
  if (lane_ != nullptr) return;
  if (!peer_.up()) return OnPeerDown();
  if (!owner_.MayOpen()) return;
  opened_at_ = core_.now();
  const Result<Lane*> lane = core_.NewLane(&peer_, owner_.NewSession());
  if (!lane.ok()) return OnLaneGone({.reason = lane.status()});
  lane_ = *lane;
  lane_->Dial(*this, service_, NextRoute());
}

// A rail meets the peer's rail of the same number, as cabling often demands. Once each of ours has
// failed that way, every other round tries the next of the peer's, who takes it modulo its own.
Lane::Route LaneKeeper::NextRoute() {
  const auto rails = static_cast<uint32_t>(core_.limits().rails());
  const uint32_t rail = rail_.value_or(turn_++ % rails);
  const uint32_t round = rail_ ? dead_ends_ : dead_ends_ / rails;
  const uint32_t offset = round % 2 == 0 && !owner_.HasAnotherRail() ? round / 2 : 0;
  return {.rail = rail, .peers_rail = static_cast<uint8_t>(rail + offset), .stalls = stalls_};
}

bool LaneKeeper::OnLaneReady() { return std::exchange(was_ready_, true); }

void LaneKeeper::OnLaneGone(const Record& record) {
  lane_ = nullptr;
  has_failed_ = !record.reason.ok() && !record.was_displaced;
  if (has_failed_) ++core_.counters().lanes_given_up;
  if (record.was_useful) dead_ends_ = 0;
  if (!record.was_useful && !record.was_displaced && record.has_tried_the_path) ++dead_ends_;
  if (record.has_stalled) {
    stalls_ = std::min(stalls_ + 1, kMostStallDoublings);
  } else if (record.was_useful && !record.was_displaced) {
    stalls_ = 0;
  }
  timer_.Set(core_.After(NextPause(record)));
  if (record.reason.ok()) return;
  const Status& reason = record.reason;
  core_.reporter().Log(LogLevel::kDebug, "{}: no lane: {}", peer_.name(), reason.message());
  const bool is_refused = reason.code() == Code::kRefused;
  owner_.OnNoLane({.reason = reason,
                   .fails_work = is_refused,
                   .ends_handover = is_refused || record.found_no_service});
}

Duration LaneKeeper::NextPause(const Record& record) {
  const Settings& settings = core_.settings();
  const Duration burst = settings.max_backoff / kRebuildsPerBackoff * kRebuildBurst;
  const Duration interval = settings.max_backoff /
                            (record.was_displaced ? kDisplacementsPerBackoff : kRebuildsPerBackoff);
  allowance_ = std::clamp(allowance_, core_.now() - burst, core_.now()) + interval;
  if (record.was_useful || core_.now() - opened_at_ > settings.stall_timeout) backoff_ = {};
  const Duration backoff =
      record.was_displaced ? Duration::zero()
                           : internal::NextPause(backoff_, settings.max_backoff, core_.random());
  return std::max(backoff, Until(core_.now(), allowance_));
}

}  // namespace fenceline::internal
