#include "transport/rpc/client.h"

#include <utility>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

template <typename Number>
Status CheckRange(std::string_view name, Number value, size_t low, size_t high) {
  if (value >= low && value <= high) return {};
  return Failure(Code::kInvalidArgument, "{} is {}; set it from {} to {}", name, value, low, high);
}

static_assert(static_cast<rpc::Outcome>(Outcome::kDone) == rpc::Outcome::kRan &&
              static_cast<rpc::Outcome>(Outcome::kNotStarted) == rpc::Outcome::kNotRun);

}  // namespace

Call::Call(RpcClient& client) : Operation(client, client.core().timers()), client_(client) {}

void Call::Abandon(Code code) {
  const bool expired = code == Code::kTimeout;
  if (session_ == nullptr && origin_ == nullptr && expired)
    return FailQueued(shard_->Expiry(timeout_));
  const std::string why = expired ? "no answer within " + RoundDuration(timeout_) : "cancelled";
  if (session_ != nullptr) return session_->Abandon(*this, code, why);
  FailQueued(
      shard_->Problem(code, why + (origin_ == nullptr ? "; the call was not sent: " : ": ")));
}

void Call::FailQueued(Status failure) {
  shard_->Dequeue(*this);
  const Origin origin = std::move(origin_);
  if (origin == nullptr || origin->next == ClientSlot::Next::kSendAgain) {
    return OnFailure(std::move(failure), Outcome::kNotStarted);
  }
  OnFailure({failure.code(), failure.message() + "; the call may have run"}, Outcome::kUnknown);
}

ClientSlot* Call::SlotThatLacksRequest() const {
  if (answered()) return nullptr;
  ClientSlot* slot = origin_.get();
  if (session_ != nullptr) slot = slot_->origin != nullptr ? slot_->origin.get() : slot_;
  return slot != nullptr && ClientSession::SentFromLease(*slot) ? slot : nullptr;
}

// A request that has been sent stays lent only in case it must be sent again.
void Call::OnWanted() {
  if (ClientSlot* slot = SlotThatLacksRequest()) {
    ClientSession::MoveToOutbox(*slot, request_);
    return Recall();
  }
  answered() ? Lease::Fence() : Abandon(Code::kCancelled);
}

void Call::OnResponse(Bytes response) {
  Core& core = client_.core();
  ++core.counters().rpc_calls_ran;
  core.counters().rpc_received_bytes += response.size();
  session_->received_bytes += response.size();
  core.statistics().rpc_calls.Add(core.now() - started_);
  answer.outcome = rpc::Outcome::kRan;
  answer.data = response;
  Succeed();
}

[[gnu::noinline]] void Call::OnFailure(Status failure, Outcome outcome) {
  Core& core = client_.core();
  ++(outcome == Outcome::kDone         ? core.counters().rpc_calls_ran
     : outcome == Outcome::kNotStarted ? core.counters().rpc_calls_not_run
                                       : core.counters().rpc_calls_unknown);
  core.statistics().rpc_errors.Add(failure.code());
  core.statistics().rpc_calls.Add(core.now() - started_);
  answer.outcome = static_cast<rpc::Outcome>(outcome);
  answer.data = {};
  Fail(std::move(failure), outcome);
}

Status RpcClient::Check(const rpc::ClientOptions& options, Core& core) {
  for (Status status : {
           Session::CheckDevice(core.limits(), "slot RPC"),
           CheckServiceName(options.service),
           CheckRange("the number of shards", options.shards.size(), 1, rpc::kMaxShards),
           CheckRange("lanes", options.lanes, 1, rpc::kMaxLanesPerShard),
           CheckRange("slots_per_lane", options.slots_per_lane, 1, rpc::kMaxSlotsPerLane),
           CheckRange("request_bytes", options.request_bytes, 0, rpc::kMaxPayloadBytes),
           CheckRange("response_bytes", options.response_bytes, 0, rpc::kMaxPayloadBytes),
       }) {
    if (!status.ok()) return status;
  }
  for (const std::string& address : options.shards) {
    if (Status status = core.control().CheckAddress(address); !status.ok()) return status;
  }
  return {};
}

