#include "transport/transfer/agent.h"

#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

size_t SliceBytes(size_t wanted, const Limits& limits) {
  if (wanted == 0) wanted = limits.rails() > 1 ? size_t{256} << 10 : size_t{1} << 20;
  return std::min({wanted, limits.max_transfer_bytes, limits.max_grant_bytes});
}

// Null if all lie within `size`. `furthest` is then the one that ends last at the peer.
const transfer::Block* FindBadBlock(std::span<const transfer::Block> blocks, size_t size,
                                    size_t& furthest) {
  const transfer::Block* last = blocks.data();
  uint64_t last_end = 0;
  for (const transfer::Block& block : blocks) {
    const uint64_t local_end = block.local + block.bytes;
    const uint64_t remote_end = block.remote + block.bytes;
    if (local_end < block.bytes || local_end > size || remote_end < block.bytes) return &block;
    if (remote_end <= last_end) continue;
    last_end = remote_end;
    last = &block;
  }
  furthest = last - blocks.data();
  return nullptr;
}

}  // namespace

Status AgentClosed() {
  return {Code::kClosed,
          "the agent is empty, closed with its engine, or inherited through fork; start a new one"};
}

bool LinkBudget::MayOpen(Destination& destination) {
  if (open_ < limit_) return true;
  if (!destination.ListNode<WaitingTag>::linked()) waiting_.PushBack(destination);
  RebalanceSoon();
  return false;
}

void LinkBudget::OnFenced() {
  --open_;
  --ending_;
  RebalanceSoon();
}

void LinkBudget::OnIdle(Destination& destination) {
  idle_.PushBack(destination);
  RebalanceSoon();
}

void LinkBudget::OnBusy(Destination& destination) {
  if (destination.ListNode<IdleTag>::linked()) idle_.Remove(destination);
}

void LinkBudget::Forget(Destination& destination) {
  OnBusy(destination);
  if (destination.ListNode<WaitingTag>::linked()) waiting_.Remove(destination);
  if (waiting_.empty()) timer_.Cancel();
}

void LinkBudget::RebalanceSoon() {
  if (!waiting_.empty()) timer_.Set(core_.now());
}

void LinkBudget::Rebalance() {
  while (open_ < limit_ && !waiting_.empty()) waiting_.PopFront()->RetryOpening();
  while (ending_ < waiting_.size() && !idle_.empty()) {
    ++core_.counters().transfer_peers_evicted;
    idle_.front()->Disconnect();
  }
}

TransferAgent::TransferAgent(std::shared_ptr<Loop> loop, transfer::AgentOptions options)
    : loop_(std::move(loop)),
      options_(std::move(options)),
      slice_bytes_(SliceBytes(options_.slice_bytes, core().limits())),
      target_(*this),
      links_(core(), options_.max_links),
      tidy_timer_(core().timers(), [this] {
        for (const std::string& address : std::exchange(untidy_, {})) {
          const auto found = destinations_.find(address);
          if (found != destinations_.end() && found->second.unused()) destinations_.erase(found);
        }
      }) {}

Status TransferAgent::Start(OnNotification& on_notification) {
  if (loop_->closed()) return EngineClosed();
  if (options_.max_links == 0 || options_.max_batches == 0) {
    return {Code::kInvalidArgument, "max_links or max_batches is 0; give each at least 1"};
  }
  Status status = Channel::CheckDevice(core().limits(), "batch transfer");
  if (status.ok()) status = core().AddService(options_.service, target_);
  if (!status.ok()) return status;
  on_notification_ = std::move(on_notification);
  loop_->tenants().PushBack(*this);
  return {};
}

// With one rail there is no other to turn to, so a slow one gets longer.
Duration TransferAgent::stall_timeout() const {
  const Settings& settings = core().settings();
  return core().limits().rails() > 1 ? settings.patience : settings.peer_timeout;
}

void TransferAgent::Shutdown() {
  if (std::exchange(closed_, true)) return;
  loop_->tenants().Remove(*this);
  loop_->Tick();
  core().RemoveService(options_.service);
  tidy_timer_.Cancel();
  for (BatchRecord& record : records_) record.Recall();
  for (auto& entry : destinations_) entry.second.Disconnect();
  target_.Shutdown();
}

void TransferAgent::End() {
  Shutdown();
  loop_->Finish(tasks_, kNever, [&] { return active_batches_ == 0 && target_.idle(); });
  OnNotification callback = std::move(on_notification_);
  const Loop::Unlock unlock(*loop_);
  callback = nullptr;
}

Result<std::shared_ptr<SegmentState>> TransferAgent::Open(std::string_view address,
                                                          std::string_view name) {
  if (closed()) return AgentClosed();
  address = Trim(address);
  if (Status status = core().control().CheckAddress(address); !status.ok()) return status;
  const auto segment = std::make_shared<SegmentState>();
  if (Ticket::IsOne(name)) {
    Result<Ticket> ticket = Ticket::Parse(name);
    if (!ticket.ok()) return ticket.status();
    segment->digest = ticket->Digest();
    segment->size = ticket->pages.size() * ticket->page_bytes;
    segment->ticket = std::move(*ticket);
  } else if (name.empty() || name.size() > transfer::kMaxNameBytes) {
    return Failure(Code::kInvalidArgument, "the segment's name has {} bytes; give it 1 to {}",
                   name.size(), transfer::kMaxNameBytes);
  } else {
    segment->name = name;
  }
  const std::string key(address);
  segment->destination = &destinations_.try_emplace(key, *this, key).first->second;
  segment->destination->AddSegment();
  segment->bindings.resize(core().limits().rails());
  return segment;
}

