// A batch, from its submission until its last callback, and the slices that it is cut into.
#pragma once

#include <fenceline/transfer.h>

#include <memory>
#include <string>
#include <vector>

#include "transport/core/lane.h"
#include "transport/core/registration.h"
#include "transport/transfer/ticket.h"

namespace fenceline::internal {

class BatchRecord;
class Destination;
struct Binding;

Status TakenBack();

// What a Segment handle refers to.
struct SegmentState {
  bool resolved() const { return rights.has_value(); }

  std::string name;
  // For a name, only the incarnation and the exposure are set, by the first answer.
  Ticket ticket;
  uint64_t digest = 0;
  std::optional<uint64_t> size;
  std::optional<Rights> rights;
  Status waiting_for;  // Why the peer has not bound it yet.
  // Once this is set, the segment has no destination, and batches fail with it.
  Status ended;
  Destination* destination = nullptr;
  std::vector<Binding*> bindings;  // For each rail, on the lane that takes slices.
  List<BatchRecord, SegmentState> batches;
};

struct BatchPlan {
  // Whether the peer allows it. The segment must be resolved.
  Status CheckRemote() const;

  transfer::Op op = transfer::Op::kWrite;
  std::shared_ptr<Registration> memory;
  std::shared_ptr<SegmentState> segment;
  std::vector<transfer::Block> blocks;
  size_t furthest = 0;  // The block that ends last in the segment.
  Duration timeout{};
  bool notifies = false;
  std::string payload;
};

// Part of one block. It is in one list at a time: a session's, a doubt's, or its batch's retries.
struct Slice : LaneOp, ListNode<Slice> {
  Slice() { work.local = {&local, 1}; }
  Slice(const Slice&) = delete;
  Slice& operator=(const Slice&) = delete;

  void Aim(Binding& through, RemoteKey key) {
    binding = &through;
    work.remote = key;
    posted = false;
  }

  Slice* next_free = nullptr;
  BatchRecord* batch = nullptr;
  Binding* binding = nullptr;
  Segment local;
  uint64_t remote = 0;  // In the exposure's bytes.
  const transfer::Block* block = nullptr;
  uint32_t tries = 0;
};

// Records are reused, with their storage.
class BatchRecord final : public Task,
                          public Loan,
                          public ListNode<BatchRecord>,
                          public ListNode<SegmentState> {
 public:
  BatchRecord(TransferAgent& agent, uint32_t index);

  void Begin(const BatchPlan& plan);
  const BatchPlan& plan() const { return *plan_; }
  Opcode opcode() const { return opcode_; }
  bool queued() const { return ListNode<BatchRecord>::linked(); }
  bool failed() const { return !report.status.ok(); }
  bool active() const { return plan_ != nullptr && !done_; }
  bool done() const { return done_; }
  // Its deadline has passed, and its timer is about to say so.
  bool overdue(TimePoint now) const { return timer_.when() <= now; }

  bool has_slices_to_start() const { return !retries_.empty() || next_block_ < blocks_.size(); }
  bool awaits_notifying() const {
    return plan_->notifies && slices_ == 0 && answers_awaited == 0 && !has_slices_to_start() &&
           report.notification != transfer::Fate::kDone;
  }
  bool awaits_notifications_answer() const {
    return answers_awaited > 0 && report.notification == transfer::Fate::kUnknown;
  }
  // Appends the next slice to both lists, with its keys from `binding`, and more while they are
  // fewer than `most` and have fewer bytes than `quota`. Returns their bytes.
  size_t Cut(Binding& binding, size_t most, size_t quota, List<Slice>& cut, List<LaneOp>& ops);
  void OnSliceDone(Slice& slice);
  // The slice did not succeed, and can no longer land. It is tried again if it may be.
  void OnSliceReturned(Slice& slice, const Status& reason);
  // It failed, and the peer has not said that it can no longer land.
  void OnSliceAbandoned(Slice& slice);

  // The first failure stands.
  void Fail(const Status& status);
  void Recall() override;
  // Draws the consequences of any change.
  void Review();
  void Recycle();

  Id<BatchRecord> id;
  BatchPlan own_plan;
  std::shared_ptr<const BatchPlan> prepared;
  transfer::Report report;
  bool blocking = false;  // A thread waits for it, in place of callbacks.
  Callback<void(const transfer::Report&)> on_done;
  Callback<void(const Status&)> on_failure;

  bool checked = false;
  // The tokens of the lanes whose writes the peer's processor may not see yet, if it notifies.
  std::vector<uint64_t> unflushed;
  size_t answers_awaited = 0;  // To flushes, or to the notification.
  uint64_t notification_serial = 0;

 private:
  void Run(Loop& loop) override;
  template <bool kPaged>
  size_t CutNew(Binding& binding, size_t most, size_t quota, List<Slice>& cut, List<LaneOp>& ops);
  void OnTimer();
  void Drop(Slice& slice);

  TransferAgent& agent_;
  const BatchPlan* plan_ = nullptr;
  // Of the plan, at hand for each block.
  std::span<const transfer::Block> blocks_;
  Segment local_;
  const Ticket* ticket_ = nullptr;
  Opcode opcode_ = Opcode::kWrite;
  Destination* destination_ = nullptr;
  TimePoint started_;
  size_t next_block_ = 0;
  uint64_t next_offset_ = 0;
  size_t slices_ = 0;
  List<Slice> retries_;
  // The deadline, and after a failure the end of each wait for the peer.
  Timer timer_;
  bool asked_to_fence_ = false;
  bool done_ = false;
};

}  // namespace fenceline::internal
