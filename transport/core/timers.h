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

// Embedded in its owner. Destroying a pending timer cancels it.
class Timer : public ListNode<Timer> {
 public:
  Timer(TimerQueue& queue, Callback<void()> on_expiry)
      : queue_(queue), on_expiry_(std::move(on_expiry)) {}
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer() { Cancel(); }

  // Replaces any earlier setting. A time that has passed defers the callback to the loop.
  void Set(TimePoint when);
  // For one that is not pending. It is cheaper where most such timers are set in the order of their
  // times, as deadlines are. It expires before others of the same time.
  void SetInOrder(TimePoint when);
  // In the present pump or the next: after its device events and the timers that are due. Work that
  // many events ask for is then done once.
  void Soon();
  // As soon as the present call or event has been handled, in the order of asking. A timer that is
  // pending stays as it is.
  void Defer();
  void Cancel();
  bool pending() const { return position_ != kIdle || linked(); }
  TimePoint when() const { return when_; }

 private:
  friend class TimerQueue;
  static constexpr size_t kIdle = SIZE_MAX;
  void Join(List<Timer>& list, TimePoint when);

  TimerQueue& queue_;
  List<Timer>* list_ = nullptr;
  Callback<void()> on_expiry_;
  TimePoint when_;
  size_t position_ = kIdle;
};

// A heap: setting and cancelling allocate nothing once it has grown.
class TimerQueue {
 public:
  TimePoint next() const {
    if (!soon_.empty() || !deferred_.empty()) return {};
    return NextTimed();
  }
  // Cheaper than next(), and it errs towards yes.
  bool MayBeDue(TimePoint now) const { return none_before_ <= now; }
  // Returns how many expired. Of a flood it leaves some for the next call, so that the first are
  // answered, and other work goes on, meanwhile.
  size_t Expire(TimePoint now);
  // All that are due, but not those that were set by Soon().
  size_t ExpireTimed(TimePoint now);
  void RunDeferred() {
    if (!deferred_.empty()) RunEachDeferred();
  }
  // The earliest, whatever its time.
  void ExpireOne();

 private:
  friend class Timer;

  // It has its own copy of the time, or each comparison in a large heap would miss the cache.
  struct Entry {
    bool operator<(const Entry& other) const {
      return when != other.when ? when < other.when : order < other.order;
    }

    TimePoint when;
    uint64_t order = 0;  // Breaks ties, so that a seed replays.
    Timer* timer = nullptr;
  };

  TimePoint NextTimed() const {
    return std::min(heap_.empty() ? kNever : heap_.front().when,
                    in_order_.empty() ? kNever : in_order_.front()->when_);
  }
  void RunEachDeferred();
  // Or moves it, if it is in the heap.
  void Insert(Timer& timer);
  void Remove(Timer& timer);
  void Settle(Entry entry, size_t position);

  std::vector<Entry> heap_;
  List<Timer> in_order_;
  List<Timer> soon_;
  List<Timer> deferred_;
  TimePoint none_before_ = kNever;
  uint64_t next_order_ = 0;
};

inline void Timer::Cancel() {
  if (linked()) {
    list_->Remove(*this);
  } else if (position_ != kIdle) {
    queue_.Remove(*this);
  }
}

inline void Timer::SetInOrder(TimePoint when) {
  const Timer* last = queue_.in_order_.back();
  if (when == kNever || (last != nullptr && when < last->when_)) [[unlikely]]
    return Set(when);
  Join(queue_.in_order_, when);
}

inline void Timer::Soon() {
  if (list_ == &queue_.soon_ && linked()) [[likely]]
    return;
  Cancel();
  Join(queue_.soon_, {});
}

inline void Timer::Defer() {
  if (!pending()) Join(queue_.deferred_, {});
}

inline void Timer::Join(List<Timer>& list, TimePoint when) {
  if (when < queue_.none_before_) queue_.none_before_ = when;
  when_ = when;
  list_ = &list;
  list.PushBack(*this);
}

}  // namespace fenceline::internal
