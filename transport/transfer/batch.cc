#include "transport/transfer/batch.h"

#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/transfer/agent.h"

namespace fenceline::internal {

using transfer::Fate;

Status TakenBack() { return {Code::kStale, "the peer has taken the memory back"}; }

Status BatchPlan::CheckRemote() const {
  const bool reads = op == transfer::Op::kRead;
  if (segment->rights && !Allows(*segment->rights, reads ? Rights::kRead : Rights::kWrite)) {
    return Failure(Code::kInvalidArgument, "the peer does not allow {0} there; expose it for {0}",
                   reads ? "reading" : "writing");
  }
  if (blocks.empty() || !segment->size) return {};
  const transfer::Block& last = blocks[furthest];
  if (last.remote + last.bytes <= *segment->size) return {};
  return Failure(Code::kInvalidArgument,
                 "block {} ends at byte {}, and the segment has {}; correct its remote offset",
                 furthest, last.remote + last.bytes, *segment->size);
}

BatchRecord::BatchRecord(TransferAgent& agent, uint32_t index)
    : Task(agent.tasks()),
      id{.index = index, .version = 1},
      agent_(agent),
      timer_(agent.core().timers(), [this] { OnTimer(); }) {}

void BatchRecord::Begin(const BatchPlan& plan) {
  plan_ = &plan;
  destination_ = plan.segment->destination;
  next_block_ = next_offset_ = unflushed_rails = answers_awaited = notification_serial = 0;
  asked_to_fence_ = done_ = checked = blocking = false;
  report.status = {};
  report.blocks.assign(plan.blocks.size(), Fate::kDone);
  report.notification = Fate::kNotStarted;
  report.peer_is_quiet = true;
  plan.memory->Lend(*this);
  plan.segment->batches.PushBack(*this);
  ++agent_.core().counters().transfer_batches_started;
  timer_.Set(Later(agent_.core().now(), plan.timeout));
  SkipEmptyBlocks();
  destination_->Add(*this);
}

void BatchRecord::SkipEmptyBlocks() {
  const std::vector<transfer::Block>& blocks = plan_->blocks;
  while (next_block_ < blocks.size() && blocks[next_block_].bytes == next_offset_) {
    ++next_block_;
    next_offset_ = 0;
  }
}

Slice& BatchRecord::Cut(Binding& binding) {
  Slice* slice = retries_.PopFront();
  const bool fresh = slice == nullptr;
  if (fresh) {
    const transfer::Block& block = plan_->blocks[next_block_];
    slice = &agent_.NewSlice();
    ++slices_;
    slice->batch = this;
    slice->block = static_cast<uint32_t>(next_block_);
    slice->tries = 0;
    slice->remote = block.remote + next_offset_;
    size_t bytes = std::min<uint64_t>(block.bytes - next_offset_, agent_.slice_bytes());
    if (const Ticket& ticket = plan_->segment->ticket; !ticket.pages.empty()) {
      const uint64_t within = slice->remote % ticket.page_bytes;
      slice->remote = ticket.pages[slice->remote / ticket.page_bytes] * ticket.page_bytes + within;
      bytes = std::min(bytes, ticket.page_bytes - within);
    }
    slice->local = {.data = plan_->memory->bytes().data() + block.local + next_offset_,
                    .bytes = bytes,
                    .region = plan_->memory->region()};
  }
  // Every binding of one exposure has its keys in the same pieces, so a retry needs no new cut.
  const Binding::Piece& piece = binding.PieceAt(slice->remote);
  slice->binding = &binding;
  slice->work.opcode = plan_->op == transfer::Op::kRead ? Opcode::kRead : Opcode::kWrite;
  slice->work.local = {&slice->local, 1};
  slice->work.remote = {.address = piece.key.address + (slice->remote - piece.start),
                        .key = piece.key.key};
  if (fresh) {
    slice->local.bytes = std::min(slice->local.bytes, piece.end - slice->remote);
    next_offset_ += slice->local.bytes;
    SkipEmptyBlocks();
  }
  return *slice;
}

void BatchRecord::OnSliceDone(Slice& slice) {
  agent_.FreeSlice(slice);
  if (--slices_ == 0) Review();
}

void BatchRecord::OnSliceReturned(Slice& slice, const Status& reason) {
  if (slice.posted && ++slice.tries > agent_.options().retries) {
    Fail(Failure(Code::kInterrupted, "{}, in each of {} tries", reason.message(), slice.tries));
  }
  if (failed()) {
    Drop(slice);
  } else {
    if (slice.posted) ++agent_.core().counters().transfer_slices_retried;
    retries_.PushBack(slice);
  }
  Review();
}

void BatchRecord::OnSliceAbandoned(Slice& slice) {
  report.peer_is_quiet = false;
  ++slice.tries;
  Drop(slice);
  Review();
}

void BatchRecord::Drop(Slice& slice) {
  const bool untouched = slice.tries == 0 && slice.local.bytes == plan_->blocks[slice.block].bytes;
  report.blocks[slice.block] = untouched ? Fate::kNotStarted : Fate::kUnknown;
  agent_.FreeSlice(slice);
  --slices_;
}

void BatchRecord::Fail(const Status& status) {
  if (!active() || failed()) return;
  report.status = destination_->Describe(status.code(), status.message());
  ++agent_.core().counters().transfer_batches_failed;
  if (on_failure) agent_.core().tasks().Push(*this);
  std::fill(report.blocks.begin() + static_cast<ptrdiff_t>(next_block_), report.blocks.end(),
            Fate::kNotStarted);
  if (next_offset_ > 0) report.blocks[next_block_] = Fate::kUnknown;
  next_block_ = plan_->blocks.size();
  while (Slice* slice = retries_.PopFront()) Drop(*slice);
  timer_.Set(Later(agent_.core().now(), agent_.core().settings().drain_timeout));
  // The extra slice keeps the batch from finishing halfway through.
  ++slices_;
  destination_->Withdraw(*this);
  --slices_;
  Review();
}

void BatchRecord::Recall() { Fail({Code::kCancelled, "cancelled"}); }

// What is in flight gets a moment to finish. Then its lanes are fenced, and the peer gets a moment
// to say that it has fenced too.
void BatchRecord::OnTimer() {
  if (!failed()) {
    Fail(Failure(Code::kTimeout, "not done within {}: {}", FormatDuration(plan_->timeout),
                 destination_->WhyWaiting(*plan_->segment)));
    return;
  }
  timer_.Set(Later(agent_.core().now(), agent_.core().settings().drain_timeout));
  std::exchange(asked_to_fence_, true) ? destination_->Abandon(this) : destination_->Fence(*this);
}

void BatchRecord::Review() {
  if (done_) return;
  if (!failed() && (has_slices_to_start() || awaits_notifying() || !checked)) {
    plan_->segment->ended.ok() ? destination_->Queue(*this) : Fail(TakenBack());
    return;
  }
  if (slices_ > 0 || (answers_awaited > 0 && !failed())) return;
  done_ = true;
  timer_.Cancel();
  plan_->segment->batches.Remove(*this);
  plan_->memory->Return(*this);
  std::exchange(destination_, nullptr)->Remove(*this);
  agent_.OnBatchDone();
  if (!blocking) agent_.core().tasks().Push(*this);
}

// Runs twice after a failure. on_failure may destroy the agent, which runs the second time inside
// it.
void BatchRecord::Run(Loop& loop) {
  const std::shared_ptr<TransferAgent> agent = agent_.shared_from_this();
  Callback<void(const Status&)> early = std::move(on_failure);
  if (early && failed()) {
    if (done_) agent->core().tasks().Push(*this);
    loop.CallUser(agent->tasks(),
                  [&, status = report.status] { std::exchange(early, {})(status); });
    return;
  }
  loop.CallUser(agent->tasks(), [&] {
    early = {};
    std::exchange(on_done, {})(report);
  });
  Recycle();
}

void BatchRecord::Recycle() {
  ++id.version;
  plan_ = nullptr;
  prepared = nullptr;
  own_plan.memory = nullptr;
  own_plan.segment = nullptr;
  agent_.FreeRecord(*this);
}

}  // namespace fenceline::internal
