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
namespace {

Status EndpointReplaced() {
  return {Code::kInterrupted, "its endpoint was replaced, to fence another lane"};
}

}  // namespace

void Lane::Retire(TimePoint deadline) {
  // The dialler may be using a lane that is not ready on our side, so it is asked once that is.
  if (state_ < State::kReady && deadline != kNever) Displace(EndpointReplaced());
  if (state_ < State::kReady && dials_) Close();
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
  End({Code::kInterrupted, "the lane was closed"}, Ending::kClosed);
}

void Lane::OnPeerLost(const Status& reason, Ending ending) {
  peer_ = nullptr;
  acknowledged_ = true;
  if (live()) {
    End(reason, ending);
    has_tried_the_path_ = false;
  } else if (awaits_cause_) {
    ending_ = ending;
    StopAwaitingCause();
  }
  AdvanceClosing();
}

// The peer may have fenced its end for a reason that is not this lane's. It says so first, but the
// device may be quicker than the control plane.
void Lane::OnDeviceError(const Status& reason, WorkError error) {
  if (!live()) return;
  error_ = error;
  erred_at_ = core_.now();
  if (!peers_failure_.ok()) return Break(peers_failure_);
  // The dialler is ready first.
  const bool may_be_in_use = dials_ ? was_ready_ : takes_arrivals();
  const std::string& advice = core_.limits().retry_advice;
  Break(error != WorkError::kRetryExceeded || advice.empty()
            ? reason
            : Status(reason.code(), reason.message() + "; " + advice, reason.vendor_code()));
  awaits_cause_ = may_be_in_use && peer_ != nullptr;
  // Long enough for TCP to send that frame again.
  if (awaits_cause_) cause_timer_.Set(core_.After(core_.settings().stall_timeout / 2));
}

void Lane::OnCloseFrame(const Frame& frame) {
  // Frames repeat and overtake each other, so the first final report stands.
  if (theirs_ == Drain::kPending) theirs_ = frame.drain;
  if (!live()) {
    closed_by_peer_ = closed_by_peer_ || (was_displaced() && frame.ending == Ending::kClosed);
    if (awaits_cause_ && frame.ending == Ending::kDisplaced) ending_ = frame.ending;
    if (awaits_cause_) StopAwaitingCause();
  } else if (frame.ending == Ending::kClosed) {
    closed_by_peer_ = true;
    peers_close_reason_ = frame.reason;
    End({Code::kInterrupted, "the peer closed the lane"}, Ending::kClosed);
  } else if (frame.ending == Ending::kDisplaced) {
    Displace({Code::kInterrupted, "the peer replaced the lane: " + Printable(frame.reason)});
  } else {
    // Its error may be the echo of what our own device is about to report.
    peers_failure_ = {Code::kInterrupted, "the peer broke the lane: " + Printable(frame.reason)};
    cause_timer_.Soon();
  }
  AdvanceClosing();
}

// A third party can close a busy peer's endpoint, which that peer finds out only when it is back.
void Lane::OnCauseOverdue() {
  const bool is_needed = awaits_cause_ && session_ && session_->needs_cause();
  if (!is_needed || peer_->HasRunSince(erred_at_)) return StopAwaitingCause();
  cause_timer_.Set(core_.After(peer_->last_busy() == core_.now() ? core_.settings().max_backoff
                                                                 : core_.settings().drain_timeout));
}

void Lane::StopAwaitingCause() {
  cause_timer_.Cancel();
  if (live()) Break(peers_failure_);
  awaits_cause_ = false;
  news_.Defer();
}

void Lane::End(const Status& reason, Ending ending) {
  if (!live()) return;
  // The accepting side posts only after the dialler was ready, and the dialler only after it was
  // sent the accepting side's keys.
  const bool is_unannounced = state_ == State::kPreparing;
  if (is_unannounced || is_public_ || (dials_ && !was_ready_)) theirs_ = Drain::kQuiet;
  if (is_unannounced && dials_) acknowledged_ = true;
  if (is_unannounced && !dials_ && ending == Ending::kBroken) {
    Send({.type = FrameType::kLaneRefuse, .code = Code::kInterrupted, .reason = reason.message()});
  }
  has_tried_the_path_ = !is_unannounced;
  state_ = State::kDraining;
  may_post_ = false;
  reason_ = reason;
  ending_ = ending;
  cause_timer_.Cancel();
  // A fence of the device would replace the peer's endpoint too, and that its own peers', and so
  // on.
  const bool is_patient =
      !core_.limits().fences_alone &&
      (was_displaced() || closed_by_peer_ || (makes_way_ && ending == Ending::kClosed));
  deadline_ = core_.After(is_patient ? patience() : core_.settings().drain_timeout);
  completed_at_last_look_ = completed_;
  while (LaneOp* op = queue_.PopFront()) Finish(*op);
  if (linked()) core_.blocked_.Remove(*this);

  core_.counters().quarantined_bytes += granted_bytes_;
  if (ending != Ending::kClosed) quarantined_at_ = core_.now();
  if (was_ready_ && ending != Ending::kClosed) {
    ++core_.counters().lanes_broken;
    if (was_displaced()) ++core_.counters().lanes_displaced;
    Report(Event::Kind::kLaneBroken, reason.message());
  }
  news_.Defer();
}

