#include "transport/core/timers.h"

namespace fenceline::internal {
namespace {

constexpr size_t kChildren = 4;
constexpr size_t kMostAtOnce = 1024;

}  // namespace

void Timer::Set(TimePoint when) {
  if (position_ == kIdle || when == kNever) Cancel();
  when_ = when;
  if (when != kNever) queue_.Insert(*this);
}

[[gnu::noinline]] size_t TimerQueue::Expire(TimePoint now) {
  size_t expired = 0;
  for (;; ++expired) {
    RunDeferred();
    none_before_ = NextTimed();
    if (none_before_ <= now && expired < kMostAtOnce) {
      ExpireOne();
    } else if (Timer* timer = soon_.PopFront()) {
      timer->on_expiry_();
    } else {
      return expired;
    }
  }
}

size_t TimerQueue::ExpireTimed(TimePoint now) {
  size_t expired = 0;
  for (; NextTimed() <= now; ++expired) {
    ExpireOne();
    RunDeferred();
  }
  return expired;
}

[[gnu::noinline]] void TimerQueue::RunEachDeferred() {
  while (Timer* timer = deferred_.PopFront()) timer->on_expiry_();
}

void TimerQueue::ExpireOne() {
  const bool from_heap =
      in_order_.empty() || (!heap_.empty() && heap_.front().when < in_order_.front()->when_);
  Timer& timer = from_heap ? *heap_.front().timer : *in_order_.front();
  timer.Cancel();
  timer.on_expiry_();
}

void TimerQueue::Insert(Timer& timer) {
  none_before_ = std::min(none_before_, timer.when_);
  if (timer.position_ == Timer::kIdle) {
    timer.position_ = heap_.size();
    heap_.emplace_back();
  }
  Settle({.when = timer.when_, .order = next_order_++, .timer = &timer}, timer.position_);
}

void TimerQueue::Remove(Timer& timer) {
  const Entry last = heap_.back();
  heap_.pop_back();
  if (last.timer != &timer) Settle(last, timer.position_);
  timer.position_ = Timer::kIdle;
}

// Puts `entry` into the hole at `position`, moving the hole up or down until the heap is in order.
[[gnu::always_inline]] inline void TimerQueue::Settle(Entry entry, size_t position) {
  const auto fill_from = [&](size_t from) {
    heap_[position] = heap_[from];
    heap_[position].timer->position_ = position;
    position = from;
  };
  while (position > 0 && entry < heap_[(position - 1) / kChildren]) {
    fill_from((position - 1) / kChildren);
  }
  while (kChildren * position + 1 < heap_.size()) {
    const size_t first = kChildren * position + 1;
    size_t least = first;
    for (size_t child = first + 1; child < std::min(first + kChildren, heap_.size()); ++child) {
      if (heap_[child] < heap_[least]) least = child;
    }
    if (entry < heap_[least]) break;
    fill_from(least);
  }
  heap_[position] = entry;
  entry.timer->position_ = position;
}

}  // namespace fenceline::internal
