// How a call outlives a lane that was displaced. server_handover.cc has the protocol.
#include "transport/rpc/client.h"

namespace fenceline::internal {

using Next = ClientSlot::Next;

void ReleaseOrigin::operator()(ClientSlot* slot) const {
  slot->session->OnOriginReleased();
  slot->session->Unref();
}

void ClientSession::OnOriginReleased() {
  if (--origins_ == 0) shard_.OnHandedOver(name_);
}

void ClientSession::HandOver(ClientSlot& slot) {
  ++core().counters().rpc_calls_handed_over;
  if (slot.origin != nullptr) return Requeue(slot, std::move(slot.origin));
  slot.next = slot.announced() ? Next::kAsk : Next::kSendAgain;
  ++origins_;
  Ref();
  Requeue(slot, Origin(&slot));
}

void ClientSession::Requeue(ClientSlot& slot, Origin origin) {
  Call& call = *std::exchange(slot.call, nullptr);
  --unanswered_;
  call.origin_ = std::move(origin);
  std::exchange(call.session_, nullptr)->Unref();
  shard_.Requeue(call);
}

bool ClientSession::Resume(Call& call) {
  const ClientSlot& origin = *call.origin_;
  if (origin.next == Next::kAskAfterFence && !origin.session->is_fenced_) return false;
  if (origin.next == Next::kSendAgain) {
    const Origin spent = std::move(call.origin_);
    SentFromLease(origin) ? Launch(call, call.request_)
                          : LaunchCopy(call, {origin.outbox(), origin.header().bytes});
    return true;
  }
  ClientSlot& slot = Occupy(call, {});
  SlotHeader header = slot.header();
  header.verdict = Verdict::kResume;
  header.bytes = CallOrigin::kBytes;
  Begin(slot, header);
  CallOrigin{.lane = origin.session->name_, .sequence = origin.sequence, .slot = origin.index()}
      .StoreAt(slot.outbox());
  slot.origin = std::move(call.origin_);
  ++resuming_;
  reviews_answers_ = true;
  Send(slot);
  return true;
}

void ClientSession::DropOrigin(ClientSlot& slot) {
  if (slot.origin == nullptr) return;
  slot.origin = nullptr;
  reviews_answers_ = --resuming_ > 0 || retiring_;
}

bool ClientSession::OnHandover(const SlotHeader& header, Bytes payload) {
  ClientSlot& slot = slots_[header.slot];
  if (header.verdict < Verdict::kNotArrived || header.verdict > Verdict::kForgotten ||
      payload.size() != sizeof(uint32_t)) {
    return false;
  }
  if (!Expects(slot, header)) {
    ++core().counters().rpc_stale_sequence;
    return true;
  }
  if (slot.call != nullptr && slot.origin == nullptr) return false;
  if (slot.call != nullptr && header.verdict == Verdict::kPlaced &&
      slot.origin->session->is_fenced_) {
    SlotHeader response = header;
    response.verdict = Verdict::kSucceeded;
    response.bytes = Load<uint32_t>(payload.data());
    if (response.bytes > client_->options().response_bytes) return false;
    CopyBytes({slot.origin->inbox(), response.bytes}, slot.inbox());
    OnInbound(slot, response);
    return true;
  }
  slot.expecting = false;
  if (slot.call != nullptr && header.verdict == Verdict::kForgotten) {
    Call& call = *std::exchange(slot.call, nullptr);
    --unanswered_;
    Fail(call, Code::kInterrupted, "its lane was replaced, and the server no longer knows it",
         true);
  } else if (slot.call != nullptr) {
    // Only the fence is sure to show what was placed.
    slot.origin->next =
        header.verdict == Verdict::kPlaced ? Next::kAskAfterFence : Next::kSendAgain;
    Requeue(slot, std::move(slot.origin));
    reviews_answers_ = --resuming_ > 0 || retiring_;
  }
  Review(slot);
  return true;
}

void ClientSession::OnFenced() {
  is_fenced_ = true;
  shard_.OnRoom();
}

bool ClientSession::TellToForget(Generation lane) {
  return TrySend({.verdict = Verdict::kForget, .bytes = 1, .sequence = Number(lane)});
}

}  // namespace fenceline::internal
