#include "transport/transfer/series.h"

#include <algorithm>

#include "transport/base/errors.h"
#include "transport/transfer/batch.h"

namespace fenceline::internal {

void Series::Add(BatchRecord& batch) {
  const bool more = batch.plan().more;
  batch.place_in_series = more ? ++last_ : last_;
  (more ? unfinished_ : waiting_).PushBack(batch);
  if (!more) timer_.Defer();
}

void Series::OnFailed(const BatchRecord& batch, const Status& reason) {
  if (batch.plan().more) NoteFailure(batch.place_in_series, reason);
}

void Series::NoteFailure(uint64_t place, const Status& reason) {
  first_failed_ = std::min(first_failed_, place);
  if (failure_.ok()) {
    failure_ = Failure(reason.ok() ? Code::kCancelled : reason.code(),
                       "an earlier batch with `more` has failed ({}), so the peer is not notified; "
                       "open the segment again, and send all of them again",
                       reason.message());
  }
  if (!waiting_.empty()) timer_.Defer();
}

void Series::OnFinished(BatchRecord& batch) {
  const uint64_t place = batch.place_in_series;
  if (batch.plan().more) {
    unfinished_.Remove(batch);
    for (const uint64_t token : batch.unflushed) {
      unflushed_[token] = std::max(unflushed_[token], place);
    }
    if (!waiting_.empty()) timer_.Defer();
  } else if (batch.ListNode<Series>::linked()) {
    waiting_.Remove(batch);
  } else if (!batch.failed()) {
    std::erase_if(unflushed_, [&](const auto& entry) { return entry.second <= place; });
  }
}

void Series::Advance() {
  for (BatchRecord& batch : waiting_) {
    if (first_failed_ <= batch.place_in_series) {
      batch.Fail(failure_);
    } else if (unfinished_.empty() ||
               unfinished_.front()->place_in_series > batch.place_in_series) {
      waiting_.Remove(batch);
      for (const auto& entry : unflushed_) batch.NoteUnflushed(entry.first);
      batch.Review();
    } else if (failure_.ok()) {
      break;
    }
  }
}

}  // namespace fenceline::internal
