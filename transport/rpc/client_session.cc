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
  for (ClientSlot& slot : slots_) free_.push_back(&slot);
  Status status = Allocate(terms(), Side::kClient, {free_.begin(), free_.end()});
  std::ranges::reverse(free_);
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
  ClientSlot& slot = *free_.back();
  free_.pop_back();
  slot.call = &call;
  slot.taken = slot.expecting = true;
  call.session_ = *this;
  call.slot_ = &slot;
  ++unanswered_;

  const SlotHeader header{.slot = slot.index(),
                          .method = call.method_,
                          .bytes = static_cast<uint32_t>(request.size()),
                          .sequence = ++slot.sequence};
  if (call.lent()) {
    Send(slot, header, call, {&request, 1}, 0);
    call.Lease::Seal();
  } else {
    CopyBytes(request, slot.outbox());
    Send(slot, header);
  }
}

bool ClientSession::Expects(const Slot& slot, const SlotHeader& header) const {
  const auto& own = static_cast<const ClientSlot&>(slot);
  return own.expecting && own.sequence == header.sequence;
}

[[gnu::flatten]] void ClientSession::OnInbound(Slot& slot, const SlotHeader& header) {
  auto& own = static_cast<ClientSlot&>(slot);
  own.expecting = false;
  // The server's handler may still be reading this slot.
  if (header.verdict >= Verdict::kNotRun) {
    takes_calls_ = false;
    retiring_ = true;
  }
  const Bytes payload(slot.inbox(), header.bytes);
  if (Call* call = std::exchange(own.call, nullptr)) {
    --unanswered_;
    own.reading = header.verdict == Verdict::kSucceeded;
    own.reading ? call->OnResponse(payload) : OnFailure(*call, header.verdict, payload);
  } else {
    ++core().counters().rpc_responses_late;
  }
  Review(own);
}

[[gnu::noinline]] void ClientSession::OnFailure(Call& call, Verdict verdict, Bytes message) {
  if (verdict == Verdict::kFailed) {
    call.OnFailure({Code::kHandlerFailed, Printable(message.text(), kMaxErrorBytes)}, Outcome::kDone);
  } else {
    Fail(call, Code::kInterrupted, "the server has stopped", verdict == Verdict::kAbandoned);
  }
}

void ClientSession::Fail(Call& call, Code code, std::string_view why, bool may_run) {
  const std::string_view fate = may_run ? "may have run" : "was not run";
  call.OnFailure(shard_.Describe(code, fmt::format("{}; the call {}", why, fate)),
              may_run ? Outcome::kUnknown : Outcome::kNotStarted);
}

void ClientSession::Abandon(Call& call, Code code, std::string_view why) {
  ClientSlot& slot = *call.slot_;
  const bool may_run = slot.announced();
  if (!may_run) {
    slot.expecting = false;
    Withdraw(slot);
  }
  slot.call = nullptr;
  --unanswered_;
  Fail(call, code, why, may_run);
  Review(slot);
}

void ClientSession::CancelAll() {
  for (const ClientSlot& slot : slots_) {
    if (slot.call != nullptr) slot.call->Abandon(Code::kCancelled);
  }
  Close();
}

// A timeout takes its slot off the list.
void ClientSession::BeforeUncork() {
  if (!core().timers().MayBeDue(core().now())) return;
  for (size_t i = corked_slots().size(); i-- > 0;) {
    Call& call = *static_cast<ClientSlot*>(corked_slots()[i])->call;
    if (call.deadline() <= core().now()) call.Abandon(Code::kTimeout);
  }
}

void ClientSession::DoneReading(ClientSlot& slot) {
  slot.reading = false;
  Review(slot);
}

void ClientSession::OnSent(Slot& slot) {
  auto& own = static_cast<ClientSlot&>(slot);
  if (own.call == nullptr) Review(own);
}

void ClientSession::Review(ClientSlot& slot) {
  if (slot.expecting || slot.sending()) {
    slot.in_doubt_since = std::min(slot.in_doubt_since, core().now());
    if (!doubt_timer_.pending()) doubt_timer_.Set(core().After(core().settings().drain_timeout));
  } else {
    slot.in_doubt_since = kNever;
    if (!slot.reading && std::exchange(slot.taken, false)) {
      free_.push_back(&slot);
      shard_.OnRoom();
    }
  }
  if (retiring_ && unanswered_ == 0) Close();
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
  retiring_ = true;
  if (unanswered_ == 0) Close();
}

void ClientSession::OnBroken(const Status& reason) {
  takes_calls_ = false;
  DropCorked();
  shard_.Remove(*this);
  for (const ClientSlot& slot : slots_) {
    if (slot.call != nullptr) Abandon(*slot.call, Code::kInterrupted, reason.message());
  }
}

}  // namespace fenceline::internal
