#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/rpc/client.h"

namespace fenceline::internal {

ClientSession::ClientSession(RpcClient& client, Shard& shard)
    : SlotChannel(client.core()),
      client_(client),
      shard_(shard),
      slots_(client.options().slots_per_lane),
      doubt_timer_(core().timers(), [this] { OnDoubtTimer(); }) {}

SlotTerms ClientSession::terms() const {
  const rpc::ClientOptions& options = client_->options();
  return {.shard = shard_.index(),
          .shards = static_cast<uint32_t>(options.shards.size()),
          .slots = options.slots_per_lane,
          .request_bytes = static_cast<uint32_t>(options.request_bytes),
          .response_bytes = static_cast<uint32_t>(options.response_bytes)};
}

Status ClientSession::Open(std::string_view /*peer_terms*/) {
  name_ = lane().name();
  std::vector<Slot*> slots;
  for (ClientSlot& slot : slots_) {
    slot.session = this;
    free_.PushBack(slot);
    slots.push_back(&slot);
  }
  Status status = Allocate(terms(), Side::kClient, std::move(slots));
  if (status.ok()) shard_.Add(*this);
  return status;
}

std::string ClientSession::Terms() {
  const auto [shard, shards, slots, request_bytes, response_bytes] = terms();
  const RemoteKey key = OwnKey();
  return Encode(shard, shards, slots, request_bytes, response_bytes, key.address, key.key);
}

Status ClientSession::OnAccepted(std::string_view peer_terms) {
  RemoteKey key;
  if (!Decode(peer_terms, key.address, key.key)) {
    return {Code::kRefused, "that service is not slot RPC; check the service name"};
  }
  SetPeerKey(key);
  return {};
}

void ClientSession::OnReady() {
  takes_calls_ = true;
  shard_.OnLaneReady();
}

void ClientSession::Launch(Call& call, Bytes request) {
  if (!call.lent()) return LaunchCopy(call, request);
  ClientSlot& slot = Occupy(call, request);
  Send(slot, call, {&request, 1}, 0);
  if (!SentFromLease(slot)) call.Lease::Seal();
}

[[gnu::flatten]] void ClientSession::OnMessage(Bytes message) { Receive(*this, message); }

void ClientSession::OnWritten(uint32_t tag) { ReceiveWritten(*this, tag); }

bool ClientSession::Expects(const Slot& slot, const SlotHeader& header) {
  const auto& own = static_cast<const ClientSlot&>(slot);
  return own.expecting && own.sequence == header.sequence;
}

void ClientSession::OnInbound(Slot& slot, const SlotHeader& header) {
  auto& own = static_cast<ClientSlot&>(slot);
  const Bytes payload(slot.inbox(), header.bytes);
  own.expecting = false;
  has_had_response_ = true;
  if (own.call == nullptr || header.verdict != Verdict::kSucceeded)
    return OnUnwelcome(own, header.verdict, payload);
  --unanswered_;
  own.reading = true;
  std::exchange(own.call, nullptr)->OnResponse(payload);
  if (slot.sending() || reviews_answers_) Review(own);
}

[[gnu::noinline]] void ClientSession::OnUnwelcome(ClientSlot& slot, Verdict verdict,
                                                  Bytes message) {
  // The server's handler may still be reading this slot.
  if (verdict >= Verdict::kNotRun) {
    takes_calls_ = false;
    retiring_ = reviews_answers_ = true;
  }
  if (Call* call = std::exchange(slot.call, nullptr)) {
    --unanswered_;
    verdict == Verdict::kFailed
        ? call->OnFailure({Code::kHandlerFailed, Printable(message.text(), kMaxErrorBytes)},
                          Outcome::kDone)
        : Fail(*call, Code::kInterrupted, "the server has stopped", verdict == Verdict::kAbandoned);
  } else {
    ++core().counters().rpc_responses_late;
  }
  Review(slot);
}

void ClientSession::Fail(Call& call, Code code, std::string_view why, bool may_run) {
  const std::string_view fate = may_run ? "may have run" : "was not run";
  call.OnFailure(shard_.Describe(code, fmt::format("{}; the call {}", why, fate)),
                 may_run ? Outcome::kUnknown : Outcome::kNotStarted);
}

void ClientSession::Abandon(Call& call, Code code, std::string_view why) {
  ClientSlot& slot = *call.slot_;
  const bool may_run = slot.announced() || slot.origin != nullptr;
  if (!slot.announced()) {
    slot.expecting = false;
    Withdraw(slot);
  }
  slot.call = nullptr;
  --unanswered_;
  Fail(call, code, why, may_run);
  Review(slot);
}

void ClientSession::CancelAll() {
  takes_calls_ = false;
  for (const ClientSlot& slot : slots_) {
    if (slot.call != nullptr) slot.call->Abandon(Code::kCancelled);
  }
  Close(shard_.handed_over());
}

// A timeout takes its slot off the list.
void ClientSession::BeforeUncork() {
  if (!core().timers().MayBeDue(core().now())) return;
  for (size_t i = corked_slots().size(); i-- > 0;) {
    Call& call = *static_cast<ClientSlot*>(corked_slots()[i])->call;
    if (call.deadline() <= core().now()) call.Abandon(Code::kTimeout);
  }
}

[[gnu::noinline]] void ClientSession::Review(ClientSlot& slot) {
  DropOrigin(slot);
  if (slot.sending()) slot.AwaitSent();
  if (slot.expecting || slot.sending()) {
    slot.in_doubt_since = std::min(slot.in_doubt_since, core().now());
    if (!doubt_timer_.pending()) doubt_timer_.Set(core().After(core().settings().drain_timeout));
  } else {
    slot.in_doubt_since = kNever;
    if (!slot.reading) Free(slot);
  }
  if (retiring_ && unanswered_ == 0) Close(shard_.handed_over());
}

// A slot in doubt is never reused. If the doubt lasts, the whole generation is replaced, which is
// how the slot comes back.
void ClientSession::OnDoubtTimer() {
  const TimePoint oldest =
      std::ranges::min_element(slots_, {}, &ClientSlot::in_doubt_since)->in_doubt_since;
  if (!live() || oldest == kNever) return;
  const TimePoint due = Later(oldest, core().settings().drain_timeout);
  due > core().now() ? doubt_timer_.Set(due) : lane().Retire();
}

void ClientSession::OnRetiring() {
  takes_calls_ = false;
  retiring_ = reviews_answers_ = true;
  if (unanswered_ == 0) Close(shard_.handed_over());
}

void ClientSession::OnBroken(const Status& reason) {
  takes_calls_ = false;
  reason_ = reason;
  DropCorked();
}

void ClientSession::OnCauseKnown() {
  shard_.Remove(*this);
  const bool hands_over = lane().was_displaced();
  ++origins_;
  for (ClientSlot& slot : slots_) {
    if (slot.call == nullptr) continue;
    hands_over ? HandOver(slot) : Abandon(*slot.call, Code::kInterrupted, reason_.message());
  }
  // The server may have taken it for displaced all the same.
  if (!hands_over && !lane().was_closed_by_peer()) shard_.NoteHandedOver(name_);
  if (hands_over) OnOriginReleased();
}

}  // namespace fenceline::internal
