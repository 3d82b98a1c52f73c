#pragma once

#include <atomic>

namespace fenceline::internal {

// A loop's lock. A call takes it several times, so the uncontended case is one inline instruction.
// A spinning driver would win a plain mutex back every time, so waiters are counted.
class Mutex {
 public:
  [[gnu::always_inline]] void lock() {
    int free = kFree;
    if (!state_.compare_exchange_strong(free, kHeld, std::memory_order_acquire)) Wait();
  }
  // With no atomic exchange, which would cost as much as lock(). So a thread that begins to wait
  // while this one is descheduled between the two steps is not woken, and looks again by itself.
  [[gnu::always_inline]] void unlock() {
    const bool is_awaited = state_.load(std::memory_order_relaxed) == kAwaited;
    state_.store(kFree, std::memory_order_release);
    if (is_awaited) WakeOne();
  }
  // Lets the waiters go first.
  void Yield() {
    if (waiters_.load(std::memory_order_relaxed) > 0) StandBack();
  }

 private:
  enum : int { kFree, kHeld, kAwaited };

  [[gnu::cold]] void Wait();
  [[gnu::cold]] void WakeOne();
  void StandBack();

  std::atomic<int> state_ = kFree;
  std::atomic<int> waiters_ = 0;
};

}  // namespace fenceline::internal
