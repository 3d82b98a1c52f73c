#pragma once

#include <fenceline/callback.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "transport/base/clock.h"

namespace fenceline::internal {

class TimerQueue;

// Embedded in its owner. Destroying a pending timer cancels it, which needs the loop's lock.
class Timer {
 public:
  Timer(TimerQueue& queue, Callback<void()> on_expiry)
      : queue_(queue), on_expiry_(std::move(on_expiry)) {}
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer() { Cancel(); }

  // Replaces any earlier setting. A time that has passed defers the callback to the loop.
  void Set(TimePoint when);
  void Cancel();
  bool pending() const { return position_ != kIdle; }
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
  TimePoint next() const { return heap_.empty() ? kNever : heap_.front()->when_; }
  // Returns how many expired.
  size_t Expire(TimePoint now);
  // The earliest, whatever its time.
  void ExpireOne();

 private:
  friend class Timer;
  void Insert(Timer& timer);
  void Remove(Timer& timer);
  void Settle(Timer& timer, size_t position);

  std::vector<Timer*> heap_;
  uint64_t next_order_ = 0;
};

}  // namespace fenceline::internal
