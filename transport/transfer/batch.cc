#include "transport/transfer/batch.h"

#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/transfer/agent.h"

namespace fenceline::internal {

using transfer::Fate;

namespace {

void Aim(Slice& slice, const Route& route, const RemoteKeys::Piece& piece) {
  slice.binding = &route.binding;
  slice.hold = route.hold;
  slice.work.remote = piece.KeyAt(slice.remote);
  slice.posted = false;
}

}  // namespace

Status TakenBack() { return {Code::kStale, "the peer has taken the memory back"}; }

SegmentState::SegmentState(TransferAgent& agent)
    : Counted(agent.core()), agent(agent), series(agent.core().timers()) {}

BatchRecord::BatchRecord(TransferAgent& agent)
    : Operation(agent, agent.core().timers(), TransferAgent::kBatch),
      agent_(agent),
      peer_timer_(agent.core().timers(), [this] { OnPeerTimer(); }) {}

void BatchRecord::Begin(const BatchPlan& plan, TimePoint deadline) {
  Operation::Begin(deadline, true);
  plan_ = &plan;
  run_ = plan.runs.data();
  end_run_ = run_ + plan.runs.size();
  if (run_ != end_run_) next_block_ = plan.blocks.data() + run_->first_block;
  ticket_ = plan.segment->ticket.pages.empty() ? nullptr : &plan.segment->ticket;
  opcode_ = plan.op == transfer::Op::kRead ? Opcode::kRead : Opcode::kWrite;
  destination_ = plan.segment->destination;
  turn_bytes = place_in_series = next_offset_ = started_slices_ = answers_awaited =
      notification_serial = 0;
  unflushed.clear();
  checked = was_too_late = false;
  answer.blocks.assign(plan.fates, Fate::kDone);
  answer.notification = Fate::kNotStarted;
  answer.peer_is_quiet = true;
  Lend(*plan.memory, &agent_);
  plan.segment->batches.PushBack(*this);
  ++agent_.core().counters().transfer_batches_started;
  started_ = agent_.core().now();
  SkipEmptyBlocks();
  Series& series = plan.segment->series;
  if (plan.more || (plan.notifies && series.has_begun())) series.Add(*this);
  destination_->Add(*this);
}

void BatchRecord::SkipEmptyBlocks() {
  const transfer::Block* const blocks = plan_->blocks.data();
  while (run_ != end_run_) {
    for (; next_block_ != blocks + run_->end_block; ++next_block_) {
      if (next_block_->bytes != 0) return;
    }
    if (++run_ != end_run_) next_block_ = blocks + run_->first_block;
  }
}

size_t BatchRecord::Cut(const Route& route, List<Slice>& cut, List<LaneOp>& ops) {
  Slice* again = retries_.PopFront();
  if (again == nullptr) {
    return ticket_ != nullptr ? CutNew<true>(route, cut, ops) : CutNew<false>(route, cut, ops);
  }
  Aim(*again, route, route.binding.keys.At(again->run->remote_region, again->remote));
  cut.PushBack(*again);
  ops.PushBack(*again);
  return again->local.bytes;
}

// Its state is in locals, which the compiler could not otherwise keep in registers.
template <bool kPaged>
size_t BatchRecord::CutNew(const Route& shared_route, List<Slice>& cut, List<LaneOp>& ops) {
  const Route route = shared_route;
  Pool<Slice>& pool = agent_.slices();
  const uint64_t slice_bytes = agent_.slice_bytes();
  RemoteKeys::Piece piece;
  const BatchPlan::Run* run = run_;
  const transfer::Block* block = next_block_;
  const transfer::Block* end = plan_->blocks.data() + run->end_block;
  List<Slice>::Appender new_slices(cut);
  List<LaneOp>::Appender new_ops(ops);
  uint64_t offset = next_offset_;
  size_t slices_left = route.most_slices;
  auto bytes_left = static_cast<int64_t>(route.most_bytes);
  do {
    uint64_t remote = block->remote + offset;  // NOLINT(misc-const-correctness): only if unpaged.
    const uint64_t left = block->bytes - offset;
    uint64_t bytes = std::min(left, slice_bytes);
    if constexpr (kPaged) {
      const uint64_t within = remote % ticket_->page_bytes;
      remote = ticket_->pages[remote / ticket_->page_bytes] * ticket_->page_bytes + within;
      bytes = std::min(bytes, ticket_->page_bytes - within);
    }
    if (remote < piece.start || remote + bytes > piece.end) [[unlikely]] {
      piece = route.binding.keys.At(run->remote_region, remote);
      bytes = std::min(bytes, piece.end - remote);
    }
    Slice& slice = pool.Take();
    slice.batch = this;
    slice.run = run;
    slice.block = block;
    slice.tries = slice.excused = 0;
    slice.remote = remote;
    slice.work.opcode = opcode_;
    Aim(slice, route, piece);
    slice.local = {
        .data = run->local + block->local + offset, .bytes = bytes, .region = run->local_region};
    new_slices.Add(slice);
    new_ops.Add(slice);
    --slices_left;
    bytes_left -= static_cast<int64_t>(bytes);
    offset += bytes;
    if (bytes == left) [[likely]] {
      offset = 0;
      if (++block == end || block->bytes == 0) {
        next_block_ = block;
        SkipEmptyBlocks();
        block = next_block_;
        // The next region may want another rail.
        if (run_ == end_run_ || run_->near_rails != run->near_rails) break;
        run = run_;
        end = plan_->blocks.data() + run->end_block;
        piece.end = 0;
      }
    }
    if (bytes_left <= 0) break;
  } while (slices_left != 0);
  const size_t count = route.most_slices - slices_left;
  const size_t total = route.most_bytes - bytes_left;
  next_block_ = block;
  next_offset_ = offset;
  slices_ += count;
  started_slices_ += count;
  Counters& counters = agent_.core().counters();
  (opcode_ == Opcode::kRead ? counters.transfer_read_bytes : counters.transfer_written_bytes) +=
      total;
  return total;
}

void BatchRecord::OnSliceDone(Slice& slice) {
  agent_.slices().Give(slice);
  if (--slices_ == 0) Review();
}

void BatchRecord::OnSliceReturned(Slice& slice, const Status& reason) {
  if (slice.posted && ++slice.tries - slice.excused > agent_.options().retries) {
    Fail(Failure(Code::kInterrupted, "{}, in each of {} tries", reason.message(),
                 slice.tries - slice.excused));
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
  answer.peer_is_quiet = false;
  ++slice.tries;
  Drop(slice);
  Review();
}

void BatchRecord::Drop(Slice& slice) {
  if (slice.tries == 0) --started_slices_;
  const bool untouched = slice.tries == 0 && slice.local.bytes == slice.block->bytes;
  answer.blocks[FateOf(*slice.run, slice.block)] = untouched ? Fate::kNotStarted : Fate::kUnknown;
  agent_.slices().Give(slice);
  --slices_;
}

// What is in flight gets a moment to finish before the lease fences its lanes. Then the peer gets
// a moment to say that it has fenced too.
void BatchRecord::Fail(const Status& status) {
  if (answered()) return;
  Core& core = agent_.core();
  Operation::Fail(destination_->Describe(status.code(), status.message()),
                  status.code() == Code::kHandlerFailed ? Outcome::kDone : Outcome::kUnknown);
  ++core.counters().transfer_batches_failed;
  core.statistics().transfer_errors.Add(status.code());
  if (run_ != end_run_) {
    const std::span rest = std::span(answer.blocks).subspan(FateOf(*run_, next_block_));
    std::ranges::fill(rest, Fate::kNotStarted);
    if (next_offset_ > 0) rest.front() = Fate::kUnknown;
    run_ = end_run_;
  }
  if (place_in_series != 0) plan_->segment->series.OnFailed(*this, status);
  while (Slice* slice = retries_.PopFront()) Drop(*slice);
  peer_timer_.Set(core.After(2 * core.settings().drain_timeout));
  // The extra slice keeps the batch from finishing halfway through.
  ++slices_;
  destination_->Withdraw(*this);
  --slices_;
  if (started_slices_ == 0 && answer.notification == Fate::kNotStarted) {
    answer.status = {answer.status, Outcome::kNotStarted};
  }
  Review();
}

void BatchRecord::OnDeadline() {
  Fail(Failure(destination_->CodeAtDeadline(), "not done within {}: {}",
               RoundDuration(plan_->timeout), destination_->WhyWaiting(*plan_->segment)));
}

void BatchRecord::OnPeerTimer() {
  peer_timer_.Set(agent_.core().After(agent_.core().settings().drain_timeout));
  destination_->Abandon(this);
}

[[gnu::noinline]] void BatchRecord::Review() {
  if (destination_ == nullptr) return;
  if (!failed() && (has_slices_to_start() || awaits_notifying() || !checked)) {
    const SegmentState& segment = *plan_->segment;
    return segment.ended.ok() || may_have_notified() ? destination_->Queue(*this)
                                                     : Fail(segment.why_ended);
  }
  if (slices_ > 0 || ((answers_awaited > 0 || awaits_series()) && !failed())) return;
  if (place_in_series != 0) plan_->segment->series.OnFinished(*this);
  agent_.core().statistics().transfer_batches.Add(agent_.core().now() - started_);
  peer_timer_.Cancel();
  plan_->segment->batches.Remove(*this);
  std::exchange(destination_, nullptr)->Remove(*this);
  agent_.Forget(*this);
  if (!answered()) Succeed();
  OnPeerSettled();
}

}  // namespace fenceline::internal
