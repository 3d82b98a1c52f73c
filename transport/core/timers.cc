#include "transport/core/timers.h"

#include <tuple>

namespace fenceline::internal {

void Timer::Set(TimePoint when) {
  Cancel();
  when_ = when;
  if (when != kNever) queue_.Insert(*this);
}

bool TimerQueue::Earlier(const Timer* a, const Timer* b) {
  return std::tie(a->when_, a->order_) < std::tie(b->when_, b->order_);
}

[[gnu::noinline]] size_t TimerQueue::Expire(TimePoint now) {
  size_t expired = 0;
  for (;; ++expired) {
    RunDeferred();
    none_before_ = NextTimed();
    if (none_before_ <= now) {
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
      in_order_.empty() || (!heap_.empty() && heap_.front()->when_ < in_order_.front()->when_);
  Timer& timer = from_heap ? *heap_.front() : *in_order_.front();
  timer.Cancel();
  timer.on_expiry_();
}

void TimerQueue::Insert(Timer& timer) {
  timer.order_ = next_order_++;
  none_before_ = std::min(none_before_, timer.when_);
  heap_.push_back(&timer);
  Settle(timer, heap_.size() - 1);
}

void TimerQueue::Remove(Timer& timer) {
  Timer& last = *heap_.back();
  heap_.pop_back();
  if (&last != &timer) Settle(last, timer.position_);
  timer.position_ = Timer::kIdle;
}

// Puts `timer` into the hole at `position`, moving the hole up or down until the heap is in order.
void TimerQueue::Settle(Timer& timer, size_t position) {
  const auto fill_from = [&](size_t from) {
    heap_[position] = heap_[from];
    heap_[position]->position_ = position;
    position = from;
  };
  while (position > 0 && Earlier(&timer, heap_[(position - 1) / 2])) fill_from((position - 1) / 2);
  for (size_t child = 2 * position + 1; child < heap_.size(); child = 2 * position + 1) {
    if (child + 1 < heap_.size() && Earlier(heap_[child + 1], heap_[child])) ++child;
    if (!Earlier(heap_[child], &timer)) break;
    fill_from(child);
  }
  heap_[position] = &timer;
  timer.position_ = position;
}

}  // namespace fenceline::internal