Status TransferAgent::WaitUntilReady(const std::shared_ptr<SegmentState>& segment,
                                     Duration timeout) {
  if (closed()) return AgentClosed();
  if (!segment->ended.ok()) return segment->ended;
  Destination& destination = *segment->destination;
  const TimePoint limit = Later(loop_->Tick(), timeout);
  destination.Enter();
  Status status;
  loop_->Drive(limit, [&] {
    status = closed() ? AgentClosed() : segment->ended;
    if (status.ok()) status = destination.Readiness(segment);
    return status.code() != Code::kTimeout;
  });
  destination.Leave();
  return status;
}

Status TransferAgent::Plan(const transfer::Batch& batch, BatchPlan& plan) const {
  if (closed()) return AgentClosed();
  if (batch.memory == nullptr || batch.segment == nullptr || batch.segment->agent_.get() != this) {
    return {Code::kInvalidArgument, "a batch needs memory, and a segment that this agent opened"};
  }
  const Result<Registration*> memory = Registration::Of(*batch.memory, *loop_);
  if (!memory.ok()) return memory.status();
  if (batch.op == transfer::Op::kRead && (*memory)->range().read_only) {
    return {Code::kInvalidArgument, "the memory is read_only, so nothing can be read into it"};
  }
  const Bytes payload = batch.notify.value_or(Bytes());
  if (batch.blocks.size() > transfer::kMaxBlocks ||
      payload.size() > transfer::kMaxNotificationBytes) {
    return Failure(
        Code::kInvalidArgument,
        "the batch has {} blocks and a notification of {} bytes; the limits are {} and {}",
        batch.blocks.size(), payload.size(), transfer::kMaxBlocks, transfer::kMaxNotificationBytes);
  }
  const size_t size = (*memory)->bytes().size();
  if (const transfer::Block* block = FindBadBlock(batch.blocks, size, plan.furthest)) {
    return Failure(Code::kInvalidArgument,
                   "block {} has {} bytes from local offset {} and remote offset {}, and the "
                   "memory has {}; correct it",
                   block - batch.blocks.data(), block->bytes, block->local, block->remote, size);
  }
  plan.op = batch.op;
  plan.memory = Access::registration(*batch.memory);
  plan.segment = batch.segment->state_;
  plan.blocks.assign(batch.blocks.begin(), batch.blocks.end());
  plan.timeout = batch.timeout;
  plan.notifies = batch.notify.has_value();
  plan.payload = payload.text();
  return {};
}

BatchRecord& TransferAgent::NextRecord() {
  if (free_records_.empty()) {
    free_records_.push_back(&records_.emplace_back(*this, static_cast<uint32_t>(records_.size())));
  }
  return *free_records_.back();
}

Result<BatchRecord*> TransferAgent::Accept(const transfer::Batch& batch) {
  if (closed()) return AgentClosed();
  BatchPlan& plan = NextRecord().own_plan;
  if (Status status = Plan(batch, plan); !status.ok()) return status;
  return Begin(plan);
}

Result<BatchRecord*> TransferAgent::Accept(const std::shared_ptr<const BatchPlan>& plan) {
  if (closed()) return AgentClosed();
  const Destination* destination = plan != nullptr ? plan->segment->destination : nullptr;
  if (plan == nullptr || &plan->memory->loop() != loop_.get() || plan->memory->ending() ||
      (destination != nullptr && !destination->BelongsTo(*this))) {
    return Status(
        Code::kInvalidArgument,
        "the batch was not prepared by this agent, or its memory is gone; prepare it again");
  }
  Result<BatchRecord*> record = Begin(*plan);
  if (record.ok()) (*record)->prepared = plan;
  return record;
}

Result<BatchRecord*> TransferAgent::Begin(const BatchPlan& plan) {
  if (!plan.segment->ended.ok()) return plan.segment->ended;
  if (Status status = plan.CheckRemote(); !status.ok()) return status;
  if (active_batches_ >= options_.max_batches) {
    return Failure(Code::kBusy, "{} batches are unfinished; wait for some, or raise max_batches",
                   active_batches_);
  }
  BatchRecord& record = NextRecord();
  free_records_.pop_back();
  ++active_batches_;
  loop_->Tick();
  record.Begin(plan);
  return &record;
}

// After neglect the next round first finds out which lanes are still alive.
void TransferAgent::Launch(const BatchRecord& batch) const {
  if (!core().neglected() && batch.plan().timeout > Duration::zero()) {
    batch.plan().segment->destination->Pump();
  }
}

BatchRecord* TransferAgent::Find(Id<BatchRecord> id) {
  BatchRecord* record = id.index < records_.size() ? &records_[id.index] : nullptr;
  return record != nullptr && record->id == id && record->active() ? record : nullptr;
}

[[gnu::noinline]] Slice& TransferAgent::AddSlice() { return slices_.emplace_back(); }

void TransferAgent::Tidy(const Destination& destination) {
  if (closed_ || !destination.unused()) return;
  untidy_.insert(destination.address());
  tidy_timer_.Set(core().now());
}

}  // namespace fenceline::internal
