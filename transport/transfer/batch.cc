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
  blocks_ = plan.blocks;
  local_ = {.data = plan.memory->bytes().data(), .bytes = 0, .region = plan.memory->region()};
  ticket_ = plan.segment->ticket.pages.empty() ? nullptr : &plan.segment->ticket;
  opcode_ = plan.op == transfer::Op::kRead ? Opcode::kRead : Opcode::kWrite;
  destination_ = plan.segment->destination;
  next_block_ = next_offset_ = answers_awaited = notification_serial = 0;
  unflushed.clear();
  asked_to_fence_ = done_ = checked = blocking = false;
  report.status = {};
  report.blocks.assign(plan.blocks.size(), Fate::kDone);
  report.notification = Fate::kNotStarted;
  report.peer_is_quiet = true;
  plan.memory->Lend(*this);
  plan.segment->batches.PushBack(*this);
  ++agent_.core().counters().transfer_batches_started;
  started_ = agent_.core().now();
  timer_.SetInOrder(Later(agent_.core().now(), plan.timeout));
  while (next_block_ < blocks_.size() && blocks_[next_block_].bytes == 0) ++next_block_;
  destination_->Add(*this);
}

size_t BatchRecord::Cut(Binding& binding, size_t most, size_t quota, List<Slice>& cut,
                        List<LaneOp>& ops) {
  Slice* again = retries_.PopFront();
  if (again == nullptr) {
    return ticket_ != nullptr ? CutNew<true>(binding, most, quota, cut, ops)
                              : CutNew<false>(binding, most, quota, cut, ops);
  }
  again->Aim(binding, binding.PieceAt(again->remote).KeyAt(again->remote));
  cut.PushBack(*again);
  ops.PushBack(*again);
  return again->local.bytes;
}

// Its state is in locals, which the compiler could not otherwise keep in registers.
template <bool kPaged>
size_t BatchRecord::CutNew(Binding& binding, size_t most, size_t quota, List<Slice>& cut,
                           List<LaneOp>& ops) {
  const Binding::Piece* piece = &binding.pieces.front();
  const transfer::Block* block = &blocks_[next_block_];
  const transfer::Block* const end = blocks_.data() + blocks_.size();
  List<Slice> new_slices;
  List<LaneOp> new_ops;
  uint64_t offset = next_offset_;
  size_t total = 0;
  do {
    const uint64_t left = block->bytes - offset;
    uint64_t remote = block->remote + offset;  // NOLINT(misc-const-correctness): only if unpaged.
    uint64_t bytes = std::min<uint64_t>(left, agent_.slice_bytes());
    if constexpr (kPaged) {
      const uint64_t within = remote % ticket_->page_bytes;
      remote = ticket_->pages[remote / ticket_->page_bytes] * ticket_->page_bytes + within;
      bytes = std::min(bytes, ticket_->page_bytes - within);
    }
    if (remote < piece->start || remote >= piece->end) [[unlikely]] {
      piece = &binding.PieceAt(remote);
    }
    bytes = std::min(bytes, piece->end - remote);
    Slice& slice = agent_.NewSlice();
    slice.batch = this;
    slice.block = block;
    slice.tries = 0;
    slice.remote = remote;
    slice.work.opcode = opcode_;
    slice.Aim(binding, piece->KeyAt(remote));
    slice.local = {
        .data = local_.data + block->local + offset, .bytes = bytes, .region = local_.region};
    new_slices.PushBack(slice);
    new_ops.PushBack(slice);
    total += bytes;
    offset += bytes;
    if (bytes == left) {
      offset = 0;
      while (++block != end && block->bytes == 0) {
      }
    }
  } while (new_ops.size() < most && total < quota && block != end);
  next_block_ = block - blocks_.data();
  next_offset_ = offset;
  slices_ += new_slices.size();
  Counters& counters = agent_.core().counters();
  (opcode_ == Opcode::kRead ? counters.transfer_read_bytes : counters.transfer_written_bytes) +=
      total;
  cut.Append(new_slices);
  ops.Append(new_ops);
  return total;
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
  const bool untouched = slice.tries == 0 && slice.local.bytes == slice.block->bytes;
  report.blocks[slice.block - blocks_.data()] = untouched ? Fate::kNotStarted : Fate::kUnknown;
  agent_.FreeSlice(slice);
  --slices_;
}

void BatchRecord::Fail(const Status& status) {
  if (!active() || failed()) return;
  report.status = destination_->Describe(status.code(), status.message());
  ++agent_.core().counters().transfer_batches_failed;
  agent_.core().statistics().transfer_errors.Add(status.code());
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

[[gnu::noinline]] void BatchRecord::Review() {
  if (done_) return;
  if (!failed() && (has_slices_to_start() || awaits_notifying() || !checked)) {
    plan_->segment->ended.ok() ? destination_->Queue(*this) : Fail(TakenBack());
    return;
  }
  if (slices_ > 0 || (answers_awaited > 0 && !failed())) return;
  done_ = true;
  agent_.core().statistics().transfer_batches.Add(agent_.core().now() - started_);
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
