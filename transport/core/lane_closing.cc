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
  if (!live()) return;
  deadline_ = std::min(deadline_, deadline);
  const bool first = !std::exchange(retiring_, true);
  RestartHandshake();
  if (!first) return;
  ++core_.counters().lanes_retired;
  news_.Defer();
}

void Lane::Close(std::string_view close_reason) {
  if (!live()) return;
  close_reason_ = close_reason;
  End({Code::kInterrupted, "the lane was closed"}, true);
}

void Lane::OnPeerLost(const Status& reason) {
  peer_ = nullptr;
  acknowledged_ = true;
  Break(reason);
  AdvanceClosing();
}

void Lane::OnCloseFrame(const Frame& frame) {
  // Frames repeat and overtake each other, so the first final report stands.
  if (theirs_ == Drain::kPending) theirs_ = frame.drain;
  if (live()) {
    const bool orderly = frame.code == Code::kClosed;
    closed_by_peer_ = orderly;
    if (orderly) peers_close_reason_ = frame.reason;
    End({Code::kInterrupted, orderly ? "the peer closed the lane"
                                     : "the peer broke the lane: " + Printable(frame.reason)},
        orderly);
  }
  AdvanceClosing();
}

void Lane::End(const Status& reason, bool orderly) {
  if (!live()) return;
  // The accepting side posts only after the dialler was ready, and the dialler only after it was
  // sent the accepting side's keys.
  const bool is_unannounced = state_ == State::kPreparing;
  if (is_unannounced || is_public_ || (dials_ && !was_ready_)) theirs_ = Drain::kQuiet;
  if (is_unannounced && dials_) acknowledged_ = true;
  if (is_unannounced && !dials_ && !orderly) {
    Send({.type = FrameType::kLaneRefuse, .code = Code::kUnavailable, .reason = reason.message()});
  }
  state_ = State::kDraining;
  may_post_ = false;
  reason_ = reason;
  orderly_ = orderly;
  deadline_ = core_.After(core_.settings().drain_timeout);
  while (LaneOp* op = queue_.PopFront()) Finish(*op);
  if (linked()) core_.blocked_.Remove(*this);

  core_.counters().quarantined_bytes += granted_bytes_;
  if (was_ready_ && !orderly) {
    ++core_.counters().lanes_broken;
    Report(Event::Kind::kLaneBroken, reason.message());
  }
  news_.Defer();
}

// Its session learns of everything here, so that none of its own calls comes back to it.
void Lane::TellSession() {
  if (state_ == State::kPreparing && prepared()) OnPrepared();
  if (state_ == State::kReady && retiring_ && !std::exchange(told_retiring_, true)) {
    LeaveKeeper({});
    if (dials_ || is_public_) session_->OnRetiring();
  }
  if (!live() && !std::exchange(told_broken_, true)) {
    LeaveKeeper(orderly_ ? Status() : reason_);
    if (session_) session_->OnBroken(reason_);
    AdvanceClosing();
    if (mine_ == Drain::kPending) RestartHandshake();
  }
  if (state_ == State::kFenced && !std::exchange(told_fenced_, true)) {
    while (!holds_.empty()) holds_.front()->Drop();
    if (const Shared<Session> session = std::move(session_)) {
      session->OnFenced();
      session->lane_ = nullptr;
    }
    if (own_memory_) own_memory_->Close();
    MaybeFinish();
  }
}

void Lane::AdvanceClosing() {
  if (state_ == State::kDraining) {
    const Drain said = mine_;
    if (mine_ == Drain::kPending && outstanding() == 0 && !failed_) mine_ = Drain::kQuiet;
    // Where the device can fence this lane alone, that is quicker than asking.
    const bool give_up = failed_ || theirs_ == Drain::kDirty || peer_ == nullptr ||
                         core_.now() >= deadline_ || (core_.limits().fences_alone && !orderly_);
    if (mine_ == Drain::kQuiet && theirs_ == Drain::kQuiet) {
      Fence(Quiet::kYes);
    } else if (give_up) {
      if (mine_ == Drain::kPending) mine_ = Drain::kDirty;
      Fence(Quiet::kNo);
    }
    if (mine_ != said || state_ != State::kDraining) RestartHandshake();
  }
  MaybeFinish();
}

void Lane::Fence(Quiet quiet) {
  state_ = State::kFencing;
  fence_ = quiet;
  deadline_ = kNever;
  ++(quiet == Quiet::kYes ? core_.counters().fences_by_drain : core_.counters().fences_by_device);
  AdvanceCommands();
}

void Lane::AdvanceFence() {
  if (state_ != State::kFencing) return;
  if (link_state_ == LinkState::kOpen) {
    link_state_ = LinkState::kClosing;
    core_.device().CloseLink(link_, fence_);
  }
  if (link_state_ != LinkState::kNone || !grants_.empty()) return;
  FL_CHECK(outstanding() == 0);
  state_ = State::kFenced;
  core_.counters().quarantined_bytes -= granted_bytes_;
  if (was_ready_ && !orderly_) {
    Report(Event::Kind::kLaneFenced, FormatSize(granted_bytes_) + " left quarantine");
  }
  news_.Defer();
}

// The lane is forgotten only after the peer has our close frame. That is why a frame for an unknown
// lane may be answered "quiet": a peer that had to hear "dirty" has heard it.
void Lane::MaybeFinish() {
  if (!told_fenced_ || !acknowledged_ || std::exchange(finished_, true)) return;
  timer_.Cancel();
  if (peer_ != nullptr) std::exchange(peer_, nullptr)->RemoveLane(name_);
  core_.closed_lanes_.push_back(id_);
  core_.free_timer_.Defer();
}

void Lane::LeaveKeeper(const Status& reason) {
  if (keeper_ != nullptr) std::exchange(keeper_, nullptr)->OnLaneGone(reason, carried_traffic_);
}

void Lane::Report(Event::Kind kind, std::string_view detail) {
  if (is_public_) return;
  core_.reporter().Report(LogLevel::kInfo, kind, peer_name_, Number(peer_incarnation_),
                          Number(name_), detail);
}

}  // namespace fenceline::internal
