#pragma once

#include <fenceline/callback.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "transport/base/clock.h"
#include "transport/base/list.h"

namespace fenceline::internal {

class TimerQueue;

// Embedded in its owner. Destroying a pending timer cancels it, which needs the loop's lock.
class Timer : public ListNode<Timer> {
 public:
  Timer(TimerQueue& queue, Callback<void()> on_expiry)
      : queue_(queue), on_expiry_(std::move(on_expiry)) {}
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer() { Cancel(); }

  // Replaces any earlier setting. A time that has passed defers the callback to the loop.
  void Set(TimePoint when);
  // The same, and cheaper where most such timers are set in the order of their times, as deadlines
  // are.
  void SetInOrder(TimePoint when);
  void Cancel();
  bool pending() const { return position_ != kIdle || linked(); }
  TimePoint when() const { return when_; }

 private:
  friend class TimerQueue;
  static constexpr size_t kIdle = SIZE_MAX;

  TimerQueue& queue_;
  Callback<void()> on_expiry_;
  TimePoint when_;
  uint64_t order_ = 0;  // Breaks ties, so that a seed replays.
  size_t position_ = kIdle;
};

// An intrusive binary heap: setting and cancelling allocate nothing once it has grown.
class TimerQueue {
 public:
  TimePoint next() const {
    return std::min(heap_.empty() ? kNever : heap_.front()->when_,
                    in_order_.empty() ? kNever : in_order_.front()->when_);
  }
  // Returns how many expired.
  size_t Expire(TimePoint now);
  // The earliest, whatever its time.
  void ExpireOne();

 private:
  friend class Timer;
  static bool Earlier(const Timer* a, const Timer* b);
  void Insert(Timer& timer);
  void Remove(Timer& timer);
  void Settle(Timer& timer, size_t position);

  std::vector<Timer*> heap_;
  List<Timer> in_order_;
  uint64_t next_order_ = 0;
};

inline void Timer::Cancel() {
  if (linked()) {
    queue_.in_order_.Remove(*this);
  } else if (position_ != kIdle) {
    queue_.Remove(*this);
  }
}

inline void Timer::SetInOrder(TimePoint when) {
  const Timer* last = queue_.in_order_.back();
  if (pending() || when == kNever || (last != nullptr && when < last->when_)) return Set(when);
  when_ = when;
  order_ = queue_.next_order_++;
  queue_.in_order_.PushBack(*this);
}

}  // namespace fenceline::internal
