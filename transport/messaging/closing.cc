// How a connection ends: by Close(), by the loss of its handle, or at a deadline.
#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/messaging/listener.h"

namespace fenceline::internal {
namespace {

Status Destroyed() { return {Code::kCancelled, "the connection or its engine was destroyed"}; }

}  // namespace

Status MessageConnection::UsersResult() const {
  const Status result = leaving_ ? Destroyed() : *result_;
  if (result.ok()) return {};
  return {result, established_ || leaving_ ? Outcome::kUnknown : Outcome::kNotStarted};
}

void MessageConnection::Close() {
  if (!open()) return;
  closing_ = flush_wanted_ = true;
  close_deadline_ = core().After(options_.send_timeout);
  Review();
}

void MessageConnection::OnShutdown() {
  if (ended()) return;
  if (backlog() == 0 && closing_ && flowing_) {
    Finish({}, CloseKind::kClosed);
  } else if (backlog() == 0 || outbox_.messages() == controls_sent_ ||
             core().settings().linger == Duration::zero()) {
    Abort(Destroyed());
  } else {
    Leave();
  }
}

// Waiting here would hold up the loop's other callbacks, which may be those of this very peer.
void MessageConnection::Leave() {
  EndForUser(false);
  leaving_ = flush_wanted_ = true;
  // It may have had no lane only because nothing drove the loop.
  laneless_since_ = core().now();
  StartLingering();
  close_deadline_ = std::min(close_deadline_, core().After(core().settings().linger));
  const Status copied = outbox_.CopyAll();
  copied.ok() ? Review() : Abort(copied);
}

void MessageConnection::OnMemoryWanted(MessageBatch& batch) {
  const Status copied = outbox_.Copy(batch);
  if (copied.ok()) return;
  Abort(Failure(Code::kCancelled,
                "the memory of a zero-copy send was destroyed, and it could not be copied: {}",
                copied.message()));
}

// The side whose messages are delivered last ends the connection, so that neither loses any.
void MessageConnection::AdvanceClosing() {
  if (result_ || !flowing_) return;
  if (leaving_) {
    if (outbox_.empty() && (closing_ || heard_.closing)) {
      Finish({}, CloseKind::kClosed);
    } else if (outbox_.empty() || heard_.leaving) {
      // Two that are leaving would each wait for the other to deliver.
      Abort(Destroyed());
    } else if (!std::exchange(told_.leaving, true)) {
      session_->Tell(MessagingRecord::kLeaving);
    }
  } else if (outbox_.empty() && !delivering_) {
    if (heard_.closing || paused_) {
      Finish({}, CloseKind::kClosed);
    } else if (!std::exchange(told_.closing, true)) {
      session_->Tell(MessagingRecord::kClosing);
    }
  }
}

// One that has no work of the user's left does not wait long for a peer that it has lost.
TimePoint MessageConnection::NextDeadline() const {
  const bool impatient = established_ && session_ == nullptr && (leaving_ || has_closed_own_half());
  return std::min({lane_deadline_, close_deadline_, outbox_.NextDeadline(),
                   impatient ? Later(laneless_since_, core().settings().peer_timeout) : kNever});
}

// For the first lane, connect_timeout is the deadline of Connect().
void MessageConnection::WaitOutBusyPeer() {
  if (!established_ || core().now() < lane_deadline_ || outage_.fails_work) return;
  if (const std::optional<TimePoint> busy = core().LastHeldUp(peer_incarnation_)) {
    lane_deadline_ = std::max(lane_deadline_, Later(*busy, options_.connect_timeout));
  }
}

void MessageConnection::OnTimer() {
  WaitOutBusyPeer();
  if (core().now() < NextDeadline()) {
    deadline_timer_.Set(NextDeadline());
  } else if (has_closed_own_half()) {
    // Our part is done. What the peer may still have been sending is a gap.
    if (!leaving_) NoteGap(outbox_.end());
    Finish({}, CloseKind::kClosed);
  } else if (core().now() >= std::min(close_deadline_, outbox_.NextDeadline())) {
    Abort({Code::kTimeout, leaving_
                               ? "the peer did not take them within EngineOptions::linger"
                               : "the peer did not take a message within send_timeout, which is " +
                                     RoundDuration(options_.send_timeout)});
  } else if (outage_.fails_work || outage_.reason.code() == Code::kRefused) {
    Abort(outage_.reason);
  } else {
    const Duration waited =
        core().now() >= lane_deadline_ ? options_.connect_timeout : core().settings().peer_timeout;
    Abort(Failure(Code::kTimeout, "no connection for {}: {}", RoundDuration(waited),
                  outage_.reason.message()));
  }
}

void MessageConnection::EndForUser(bool in_good_order) {
  reader_.interrupted_ = true;
  for (auto& gap : gaps_) gap.first = 0;
  if (backlog() == 0 && (in_good_order || !established_)) return;
  ++core().counters().messaging_gaps;
  gaps_.emplace_back(0, messaging::Gap{.first_unsure = outbox_.messages() - backlog(),
                                       .end_unsure = outbox_.messages()});
}

void MessageConnection::Finish(const Status& result, std::optional<CloseKind> kind) {
  if (result_) return;
  if (!leaving_) {
    EndForUser(result.ok());
  } else if (!heard_.leaving && !result.ok() && result.code() != Code::kInterrupted) {
    // A peer that has ended the connection itself wants no more.
    WarnOfLoss(backlog(), result.message());
  }
  StopLingering();
  result_ = result;
  keeper_.reset();
  deadline_timer_.Cancel();
  flush_timer_.Cancel();
  const std::string close_reason =
      kind ? Encode(*kind, inbox_.delivered(), result.message().substr(0, 1024)) : "";
  if (MessageSession* session = session_) {
    Detach();
    session->Close(close_reason);
  }
  outbox_.GiveUpAll(ever_offered_);
  outbox_.DropBuffers();
  options_.shared_pool = nullptr;
  if (!delivering_) inbox_.DropAll();
  // A peer that was only away for too long may have a successor.
  if (listener_) listener_->Forget(id_, result.code() == Code::kTimeout ? "" : close_reason);
  Review();
}

void MessageConnection::WarnOfLoss(uint64_t messages, std::string_view reason) const {
  if (messages == 0) return;
  core().reporter().Log(LogLevel::kWarning,
                        "{} message{} of a connection that was destroyed may be lost: {}", messages,
                        messages == 1 ? "" : "s", reason);
}

}  // namespace fenceline::internal
