// A batch, from its submission until its last callback, and the slices that it is cut into.
#pragma once

#include <fenceline/transfer.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "transport/core/lane.h"
#include "transport/core/operation.h"
#include "transport/transfer/plan.h"
#include "transport/transfer/series.h"
#include "transport/transfer/ticket.h"

namespace fenceline::internal {

class BatchRecord;
class Destination;
class TransferAgent;
struct Binding;

Status TakenBack();

// What a Segment handle refers to.
struct SegmentState final : Counted {
  explicit SegmentState(TransferAgent& agent);

  const Shared<TransferAgent> agent;
  std::string name;
  // For a name, only the incarnation and the exposure are set, by the first answer.
  Ticket ticket;
  uint64_t digest = 0;
  std::vector<uint64_t> sizes;  // Of its regions. Empty until they are known.
  std::optional<Rights> rights;
  Status waiting_for;  // Why the peer has not bound it yet.
  // Once this is set, the segment has no destination, and batches fail with it.
  Status ended;
  Status why_ended;  // The same, without the peer's name.
  Destination* destination = nullptr;
  std::vector<Binding*> bindings;  // For each rail, on the lane that takes slices.
  List<BatchRecord, SegmentState> batches;
  Series series;
};

// Part of one block. It is in one list at a time: a session's, a doubt's, or its batch's retries.
struct Slice : LaneOp, ListNode<Slice> {
  Slice() { work.local = {&local, 1}; }
  Slice(const Slice&) = delete;
  Slice& operator=(const Slice&) = delete;

  BatchRecord* batch = nullptr;
  Binding* binding = nullptr;
  Segment local;
  uint64_t remote = 0;  // In the bytes of the exposure's region.
  const BatchPlan::Run* run = nullptr;
  const transfer::Block* block = nullptr;
  uint32_t tries = 0;    // That may have had an effect.
  uint32_t excused = 0;  // Of those: they say nothing new against the path.
  // The largest Lane::stalls() that it has met. Stale until it has been tried.
  uint32_t stalls = 0;
};

// Where slices go: one binding of one session.
struct Route {
  Binding& binding;
  Hold* hold = nullptr;
  size_t most_slices = 0;
  size_t most_bytes = 0;  // The last slice may pass it.
};

// It is answered when it has failed, or when all its slices and its notification are done. After a
// failure it is released once the peer has said that no write can still land, or has been given up.
class BatchRecord : public Operation<transfer::Report>,
                    public ListNode<BatchRecord>,
                    public ListNode<SegmentState>,
                    public ListNode<Series> {
 public:
  explicit BatchRecord(TransferAgent& agent);

  // `plan` must last until the release.
  void Begin(const BatchPlan& plan, TimePoint deadline);
  const BatchPlan& plan() const { return *plan_; }
  Opcode opcode() const { return opcode_; }
  void ShowUnfinished(Oldest& oldest) const;
  bool queued() const { return ListNode<BatchRecord>::linked(); }

  bool has_slices_to_start() const { return !retries_.empty() || run_ != end_run_; }
  // For the next slice.
  RailSet near_rails() const {
    const BatchPlan::Run* run = retries_.empty() ? run_ : retries_.front()->run;
    return run != end_run_ ? run->near_rails : plan_->memory->near_rails;
  }
  bool awaits_notifying() const {
    return plan_->notifies && slices_ == 0 && answers_awaited == 0 && !has_slices_to_start() &&
           answer.notification != transfer::Fate::kDone && !awaits_series();
  }
  void NoteUnflushed(uint64_t token) {
    if (std::ranges::count(unflushed, token) == 0) unflushed.push_back(token);
  }
  // The peer may have handled it, and have taken its memory back because of that.
  bool may_have_notified() const {
    return answer.notification == transfer::Fate::kUnknown && !was_too_late;
  }
  // Appends at least one slice to both lists, and returns their bytes.
  size_t Cut(const Route& route, List<Slice>& cut, List<LaneOp>& ops);
  void OnSliceDone(Slice& slice);
  // The slice did not succeed, and can no longer land. It is tried again if it may be.
  void OnSliceReturned(Slice& slice, const Status& reason);
  // It failed, and the peer has not said that it can no longer land.
  void OnSliceAbandoned(Slice& slice);

  // The first failure stands.
  void Fail(const Status& status);
  void Cancel() { Fail({Code::kCancelled, "cancelled"}); }
  // Draws the consequences of any change.
  void Review();

  Id<BatchRecord> id;
  bool checked = false;
  size_t turn_bytes = 0;         // What it has started since it was last at the back of the queue.
  uint64_t place_in_series = 0;  // Zero if it has none.
  // The tokens of the lanes whose writes the peer's processor may not see yet, if a notification
  // follows them.
  std::vector<uint64_t> unflushed;
  size_t answers_awaited = 0;  // To flushes, or to the notification.
  uint64_t notification_serial = 0;
  bool was_too_late = false;  // The peer has said so of its notification.

 private:
  void OnDeadline() override;
  std::string_view purpose() const override { return "batch"; }
  void OnWanted() override { Cancel(); }
  template <bool kPaged>
  size_t CutNew(const Route& route, List<Slice>& cut, List<LaneOp>& ops);
  bool awaits_series() const { return plan_->notifies && ListNode<Series>::linked(); }
  // Moves on from `next_block_`, or the end of its run, to a block that has bytes.
  void SkipEmptyBlocks();
  size_t FateOf(const BatchPlan::Run& run, const transfer::Block* block) const {
    return run.first_fate + (block - &plan_->blocks[run.first_block]);
  }
  void OnPeerTimer();
  void Drop(Slice& slice);

  TransferAgent& agent_;
  const BatchPlan* plan_ = nullptr;
  const BatchPlan::Run* end_run_ = nullptr;
  const Ticket* ticket_ = nullptr;
  Opcode opcode_ = Opcode::kWrite;
  Destination* destination_ = nullptr;  // Until it has finished.
  TimePoint started_;
  // Where the next slice starts.
  const BatchPlan::Run* run_ = nullptr;
  const transfer::Block* next_block_ = nullptr;
  uint64_t next_offset_ = 0;
  size_t slices_ = 0;          // That have not ended.
  size_t started_slices_ = 0;  // That were not dropped untried.
  List<Slice> retries_;
  Timer peer_timer_;
};

}  // namespace fenceline::internal
