#include <algorithm>
#include <cstring>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/rpc/client.h"

namespace fenceline::internal {

ClientSession::ClientSession(std::shared_ptr<RpcClient> client, Shard& shard)
    : SlotChannel(client->core()),
      client_(std::move(client)),
      shard_(shard),
      doubt_timer_(core().timers(), [this] { OnDoubtTimer(); }) {}

Result<std::string> ClientSession::Open(Lane& lane, std::string_view /*peer_terms*/) {
  const rpc::ClientOptions& options = client_->options();
  const SlotTerms terms{.shard = shard_.index(),
                        .shards = static_cast<uint32_t>(options.shards.size()),
                        .slots = options.slots_per_lane,
                        .request_bytes = static_cast<uint32_t>(options.request_bytes),
                        .response_bytes = static_cast<uint32_t>(options.response_bytes)};
  const Result<RemoteKey> key = Allocate(lane, terms, End::kClient);
  if (!key.ok()) return key.status();
  slots_.resize(terms.slots);
  for (uint32_t index = terms.slots; index > 0; --index) free_.push_back(index - 1);
  shard_.Add(*this);
  return Encode(terms.shard, terms.shards, terms.slots, terms.request_bytes, terms.response_bytes,
                key->address, key->key);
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

void ClientSession::Launch(CallRecord& call) {
  call.session = shared_from_this();
  call.slot = free_.back();
  free_.pop_back();
  Slot& slot = slots_[call.slot];
  slot.call = &call;
  slot.taken = slot.expecting = true;
  ++unanswered_;

  const SlotHeader header{.slot = static_cast<uint16_t>(call.slot),
                          .method = call.method,
                          .bytes = static_cast<uint32_t>(call.request.size()),
                          .sequence = ++slot.sequence};
  if (call.memory == nullptr) {
    CopyBytes(call.request, outbox(call.slot).data());
    Send(header);
  } else if (!Send(header, call.memory->region(), {&call.request, 1}, 0)) {
    client_->Release(call);
  }
}

bool ClientSession::Expects(const SlotHeader& header) const {
  const Slot& slot = slots_[header.slot];
  return slot.expecting && slot.sequence == header.sequence;
}

[[gnu::flatten]] void ClientSession::OnInbound(const SlotHeader& header) {
  Slot& slot = slots_[header.slot];
  slot.expecting = false;
  // The server's handler may still be reading this slot.
  if (header.verdict >= Verdict::kNotRun) {
    takes_calls_ = false;
    retiring_ = true;
  }
  if (slot.call == nullptr || slot.call->answered) {
    ++core().counters().rpc_responses_late;
  } else {
    --unanswered_;
    const Bytes payload = inbox(header.slot).first(header.bytes);
    if (header.verdict != Verdict::kSucceeded) {
      OnFailure(*slot.call, header.verdict, payload);
    } else {
      slot.reading = true;
      client_->Succeed(*slot.call, payload);
    }
  }
  Review(header.slot);
}

[[gnu::noinline]] void ClientSession::OnFailure(CallRecord& call, Verdict verdict, Bytes message) {
  if (verdict == Verdict::kFailed) {
    client_->Answer(call, {Code::kHandlerFailed, Printable(message.text(), kMaxErrorBytes)},
                    rpc::Outcome::kRan);
  } else {
    Fail(call, Code::kInterrupted, "the server has stopped", verdict == Verdict::kAbandoned);
  }
}

void ClientSession::Fail(CallRecord& call, Code code, std::string_view why, bool may_run) {
  client_->Answer(call,
                  shard_.Describe(code, fmt::format("{}; the call {}", why,
                                                    may_run ? "may have run" : "was not run")),
                  may_run ? rpc::Outcome::kUnknown : rpc::Outcome::kNotRun);
}

// A timeout takes its slot off the list, and may put a waiting call on it.
void ClientSession::BeforeUncork() {
  if (core().timers().next() > core().now()) return;
  for (size_t i = 0; i < corked_slots().size();) {
    CallRecord& call = *slots_[corked_slots()[i]].call;
    if (call.deadline.when() <= core().now()) {
      client_->Abandon(call, Code::kTimeout);
    } else {
      ++i;
    }
  }
}

void ClientSession::Abandon(CallRecord& call, Code code, std::string_view why) {
  const bool may_run = announced(call.slot);
  if (!may_run) {
    slots_[call.slot].expecting = false;
    Withdraw(call.slot);
  }
  --unanswered_;
  Fail(call, code, why, may_run);
  Review(call.slot);
}

void ClientSession::DoneReading(uint32_t index) {
  slots_[index].reading = false;
  Review(index);
}

void ClientSession::OnSent(uint32_t index) {
  // A call that lent nothing and awaits its response is none the wiser.
  const CallRecord* call = slots_[index].call;
  if (call == nullptr || call->memory != nullptr) Review(index);
}

[[gnu::noinline]] void ClientSession::BeginDoubt(Slot& slot) {
  slot.in_doubt_since = core().now();
  if (!doubt_timer_.pending())
    doubt_timer_.Set(Later(core().now(), core().settings().drain_timeout));
}

// Draws the consequences of any change to a slot.
void ClientSession::Review(uint32_t index) {
  Slot& slot = slots_[index];
  if (slot.call != nullptr && !sending(index)) client_->Release(*slot.call);
  const bool awaited = slot.call != nullptr && !slot.call->answered;
  if (slot.call != nullptr && slot.call->finished()) slot.call = nullptr;
  if (broken_) return;

  const bool in_use = slot.expecting || sending(index);
  if (!in_use) {
    slot.in_doubt_since = kNever;
  } else if (!awaited && slot.in_doubt_since == kNever) {
    BeginDoubt(slot);
  }
  if (slot.taken && !in_use && !slot.reading) {
    slot.taken = false;
    free_.push_back(index);
    shard_.Drain();
  }
  if (retiring_ && unanswered_ == 0) Close();
}

// A slot whose call has its answer, but which the network may still use, is never reused. If the
// doubt lasts, the whole generation is replaced, which is how the slot comes back.
void ClientSession::OnDoubtTimer() {
  TimePoint next = kNever;
  bool overdue = false;
  bool holds_a_loan = false;
  for (const Slot& slot : slots_) {
    if (slot.in_doubt_since == kNever) continue;
    const TimePoint due = Later(slot.in_doubt_since, core().settings().drain_timeout);
    if (due > core().now()) {
      next = std::min(next, due);
    } else {
      overdue = true;
      holds_a_loan = holds_a_loan || slot.call != nullptr;
    }
  }
  doubt_timer_.Set(next);
  if (holds_a_loan) {
    Break({Code::kInterrupted, "the lane was fenced to take back a lent request"});
  } else if (overdue) {
    lane().Retire();
  }
}

void ClientSession::OnRetiring() {
  takes_calls_ = false;
  retiring_ = true;
  if (unanswered_ == 0) Close();
}

void ClientSession::OnBroken(const Status& reason) {
  takes_calls_ = false;
  broken_ = true;
  DropCorked();
  doubt_timer_.Cancel();
  shard_.Remove(*this);
  for (const Slot& slot : slots_) {
    if (slot.call == nullptr || slot.call->answered) continue;
    Abandon(*slot.call, Code::kInterrupted, reason.message());
  }
}

void ClientSession::OnFenced() {
  Deregister();
  for (uint32_t index = 0; index < slots_.size(); ++index) Review(index);
}

}  // namespace fenceline::internal
