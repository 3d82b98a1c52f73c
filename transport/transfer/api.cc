// The public classes of batch transfer: each takes the lock, and passes on.
#include <fenceline/transfer.h>

#include <utility>

#include "transport/base/errors.h"
#include "transport/core/handle.h"
#include "transport/transfer/agent.h"

namespace fenceline::transfer {
namespace {

using internal::AgentClosed;
using internal::BatchRecord;
using internal::Loop;
using internal::TransferAgent;

template <typename Source>
Result<BatchId> SubmitTo(TransferAgent* agent, const Source& source,
                         Callback<void(const Report&)>& on_done,
                         Callback<void(const Status&)>& on_failure) {
  if (agent == nullptr) return AgentClosed();
  if (!on_done) return internal::EmptyCallback("on_done");
  const Loop::Lock lock(agent->loop());
  const Result<BatchRecord*> accepted = agent->Accept(source);
  if (!accepted.ok()) return accepted.status();
  BatchRecord& record = **accepted;
  record.on_done = std::move(on_done);
  record.on_failure = std::move(on_failure);
  agent->Launch(record);
  return BatchId{record.id.Pack()};
}

}  // namespace

Result<std::vector<Block>> Pages(size_t page_bytes, std::span<const uint32_t> local,
                                 std::span<const uint32_t> remote) {
  if (local.size() != remote.size() || page_bytes > UINT32_MAX) {
    return internal::Failure(Code::kInvalidArgument,
                             "there are {} local and {} remote pages of {} bytes; give as many of "
                             "each, of less than 4 GiB",
                             local.size(), remote.size(), page_bytes);
  }
  std::vector<Block> blocks(local.size());
  for (size_t i = 0; i < blocks.size(); ++i) {
    blocks[i] = {
        .local = local[i] * page_bytes, .remote = remote[i] * page_bytes, .bytes = page_bytes};
  }
  return blocks;
}

Exposure& Exposure::operator=(Exposure&& other) noexcept {
  Exposure old(std::move(other));
  std::swap(exposed_, old.exposed_);
  return *this;
}

Exposure::~Exposure() {
  if (exposed_ == nullptr) return;
  Loop& loop = exposed_->agent().loop();
  if (loop.LeakIfInherited(exposed_)) return;
  const Loop::Lock lock(loop);
  loop.Tick();
  exposed_->Recall();
  internal::TaskGroup no_callbacks;
  loop.Finish(no_callbacks, internal::kNever, [&] { return exposed_->safe(); });
}

const std::string& Exposure::name() const {
  static const std::string none;
  return exposed_ != nullptr ? exposed_->terms().name : none;
}

Status Exposure::TakeBack(Callback<void()> on_safe) {
  if (exposed_ == nullptr) return {Code::kClosed, "this Exposure is empty; use Expose() or Lend()"};
  const Loop::Lock lock(exposed_->agent().loop());
  exposed_->agent().loop().Tick();
  return exposed_->TakeBack(on_safe);
}

Segment& Segment::operator=(Segment&& other) noexcept {
  Segment old(std::move(other));
  std::swap(agent_, old.agent_);
  std::swap(state_, old.state_);
  return *this;
}

Segment::~Segment() {
  if (agent_ == nullptr || agent_->loop().LeakIfInherited(agent_)) return;
  const Loop::Lock lock(agent_->loop());
  agent_->loop().Tick();
  if (state_->destination != nullptr) {
    state_->destination->End(*state_, {Code::kCancelled, "the Segment was destroyed"});
  }
}

Status Segment::WaitUntilReady(Duration timeout) {
  // Our own references: a callback that runs meanwhile may destroy this Segment.
  const auto agent = agent_;
  const auto state = state_;
  if (agent == nullptr) return AgentClosed();
  const Loop::Lock lock(agent->loop());
  return agent->WaitUntilReady(state, timeout);
}

std::optional<uint64_t> Segment::size() const {
  if (agent_ == nullptr) return std::nullopt;
  const Loop::QuietLock lock(agent_->loop());
  return state_->size;
}

Receipt Notification::Defer() const {
  Receipt receipt;
  if (delivery == nullptr || std::exchange(delivery->deferred, true)) return receipt;
  receipt.agent_ = delivery->agent->shared_from_this();
  receipt.delivery_ = delivery->shared_from_this();
  return receipt;
}

Receipt& Receipt::operator=(Receipt&& other) noexcept {
  Receipt old(std::move(other));
  std::swap(agent_, old.agent_);
  std::swap(delivery_, old.delivery_);
  return *this;
}

Receipt::~Receipt() { Settle(false); }
void Receipt::Confirm() { Settle(true); }

void Receipt::Settle(bool handled) {
  internal::EndHandle(std::exchange(agent_, nullptr), [&](TransferAgent& /*agent*/) {
    delivery_->Settle(handled ? internal::Seen::kYes : internal::Seen::kNotHandled);
  });
}

Result<Agent> Agent::Start(Engine& engine, AgentOptions options) {
  const std::shared_ptr<Loop>& loop = internal::Access::loop(engine);
  if (loop == nullptr) return internal::EngineClosed();
  // Apart from the options, so that it is never destroyed under the lock.
  TransferAgent::OnNotification on_notification;
  if (options.on_notification) {
    on_notification = std::make_shared<TransferAgent::OnNotification::element_type>(
        std::exchange(options.on_notification, {}));
  }
  const Loop::Lock lock(*loop);
  auto state = std::make_shared<TransferAgent>(loop, std::move(options));
  if (Status status = state->Start(on_notification); !status.ok()) return status;
  Agent agent;
  agent.agent_ = std::move(state);
  return agent;
}

Agent& Agent::operator=(Agent&& other) noexcept {
  Agent old(std::move(other));
  std::swap(agent_, old.agent_);
  return *this;
}

Agent::~Agent() { internal::EndHandle(agent_); }

Result<Exposure> Agent::Expose(std::string_view name, const Memory& memory, Access access) {
  return Expose(name, memory, access, memory.bytes());
}

Result<Exposure> Agent::Expose(std::string_view name, const Memory& memory, Access access,
                               Bytes part) {
  if (agent_ == nullptr) return AgentClosed();
  const Loop::Lock lock(agent_->loop());
  agent_->loop().Tick();
  auto exposed = agent_->target().Expose(name, memory, access, part);
  if (!exposed.ok()) return exposed.status();
  Exposure exposure;
  exposure.exposed_ = std::move(*exposed);
  return exposure;
}

Result<Exposure> Agent::Lend(const Memory& memory, size_t page_bytes,
                             std::span<const uint32_t> pages, Access access) {
  if (agent_ == nullptr) return AgentClosed();
  const Loop::QuietLock lock(agent_->loop());
  auto exposed = agent_->target().Lend(memory, page_bytes, pages, access);
  if (!exposed.ok()) return exposed.status();
  Exposure exposure;
  exposure.exposed_ = std::move(*exposed);
  return exposure;
}

Result<Segment> Agent::Open(std::string_view address, std::string_view name) {
  if (agent_ == nullptr) return AgentClosed();
  const Loop::QuietLock lock(agent_->loop());
  auto state = agent_->Open(address, name);
  if (!state.ok()) return state.status();
  Segment segment;
  segment.agent_ = agent_;
  segment.state_ = std::move(*state);
  return segment;
}

Result<BatchId> Agent::Submit(const Batch& batch, Callback<void(const Report&)> on_done,
                              Callback<void(const Status&)> on_failure) {
  return SubmitTo(agent_.get(), batch, on_done, on_failure);
}

Result<BatchId> Agent::Submit(const Prepared& batch, Callback<void(const Report&)> on_done,
                              Callback<void(const Status&)> on_failure) {
  return SubmitTo(agent_.get(), batch.plan_, on_done, on_failure);
}

Result<Prepared> Agent::Prepare(const Batch& batch) {
  if (agent_ == nullptr) return AgentClosed();
  const auto plan = std::make_shared<internal::BatchPlan>();
  const Loop::QuietLock lock(agent_->loop());
  Status status = agent_->Plan(batch, *plan);
  if (status.ok()) status = plan->CheckRemote();
  if (!status.ok()) return status;
  Prepared prepared;
  prepared.plan_ = plan;
  return prepared;
}

bool Agent::Cancel(BatchId id) {
  if (agent_ == nullptr) return false;
  const Loop::Lock lock(agent_->loop());
  BatchRecord* record = agent_->Find(internal::Id<BatchRecord>::Unpack(static_cast<uint64_t>(id)));
  if (record == nullptr || record->failed() || agent_->closed()) return false;
  agent_->loop().Tick();
  record->Recall();
  return true;
}

Report Agent::Run(const Batch& batch) {
  // Our own reference: a callback that runs meanwhile may destroy this Agent.
  const std::shared_ptr<TransferAgent> agent = agent_;
  const auto refused = [&](const Status& status) {
    const size_t blocks = std::min(batch.blocks.size(), kMaxBlocks);
    return Report{.status = status, .blocks = std::vector(blocks, Fate::kNotStarted)};
  };
  if (agent == nullptr) return refused(AgentClosed());
  const Loop::Lock lock(agent->loop());
  const Result<BatchRecord*> accepted = agent->Accept(batch);
  if (!accepted.ok()) return refused(accepted.status());
  BatchRecord& record = **accepted;
  record.blocking = true;
  agent->Launch(record);
  // Closing the engine fails the batch and waits for its memory, so this cannot end early.
  FL_CHECK(agent->loop().Drive(internal::kNever, [&] { return record.done(); }));
  Report report = std::move(record.report);
  record.Recycle();
  return report;
}

}  // namespace fenceline::transfer

namespace fenceline::internal {

Result<transfer::Exposure> TransferAccess::LendPart(transfer::Agent& agent, const Memory& memory,
                                                    std::span<std::byte> part,
                                                    transfer::Access access) {
  const Loop::QuietLock lock(agent.agent_->loop());
  constexpr uint32_t kOnlyPage = 0;
  auto exposed = agent.agent_->target().Lend(memory, part.size(), {&kOnlyPage, 1}, access, part);
  if (!exposed.ok()) return exposed.status();
  transfer::Exposure exposure;
  exposure.exposed_ = std::move(*exposed);
  return exposure;
}

}  // namespace fenceline::internal
