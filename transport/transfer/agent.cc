#include "transport/transfer/agent.h"

#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

constexpr size_t kLinksPerRail = 1024;

size_t SliceBytes(size_t wanted, const Limits& limits) {
  if (wanted == 0) wanted = limits.rails() > 1 ? size_t{256} << 10 : size_t{1} << 20;
  return std::min({wanted, limits.max_transfer_bytes, limits.max_grant_bytes});
}

}  // namespace

Status AgentClosed() {
  return {Code::kClosed, "the agent or its engine is closed; start a new one"};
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
  if (!waiting_.empty()) timer_.Soon();
}

void LinkBudget::Rebalance() {
  while (open_ < limit_ && !waiting_.empty()) waiting_.PopFront()->RetryOpening();
  if (ending_ >= waiting_.size() || idle_.empty()) return;
  ++core_.counters().transfer_peers_evicted;
  idle_.front()->Disconnect();
  // Its links count as ending only once their sessions have been told.
  RebalanceSoon();
}

TransferAgent::TransferAgent(Core& core, Consumer* consumer, transfer::AgentOptions options)
    : Machine(core, consumer),
      options_(std::move(options)),
      slice_bytes_(SliceBytes(options_.slice_bytes, core.limits())),
      target_(*this),
      links_(core,
             options_.max_links != 0 ? options_.max_links : kLinksPerRail * core.limits().rails()),
      tidy_timer_(core.timers(), [this] {
        for (const std::string& address : std::exchange(untidy_, {})) {
          const auto found = destinations_.find(address);
          if (found != destinations_.end() && found->second.unused()) destinations_.erase(found);
        }
      }) {}

Status TransferAgent::Start() {
  if (options_.max_batches == 0) {
    return {Code::kInvalidArgument, "max_batches is 0; give at least 1"};
  }
  const Status status = Session::CheckDevice(core().limits(), "batch transfer");
  return status.ok() ? core().AddService(options_.service, target_) : status;
}

// With one rail there is no other to turn to, so a slow one gets longer.
Duration TransferAgent::stall_timeout() const {
  const Settings& settings = core().settings();
  return core().limits().rails() > 1 ? settings.stall_timeout : settings.peer_timeout;
}

void TransferAgent::OnShutdown() {
  core().RemoveService(options_.service, target_);
  tidy_timer_.Cancel();
  for (const Id<BatchRecord> id : batches_.Keys()) batches_[id]->Cancel();
  for (auto& entry : destinations_) entry.second.Disconnect();
  target_.Shutdown();
}

Result<SegmentState*> TransferAgent::Open(std::string_view address, std::string_view name) {
  address = Trim(address);
  if (Status status = core().control().CheckAddress(address); !status.ok()) return status;
  auto* segment = &New<SegmentState>(*this);
  if (Ticket::IsOne(name)) {
    Result<Ticket> ticket = Ticket::Parse(name);
    if (!ticket.ok()) return ticket.status();
    segment->digest = ticket->Digest();
    segment->sizes.assign(ticket->regions, ticket->pages.size() * ticket->page_bytes);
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

Status TransferAgent::Plan(const transfer::Batch& batch, SegmentState* segment,
                           BatchPlan& plan) const {
  if (batch.memory == nullptr || segment == nullptr || segment->agent.get() != this) {
    return {Code::kInvalidArgument, "a batch needs memory, and a segment that this agent opened"};
  }
  const Result<Region*> memory = Region::FirstOf(*batch.memory, core());
  return memory.ok() ? plan.Fill(batch, **memory, *segment) : memory.status();
}

Status TransferAgent::Submit(BatchRecord& batch, const BatchPlan& plan, TimePoint deadline) {
  if (closed()) return AgentClosed();
  if (plan.segment->agent.get() != this || plan.memory->ending()) {
    return {Code::kInvalidArgument,
            "the batch was not prepared by this agent, or its memory is gone; prepare it again"};
  }
  if (!plan.segment->ended.ok()) return plan.segment->ended;
  if (plan.notifies && !plan.segment->series.failure().ok()) return plan.segment->series.failure();
  if (Status status = plan.CheckRemote(); !status.ok()) return status;
  for (const Region* region : plan.on_gpus) {
    if (Status status = region->CheckAllocated(); !status.ok()) return status;
  }
  if (!has_room()) {
    return Failure(Code::kBusy, "{} batches are unfinished; wait for some, or raise max_batches",
                   batches_.size());
  }
  batch.id = batches_.Insert(&batch);
  batch.Begin(plan, deadline);
  // After a stall the next round first finds out which lanes are still alive.
  if (!core().loop_stalled() && deadline > core().now()) plan.segment->destination->PumpOrCork();
  return {};
}

BatchRecord* TransferAgent::Find(Id<BatchRecord> id) {
  BatchRecord** batch = batches_.Find(id);
  return batch != nullptr ? *batch : nullptr;
}

void TransferAgent::Tidy(const Destination& destination) {
  if (closed() || !destination.unused()) return;
  untidy_.insert(destination.address());
  tidy_timer_.Soon();
}

}  // namespace fenceline::internal
