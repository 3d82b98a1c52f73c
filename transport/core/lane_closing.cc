// How a lane ends: it drains if it can, and the device fences if it cannot. Time alone never
// returns memory; the drain timeout only decides which of the two does.
#include <algorithm>
#include <utility>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/core/core.h"
#include "transport/core/lane.h"
#include "transport/core/lane_keeper.h"

namespace fenceline::internal {

void Lane::Retire(TimePoint deadline) {
  // The dialler may be using a lane that is not ready on our side, so it is asked once that is.
  if (state_ < State::kReady && (dials_ || deadline != kNever)) Close();
  if (state_ > State::kReady) return;
  deadline_ = std::min(deadline_, deadline);
  const bool first = !std::exchange(retiring_, true);
  SpeakAfresh();
  if (!first) return;
  ++core_.counters().lanes_retired;
  LeaveKeeper({});
  if (dials_) user_->OnRetiring();
}

void Lane::Close(std::string_view last_word) {
  if (state_ > State::kReady) return;
  last_word_ = last_word;
  End({Code::kInterrupted, "the lane was closed"}, true);
}

void Lane::Break(const Status& reason) { End(reason, false); }

void Lane::OnPeerLost(const Status& reason) {
  peer_ = nullptr;
  acknowledged_ = true;
  Break(reason);
  AdvanceClosing();
}

void Lane::OnCloseFrame(const Frame& frame) {
  // Frames repeat and overtake each other, so the first final word stands.
  if (theirs_ == Drain::kPending) theirs_ = frame.drain;
  if (state_ <= State::kReady) {
    const bool orderly = frame.code == Code::kClosed;
    closed_by_peer_ = orderly;
    if (orderly) peers_last_word_ = frame.reason;
    End({Code::kInterrupted, orderly ? "the peer closed the lane"
                                     : "the peer broke the lane: " + Printable(frame.reason)},
        orderly);
  }
  AdvanceClosing();
}

void Lane::End(const Status& reason, bool orderly) {
  if (state_ > State::kReady) return;
  // The accepting side posts only after the dialler was ready, and the dialler only after it was
  // sent the accepting side's keys.
  if (dials_ ? !was_ready_ : state_ == State::kOpening) theirs_ = Drain::kQuiet;
  state_ = State::kDraining;
  reason_ = reason;
  orderly_ = orderly;
  deadline_ = Later(core_.now(), core_.settings().drain_timeout);
  while (queue_.PopFront() != nullptr) {
  }
  if (linked()) core_.blocked_.Remove(*this);

  core_.counters().quarantined_bytes += granted_bytes_;
  if (was_ready_ && !orderly) {
    ++core_.counters().lanes_broken;
    Report(Event::Kind::kLaneBroken, reason.message());
  }
  LeaveKeeper(orderly ? Status() : reason);
  user_->OnBroken(reason);
  AdvanceClosing();
  if (mine_ == Drain::kPending) SpeakAfresh();
}

void Lane::AdvanceClosing() {
  if (state_ == State::kDraining) {
    const Drain said = mine_;
    if (mine_ == Drain::kPending && outstanding_ == 0 && !failed_) mine_ = Drain::kQuiet;
    // Where the device can fence this lane alone, that is quicker than asking.
    const bool give_up = failed_ || theirs_ == Drain::kDirty || peer_ == nullptr ||
                         core_.now() >= deadline_ || (core_.limits().fences_alone && !orderly_);
    if (mine_ == Drain::kQuiet && theirs_ == Drain::kQuiet) {
      Fence(Quiet::kYes);
    } else if (give_up) {
      if (mine_ == Drain::kPending) mine_ = Drain::kDirty;
      Fence(Quiet::kNo);
    }
    if (mine_ != said || state_ != State::kDraining) SpeakAfresh();
  }
  MaybeFinish();
}

void Lane::Fence(Quiet quiet) {
  state_ = State::kFencing;
  deadline_ = kNever;
  ++(quiet == Quiet::kYes ? core_.counters().fences_by_drain : core_.counters().fences_by_device);
  fence_events_left_ = grants_.size() + 1;
  for (const GrantRecord& grant : grants_) {
    if (!grant.revoking) core_.device().Revoke(grant.id, quiet);
  }
  if (link_) {
    core_.device().CloseLink(link_, quiet);
  } else {
    OnFenceEvent();
  }
}

void Lane::OnFenceEvent() {
  FL_CHECK(state_ == State::kFencing);
  if (--fence_events_left_ > 0) return;
  FL_CHECK(outstanding_ == 0);
  state_ = State::kFenced;
  core_.counters().quarantined_bytes -= granted_bytes_;
  if (was_ready_ && !orderly_) {
    Report(Event::Kind::kLaneFenced, FormatSize(granted_bytes_) + " left quarantine");
  }
  std::exchange(user_, nullptr)->OnFenced();
  MaybeFinish();
}

// The lane is forgotten only after the peer has our last word. That is why a frame for an unknown
// lane may be answered "quiet": a peer that had to hear "dirty" has heard it.
void Lane::MaybeFinish() {
  if (state_ != State::kFenced || !acknowledged_ || std::exchange(finished_, true)) return;
  timer_.Cancel();
  if (peer_ != nullptr) std::exchange(peer_, nullptr)->RemoveLane(name_);
  core_.dead_lanes_.push_back(id_);
}

void Lane::LeaveKeeper(const Status& reason) {
  if (keeper_ != nullptr) std::exchange(keeper_, nullptr)->OnLaneGone(reason, carried_traffic_);
}

void Lane::Report(Event::Kind kind, std::string_view detail) {
  core_.reporter().Report(LogLevel::kInfo, kind, peer_name_, Number(peer_incarnation_),
                          Number(name_), detail);
}

}  // namespace fenceline::internal
