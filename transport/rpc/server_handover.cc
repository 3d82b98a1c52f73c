// How a call outlives a lane that was displaced.
//
// The server keeps that lane's slots. On a later lane the client asks after each call with kResume,
// and gets its response, now or when the handler has answered; or hears that the request never
// reached the handler, and sends it again. Asking changes nothing, so it may be repeated on any
// number of lanes, and no call runs twice.
#include <algorithm>

#include "transport/rpc/server.h"

namespace fenceline::internal {
namespace {

// How long a client that is connected, and is not busy, gets to ask.
constexpr int kPeerTimeoutsToAsk = 20;

}  // namespace

// Gathered pieces are the user's again when this has returned, so it cannot wait for the cause.
void ServerSession::Keep() {
  for (Reader lanes(lane().peers_close_reason()); lanes.ok() && !lanes.complete();) {
    Generation name{};
    lanes(name);
    ForgetLane(name);
  }
  const bool is_listed = server_->origins_.contains(name_);
  if (!is_listed || lane().was_closed_by_peer()) return Forget();
  is_kept_ = true;
  last_needed_ = core().now();
  keep_timer_.Set(core().After(core().settings().peer_timeout));
  remains_.resize(slots_.size());
  for (const ServerSlot& slot : slots_) {
    Remains& remains = remains_[slot.index()];
    if (slot.state == ServerSlot::State::kHandling) continue;
    remains.verdict = Verdict::kNotArrived;
    if (slot.state == ServerSlot::State::kIdle && slot.request.sequence > 0) {
      remains.verdict = slot.header().verdict;
      remains.bytes = slot.header().bytes;
      if (SentFromLease(slot) && WasPlaced(slot)) remains.verdict = Verdict::kPlaced;
      if (SentFromLease(slot) && !WasPlaced(slot)) remains.copy = CopyOfPayload(slot);
    }
  }
  for (const ServerSlot& slot : slots_) AnswerAskers(slot.index());
}

void ServerSession::OnCauseKnown() {
  if (!lane().was_displaced() && !was_asked_after_) return Forget();
  // Its successor needs the room, so kept lanes have as much again of their own.
  if (reserved_bytes_ > server_->options_.max_slot_memory_bytes - server_->kept_bytes_) return;
  kept_bytes_ = std::exchange(reserved_bytes_, 0);
  server_->reserved_bytes_ -= kept_bytes_;
  server_->kept_bytes_ += kept_bytes_;
}

void ServerSession::OnFenced() {
  if (lane().was_closed_by_peer()) Forget();
}

void ServerSession::OnKeepTimer() {
  const Duration timeout = core().settings().peer_timeout;
  const std::optional<TimePoint> last_busy = core().LastHeldUp(name_.first);
  for (Remains& remains : remains_) {
    std::erase_if(remains.askers, [](const Asker& asker) { return !asker.session->answers_; });
    if (!remains.askers.empty()) last_needed_ = core().now();
  }
  if (!last_busy ||
      core().now() - std::max(last_needed_, *last_busy) > timeout * kPeerTimeoutsToAsk) {
    return Forget();
  }
  keep_timer_.Set(core().After(timeout));
}

void ServerSession::Forget() {
  is_kept_ = false;
  keep_timer_.Cancel();
  server_->origins_.erase(name_);
  for (const Remains& remains : std::exchange(remains_, {})) {
    for (const Asker& asker : remains.askers) {
      asker.session->Answer(asker.session->slots_[asker.slot], Verdict::kForgotten, {});
    }
  }
}

void ServerSession::ForgetLane(Generation name) {
  if (ServerSession* origin = server_->FindOrigin({name_.first, name})) origin->Forget();
}

bool ServerSession::OnHandover(const SlotHeader& header, Bytes payload) {
  if (header.verdict == Verdict::kForget) {
    ForgetLane(Generation{header.sequence});
    return true;
  }
  if (header.verdict != Verdict::kResume || payload.size() != CallOrigin::kBytes) return false;
  ServerSlot& slot = slots_[header.slot];
  if (!Expects(slot, header)) {
    ++core().counters().rpc_stale_sequence;
    return true;
  }
  slot.state = ServerSlot::State::kArrived;
  slot.request = header;
  slot.origin = CallOrigin::LoadFrom(payload.data());
  slot.sending() ? AwaitOutbox(slot) : Resume(slot);
  return true;
}

void ServerSession::Resume(ServerSlot& slot) {
  if (!answers_) return Decline(slot, Verdict::kAbandoned);
  slot.state = ServerSlot::State::kResuming;
  ServerSession* origin = server_->FindOrigin({name_.first, slot.origin.lane});
  if (origin == nullptr || slot.origin.slot >= origin->slots_.size() ||
      origin->response_bytes() > response_bytes()) {
    return Answer(slot, Verdict::kForgotten, {});
  }
  origin->was_asked_after_ = true;
  origin->remains_.resize(origin->slots_.size());
  origin->remains_[slot.origin.slot].askers.push_back({.session = *this, .slot = slot.index()});
  if (origin->is_kept_) return origin->AnswerAskers(slot.origin.slot);
  // The data was quicker than the control plane.
  origin->lane().Displace({Code::kInterrupted, "its client has replaced it"});
}

void ServerSession::AnswerAskers(uint16_t index) {
  const ServerSlot& slot = slots_[index];
  Remains& remains = remains_[index];
  last_needed_ = core().now();
  std::erase_if(remains.askers, [&](const Asker& asker) {
    ServerSlot& asking = asker.session->slots_[asker.slot];
    std::optional<Verdict> verdict = remains.verdict;
    if (asking.origin.sequence > slot.request.sequence) {
      verdict = Verdict::kNotArrived;
    } else if (asking.origin.sequence < slot.request.sequence ||
               slot.request.verdict == Verdict::kResume) {
      verdict = Verdict::kForgotten;
    }
    if (!verdict) return false;
    const std::byte* response = remains.copy.empty() ? slot.outbox() : remains.copy.data();
    asker.session->Answer(asking, *verdict, {response, remains.bytes});
    return true;
  });
}

void ServerSession::Answer(ServerSlot& slot, Verdict verdict, Bytes payload) {
  if (!answers_ || slot.state != ServerSlot::State::kResuming) return;
  const bool is_response = verdict <= Verdict::kFailed;
  is_response ? CopyBytes(payload, slot.outbox())
              : Store(slot.outbox(), static_cast<uint32_t>(payload.size()));
  Send(Conclude(slot, is_response ? payload.size() : sizeof(uint32_t), verdict));
}

bool ServerSession::RespondLate(uint32_t index, size_t bytes, Verdict verdict) {
  if (!is_kept_) {
    ++core().counters().rpc_responses_refused;
    return false;
  }
  remains_[index].verdict = verdict;
  remains_[index].bytes = static_cast<uint32_t>(bytes);
  AnswerAskers(static_cast<uint16_t>(index));
  return true;
}

}  // namespace fenceline::internal