void Lane::DrainWithin(Duration limit) {
  if (state_ != State::kDraining) return;
  is_hurried_ = true;
  deadline_ = std::min(deadline_, core_.After(limit));
  if (!timer_.pending() || deadline_ < timer_.when()) timer_.Set(deadline_);
}

void Lane::HurryIfExpiring() {
  if (rotation_ != nullptr) AwaitKeyChange();
  if (!expiring_) return;
  Displace(EndpointReplaced());
  DrainWithin(core_.settings().hurry_timeout);
}

// A slow link finishes what it has begun, or it might never finish anything.
void Lane::OnClosingDeadline() {
  const bool may_wait = !is_hurried_ && !core_.limits().fences_alone && ending_ != Ending::kBroken;
  if (may_wait && IsMoving()) {
    deadline_ = core_.After(core_.settings().max_backoff);
    return SendHandshake();
  }
  if (live()) return Displace(EndpointReplaced());
  if (may_wait && peer_ != nullptr) peer_->OnOutOfPatience();
  is_out_of_time_ = true;
  AdvanceClosing();
}

Duration Lane::patience() const {
  return peer_ != nullptr ? peer_->patience() : core_.settings().stall_timeout;
}

bool Lane::IsMoving() {
  const bool has_completed = std::exchange(completed_at_last_look_, completed_) != completed_;
  return (has_completed && outstanding() > 0) ||
         (link_up_ && core_.device().IdleTime(link_) < core_.settings().drain_timeout);
}

// Its session learns of everything here, so that none of its own calls comes back to it.
void Lane::TellSession() {
  if (state_ == State::kPreparing && prepared()) OnPrepared();
  if (rotation_ != nullptr && live()) TellKeyChanges();
  if (state_ == State::kReady && retiring_ && !std::exchange(told_retiring_, true)) {
    LeaveKeeper({});
    if (dials_ || is_public_) session_->OnRetiring();
  }
  if (!live() && !std::exchange(told_broken_, true)) {
    LeaveKeeper(ending_ == Ending::kClosed ? Status() : reason_);
    if (session_) session_->OnBroken(reason_);
    AdvanceClosing();
    if (mine_ == Drain::kPending) RestartHandshake();
  }
  if (!live() && !awaits_cause_ && !std::exchange(told_cause_, true)) {
    if (ending_ == Ending::kBroken) Settle({.errors = 1});
    if (session_) session_->OnCauseKnown();
  }
  if (state_ != State::kFenced) return;
  while (!holds_.empty()) holds_.front()->Drop();
  if (told_cause_ && !std::exchange(told_fenced_, true)) {
    if (const Shared<Session> session = std::move(session_)) {
      session->OnFenced();
      Settle({.sent_bytes = session->sent_bytes, .received_bytes = session->received_bytes});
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
                         is_out_of_time_ ||
                         (core_.limits().fences_alone && ending_ != Ending::kClosed);
    const bool is_quiet = mine_ == Drain::kQuiet && theirs_ == Drain::kQuiet;
    if (give_up && mine_ == Drain::kPending) mine_ = Drain::kDirty;
    if (is_quiet || give_up) deadline_ = kNever;
    // First, so that the peer knows the cause of the errors that the fence gives it.
    if (mine_ != said || is_quiet || give_up) RestartHandshake();
    if (is_quiet || give_up) Fence(is_quiet ? Quiet::kYes : Quiet::kNo);
  }
  MaybeFinish();
}

void Lane::Fence(Quiet quiet) {
  state_ = State::kFencing;
  fence_ = quiet;
  if (quiet == Quiet::kNo && !expiring_ && peer_ != nullptr) peer_->NoteTrouble();
  ++(quiet == Quiet::kYes ? core_.counters().fences_by_drain : core_.counters().fences_by_device);
  AdvanceCommands();
}

void Lane::AdvanceFence() {
  if (state_ != State::kFencing) return;
  if (link_state_ == LinkState::kOpen) {
    link_state_ = LinkState::kClosing;
    core_.device().CloseLink(link_, fence_);
    if (is_urgent_) core_.device().HurryClose(link_, core_.settings().hurry_timeout);
  }
  if (link_state_ != LinkState::kNone || !grants_.empty()) return;
  FL_CHECK(outstanding() == 0);
  state_ = State::kFenced;
  core_.counters().quarantined_bytes -= granted_bytes_;
  if (quarantined_at_ != kNever)
    Settle({.quarantine = Until(std::exchange(quarantined_at_, kNever), core_.now())});
  if (is_urgent_) --core_.urgent_fences_;
  if (was_ready_ && ending_ != Ending::kClosed) {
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
  if (keeper_ == nullptr) return;
  std::exchange(keeper_, nullptr)
      ->OnLaneGone({.reason = reason,
                    .was_useful = session_ && session_->was_useful(),
                    .was_displaced = was_displaced() || (makes_way_ && reason.ok()),
                    .has_stalled = has_stalled_,
                    .has_tried_the_path = has_tried_the_path_ || live(),
                    .found_no_service = found_no_service_});
}

void Lane::Settle(const TrafficMetrics& traffic) {
  account_->settled += traffic;
  core_.ledger_.rail(route_.rail) += traffic;
}

void Lane::Report(Event::Kind kind, std::string_view detail) {
  if (is_public_) return;
  core_.reporter().Report(LogLevel::kInfo, kind, peer_name_, Number(peer_incarnation_),
                          Number(name_), detail);
}

}  // namespace fenceline::internal
