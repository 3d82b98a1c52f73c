#pragma once

#include <fenceline/status.h>

#include <cstdint>
#include <map>

#include "transport/core/timers.h"

namespace fenceline::internal {

class BatchRecord;

// The batches with `more` of one segment, and the notifications that wait for them. Those batches
// are numbered from 1, and a notification covers all up to the last one that came before it.
class Series {
 public:
  explicit Series(TimerQueue& timers) : timer_(timers, [this] { Advance(); }) {}

  // Whether a batch that starts now belongs here, if it notifies.
  bool has_begun() const { return last_ > 0; }
  // Why no more notifications can be sent.
  const Status& failure() const { return failure_; }

  // For a batch that has `more`, or that notifies after one that had. The latter is
  // reviewed, or failed, only once the present call is over.
  void Add(BatchRecord& batch);
  void OnFailed(const BatchRecord& batch, const Status& reason);
  // For one with `more` that was never added.
  void OnRefused(const Status& reason) { NoteFailure(++last_, reason); }
  void OnFinished(BatchRecord& batch);

 private:
  void NoteFailure(uint64_t place, const Status& reason);
  void Advance();

  List<BatchRecord, Series> unfinished_;  // Those with `more`, in order.
  List<BatchRecord, Series> waiting_;     // Those that notify, in order.
  uint64_t last_ = 0;
  uint64_t first_failed_ = UINT64_MAX;
  Status failure_;
  // See BatchRecord::unflushed. For each token, the last finished batch that used its lane.
  std::map<uint64_t, uint64_t> unflushed_;
  Timer timer_;
};

}  // namespace fenceline::internal