RpcClient::RpcClient(Core& core, Consumer* consumer, rpc::ClientOptions options)
    : Machine(core, consumer), options_(std::move(options)) {
  for (const std::string& address : options_.shards) {
    shards_.push_back(std::make_unique<Shard>(*this, shards_.size(), std::string(Trim(address))));
  }
}

[[gnu::noinline]] Status RpcClient::Validate(const rpc::Call& call) const {
  if (closed()) return {Code::kClosed, "the client or its engine is closed"};
  if (call.shard >= shards_.size()) {
    return Failure(Code::kInvalidArgument, "there is no shard {}; the client has shards 0 to {}",
                   call.shard, shards_.size() - 1);
  }
  if (call.request.size() > options_.request_bytes) {
    return Failure(Code::kInvalidArgument,
                   "the request has {} bytes and a slot holds {}; raise request_bytes",
                   call.request.size(), options_.request_bytes);
  }
  if (call.memory != nullptr) {
    const Result<Region*> memory = Region::OfHost(*call.memory, core());
    if (!memory.ok()) return memory.status();
    if (!(*memory)->Contains(call.request)) {
      return {Code::kInvalidArgument,
              "the request lies outside `memory`; register all of it, or leave `memory` unset"};
    }
  }
  const Shard& shard = *shards_[call.shard];
  return shard.fails_calls() ? shard.Problem() : Status();
}

// One request always fits, however large, so that the byte limit cannot refuse it for ever. Nor can
// a shard that is down take the others' share of it.
[[gnu::noinline]] bool RpcClient::HasRoom(const rpc::Call& call) {
  if (call.shard >= shards_.size()) return false;
  Shard& shard = *shards_[call.shard];
  if (shard.queue().empty() && shard.SessionWithRoom() != nullptr) return true;
  return shard.queue().size() < options_.max_queued_calls &&
         (call.memory != nullptr || queued_bytes_ == 0 ||
          queued_bytes_ + call.request.size() <= options_.max_queued_bytes ||
          shard.queued_bytes() + call.request.size() <= options_.max_queued_bytes / shards_.size());
}

[[gnu::noinline]] Status RpcClient::Refusal(const rpc::Call& call) {
  if (Status status = Validate(call); !status.ok()) return status;
  ++core().counters().rpc_calls_busy;
  return shards_[call.shard]->Problem(
      Code::kBusy,
      "the queue is full, so wait for answers or raise max_queued_calls and "
      "max_queued_bytes: ");
}

[[gnu::noinline]] bool RpcClient::StartUnusual(Call& record, const rpc::Call& call,
                                               TimePoint deadline) {
  if (!Validate(call).ok()) return false;
  Shard& shard = *shards_[call.shard];
  ClientSession* session = shard.SessionToSendAtOnce(core(), deadline);
  if (session == nullptr && !HasRoom(call)) return false;
  Begin(record, call, shard, deadline);
  if (call.memory != nullptr) record.Lend(Region::Behind(*call.memory), this);
  record.request_ = call.request;
  session != nullptr ? session->Launch(record, call.request) : shard.Enqueue(record);
  return true;
}

Status RpcClient::Readiness(bool is_last_look) const {
  if (closed()) return {Code::kClosed, "the client or its engine is closed"};
  const Shard* waiting = nullptr;
  for (const std::unique_ptr<Shard>& shard : shards_) {
    if (shard->fails_calls()) return shard->Problem();
    if (waiting == nullptr && shard->ready_lanes() < options_.lanes) waiting = shard.get();
  }
  if (waiting == nullptr) return {};
  const Status problem = waiting->Problem(Code::kTimeout, "not ready: ");
  return is_last_look ? problem : Status(Code::kTimeout, problem.message());
}

void RpcClient::OnShutdown() {
  for (const std::unique_ptr<Shard>& shard : shards_) shard->Shutdown();
}

}  // namespace fenceline::internal
