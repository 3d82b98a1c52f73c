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

}  // namespace

std::future<rpc::Answer> RefusedFuture(Status reason) {
  std::promise<rpc::Answer> promise;
  promise.set_value({.status = std::move(reason), .data = {}});
  return promise.get_future();
}

Promise::Promise(CallRecord& call) : Task(call.client.loop().chores()), call(call) {}

void Promise::Run(Loop& loop) {
  const std::unique_ptr<Promise> self = std::move(call.promise);
  rpc::Answer collected;
  call.client.Collect(call, collected);
  --loop.standby().futures();
  answer.set_value(std::move(collected));
}

CallRecord::CallRecord(RpcClient& client, uint32_t index)
    : Task(client.tasks()),
      client(client),
      id{.index = index, .version = 1},
      deadline(client.core().timers(), [this] { this->client.Abandon(*this, Code::kTimeout); }) {}

[[gnu::flatten]] void CallRecord::Run(Loop& /*loop*/) { client.Deliver(*this); }

void CallRecord::Recall() {
  if (!answered) client.Abandon(*this, Code::kCancelled);
}

Status RpcClient::Check(const rpc::ClientOptions& options, Core& core) {
  for (Status status : {
           SlotChannel::CheckDevice(core.limits()),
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

RpcClient::RpcClient(std::shared_ptr<Loop> loop, rpc::ClientOptions options)
    : loop_(std::move(loop)), options_(std::move(options)) {
  for (const std::string& address : options_.shards) {
    shard_at_.push_back(&shards_.emplace_back(*this, static_cast<uint32_t>(shards_.size()),
                                              std::string(Trim(address))));
  }
  loop_->tenants().PushBack(*this);
}

[[gnu::noinline]] Status RpcClient::Validate(const rpc::Call& call) const {
  if (closed_) return {Code::kClosed, "the client or its engine is closed"};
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
    const Result<Registration*> memory = Registration::OfHost(*call.memory, *loop_);
    if (!memory.ok()) return memory.status();
    if (!(*memory)->Contains(call.request)) {
      return {Code::kInvalidArgument,
              "the request lies outside `memory`; register all of it, or leave `memory` unset"};
    }
  }
  const Shard& shard = shards_[call.shard];
  return shard.refused() ? shard.Problem(Code::kRefused, {}) : Status();
}

// One request always fits, however large, so that the byte limit cannot refuse it for ever.
[[gnu::noinline]] bool RpcClient::HasRoom(const rpc::Call& call) {
  Shard& shard = shards_[call.shard];
  if (shard.queue().empty() && shard.SessionWithRoom() != nullptr) return true;
  return shard.queue().size() < options_.max_queued_calls &&
         (call.memory != nullptr || queued_bytes_ == 0 ||
          queued_bytes_ + call.request.size() <= options_.max_queued_bytes);
}

// Most calls are, and need no closer look.
bool RpcClient::IsPlain(const rpc::Call& call) const {
  return !closed_ && call.shard < shard_at_.size() &&
         call.request.size() <= options_.request_bytes && call.memory == nullptr &&
         !shard_at_[call.shard]->refused();
}

[[gnu::noinline]] Status RpcClient::Refusal(const rpc::Call& call) {
  if (Status status = Validate(call); !status.ok()) return status;
  ++core().counters().rpc_calls_busy;
  return shards_[call.shard].Problem(
      Code::kBusy,
      "the queue is full, so wait for answers or raise max_queued_calls and "
      "max_queued_bytes: ");
}

CallRecord* RpcClient::Start(const rpc::Call& call, TimePoint deadline) {
  if (!IsPlain(call) && !Validate(call).ok()) return nullptr;
  Shard& shard = *shard_at_[call.shard];
  const bool may_send = shard.queue().empty() && !core().neglected() && deadline > core().now();
  ClientSession* session = may_send ? shard.SessionWithRoom() : nullptr;
  if (session == nullptr && !HasRoom(call)) return nullptr;
  ++core().counters().rpc_calls_started;
  core().counters().rpc_sent_bytes += call.request.size();
  CallRecord& record = NewRecord();
  record.shard = &shard;
  record.method = call.method;
  record.request = call.request;
  record.timeout = call.timeout;
  record.started = core().now();
  if (call.memory != nullptr) {
    record.memory = Access::registration(*call.memory).get();
    record.memory->Lend(record);
    ++loans_;
  }
  session != nullptr ? session->Launch(record) : Enqueue(record, call);
  record.deadline.SetInOrder(deadline);
  return &record;
}

[[gnu::noinline]] void RpcClient::Enqueue(CallRecord& record, const rpc::Call& call) {
  if (call.memory == nullptr) {
    copy_capacity_ -= record.copy.capacity();
    record.copy.assign(call.request.begin(), call.request.end());
    copy_capacity_ += record.copy.capacity();
    record.request = record.copy;
    queued_bytes_ += record.copy.size();
  }
  record.shard->queue().PushBack(record);
  if (record.shard->SessionWithRoom() != nullptr) record.shard->DrainSoon();
}

CallRecord& RpcClient::NewRecord() {
  if (free_records_.empty()) {
    free_records_.push_back(&records_.emplace_back(*this, static_cast<uint32_t>(records_.size())));
  }
  CallRecord& record = *free_records_.back();
  free_records_.pop_back();
  record.answered = record.blocking = false;
  return record;
}

// The copy keeps its storage for the next call, as far as the byte limit allows.
void RpcClient::Dequeue(CallRecord& call) {
  call.shard->queue().Remove(call);
  queued_bytes_ -= call.copy.size();
  call.copy.clear();
  if (copy_capacity_ > options_.max_queued_bytes) {
    copy_capacity_ -= std::exchange(call.copy, {}).capacity();
  }
}

void RpcClient::Abandon(CallRecord& call, Code code) {
  std::string why = "cancelled";
  if (code == Code::kTimeout) why = "no answer within " + FormatDuration(call.timeout);
  if (!call.queued()) {
    call.session->Abandon(call, code, why);
    return;
  }
  Dequeue(call);
  Release(call);
  Answer(call,
         call.shard->Problem(code, code == Code::kRefused ? "" : why + "; the call was not sent: "),
         rpc::Outcome::kNotRun);
}

void RpcClient::Announce(CallRecord& call) {
  FL_CHECK(!call.answered);
  call.answered = true;
  call.deadline.Cancel();
  core().statistics().rpc_calls.Add(core().now() - call.started);
  if (!call.blocking) {
    core().tasks().Push(call);
  } else if (call.promise != nullptr && call.finished()) {
    core().tasks().Push(*call.promise);
  }
}

[[gnu::noinline]] void RpcClient::Answer(CallRecord& call, Status status, rpc::Outcome outcome) {
  call.response = {.status = std::move(status), .outcome = outcome, .data = {}};
  core().statistics().rpc_errors.Add(call.response.status.code());
  Counters& counters = core().counters();
  ++(outcome == rpc::Outcome::kRan      ? counters.rpc_calls_ran
     : outcome == rpc::Outcome::kNotRun ? counters.rpc_calls_not_run
                                        : counters.rpc_calls_unknown);
  Announce(call);
}

void RpcClient::Succeed(CallRecord& call, Bytes data) {
  if (!call.response.status.ok()) call.response.status = {};
  call.response.outcome = rpc::Outcome::kRan;
  call.response.data = data;
  ++core().counters().rpc_calls_ran;
  core().counters().rpc_received_bytes += data.size();
  Announce(call);
}

[[gnu::noinline]] void RpcClient::EndLoan(CallRecord& call) {
  std::exchange(call.memory, nullptr)->Return(call);
  --loans_;
  if (call.answered && !call.blocking && !call.delivering) core().tasks().Push(call);
  if (call.answered && call.promise != nullptr) core().tasks().Push(*call.promise);
}

// Runs once if the request is released by the time of the answer, and otherwise twice.
void RpcClient::Deliver(CallRecord& call) {
  const std::shared_ptr<RpcClient> self = shared_from_this();
  if (call.on_response) {
    call.delivering = true;
    loop_->CallUser(tasks_, [&] { std::exchange(call.on_response, {})(call.response); });
    call.delivering = false;
    DoneReading(call);
  }
  if (!call.finished()) return;
  if (!call.on_released) return Recycle(call);
  Callback<void()> on_released = std::move(call.on_released);
  Recycle(call);
  loop_->CallUser(tasks_, [&] { std::exchange(on_released, {})(); });
}

void RpcClient::DoneReading(CallRecord& call) {
  if (call.response.status.ok()) call.session->DoneReading(call.slot);
}

void RpcClient::Recycle(CallRecord& call) {
  call.session = nullptr;
  ++call.id.version;
  free_records_.push_back(&call);
}

void RpcClient::Invoke(const rpc::Call& call, rpc::Answer& answer) {
  const TimePoint deadline = Later(loop_->Tick(), call.timeout);
  if (call.shard < shards_.size() && !closed_ && !HasRoom(call)) {
    loop_->Drive(deadline, [&] { return HasRoom(call) || !Validate(call).ok(); });
  }
  CallRecord* started = Start(call, deadline);
  if (started == nullptr) {
    answer.status = Refusal(call);
    answer.outcome = rpc::Outcome::kNotRun;
    answer.data.clear();
    return;
  }
  CallRecord& record = *started;
  record.blocking = true;
  // Closing the engine answers the call and waits for its memory, so this cannot end early.
  FL_CHECK(loop_->Drive(kNever, [&] { return record.finished(); }));
  Collect(record, answer);
}

void RpcClient::Collect(CallRecord& call, rpc::Answer& answer) {
  answer.status = call.response.status;
  answer.outcome = call.response.outcome;
  answer.data.assign(call.response.data.begin(), call.response.data.end());
  DoneReading(call);
  Recycle(call);
}

std::future<rpc::Answer> RpcClient::Submit(const rpc::Call& call) {
  if (!closed_ && !loop_->standby().Alert()) {
    return RefusedFuture(
        {Code::kUnavailable, "the engine cannot start a thread for futures; raise ulimit -u"});
  }
  CallRecord* record = Start(call, Later(loop_->Tick(), call.timeout));
  if (record == nullptr) return RefusedFuture(Refusal(call));
  record->blocking = true;
  record->promise = std::make_unique<Promise>(*record);
  ++loop_->standby().futures();
  return record->promise->answer.get_future();
}

bool RpcClient::Cancel(rpc::CallId id) {
  const auto key = Id<CallRecord>::Unpack(static_cast<uint64_t>(id));
  if (key.index >= records_.size()) return false;
  CallRecord& call = records_[key.index];
  if (call.id != key || call.answered) return false;
  loop_->Tick();
  Abandon(call, Code::kCancelled);
  return true;
}

Status RpcClient::WaitUntilReady(Duration timeout) {
  const Shard* waiting = nullptr;
  loop_->Drive(Later(loop_->Tick(), timeout), [&] {
    waiting = nullptr;
    for (const Shard& shard : shards_) {
      if (shard.refused() || (waiting == nullptr && shard.ready_lanes() < options_.lanes)) {
        waiting = &shard;
      }
    }
    return closed_ || waiting == nullptr || waiting->refused();
  });
  if (closed_) return {Code::kClosed, "the client or its engine is closed"};
  if (waiting == nullptr) return {};
  if (waiting->refused()) return waiting->Problem(Code::kRefused, {});
  return waiting->Problem(Code::kTimeout, "not ready: ");
}

void RpcClient::Shutdown() {
  if (std::exchange(closed_, true)) return;
  loop_->tenants().Remove(*this);
  loop_->Tick();
  // Those that wait go first, or a slot that a cancelled call frees would send one.
  for (Shard& shard : shards_) {
    while (!shard.queue().empty()) Abandon(*shard.queue().front(), Code::kCancelled);
  }
  for (CallRecord& call : records_) {
    if (!call.answered) Abandon(call, Code::kCancelled);
  }
  for (Shard& shard : shards_) shard.Shutdown();
}

}  // namespace fenceline::internal
