#include "bindings/python/native/inbox.h"

#include <algorithm>

namespace fenceline::python {

void Inbox::Add(Item item) {
  constexpr size_t kOverheadBytes = 128;
  const std::scoped_lock lock(mutex_);
  if (end_) return;
  if (items_.empty()) news->Fire();
  item.bytes += kOverheadBytes;
  bytes_ += item.bytes;
  items_.push_back(std::move(item));
  if (bytes_ <= kMostBytes || !pause_) return;
  paused_ = true;
  pause_();
}

void Inbox::Add(const messaging::Gap& gap) {
  Add({.kind = Kind::kGap,
       .values = Pack(gap.first_unsure, gap.end_unsure),
       .sent_may_be_lost = gap.first_unsure < gap.end_unsure});
}

void Inbox::Trim(size_t count) {
  std::vector<Item> dropped;
  const std::scoped_lock lock(mutex_);
  for (; items_.size() > count; items_.pop_front()) {
    bytes_ -= items_.front().bytes;
    dropped.push_back(std::move(items_.front()));
  }
}

void Inbox::End(const Status& status) {
  const std::scoped_lock lock(mutex_);
  if (!end_) end_ = status;
  news->Fire();
}

void Inbox::Remove(const Item& item) {
  std::unique_lock lock(mutex_);
  bytes_ -= item.bytes;
  if (bytes_ > kMostBytes / 2 || !std::exchange(paused_, false)) return;
  lock.unlock();
  const WithoutGil released;
  resume_();
}

py::object Inbox::Take(const py::tuple& makers, const py::handle& errors) {
  origin_.CheckNotInherited();
  CheckNotExiting();
  std::unique_lock lock(mutex_);
  if (items_.empty() && !end_) return py::none();
  Item item{Kind::kEnd};
  if (items_.empty()) {
    item.values = Pack(*end_);
  } else {
    item = std::move(items_.front());
    items_.pop_front();
  }
  lock.unlock();
  try {
    py::object made = Call(makers[static_cast<size_t>(item.kind)], item.values());
    Remove(item);
    return made;
  } catch (const py::error_already_set& error) {
    if (error.matches(errors)) {
      end_was_taken_ = end_was_taken_ || item.kind == Kind::kEnd;
      Remove(item);
    } else if (item.kind != Kind::kEnd) {
      lock.lock();
      items_.push_front(std::move(item));
      news->Fire();
    }
    throw;
  }
}

py::object Inbox::UnreportedEnd() {
  std::unique_lock lock(mutex_);
  if (!end_) return py::none();
  Status status = end_was_taken_ ? Status() : *end_;
  if (status.ok() && std::ranges::any_of(items_, &Item::sent_may_be_lost)) {
    status = {Code::kInterrupted,
              "some messages may not have arrived, as the peer has restarted or left; "
              "receive() has the Gap with their numbers"};
  }
  lock.unlock();
  return ToPython(status);
}

}  // namespace fenceline::python
