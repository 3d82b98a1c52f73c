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
  [[gnu::always_inline]] void unlock() {
    if (state_.exchange(kFree, std::memory_order_release) == kAwaited) WakeOne();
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
