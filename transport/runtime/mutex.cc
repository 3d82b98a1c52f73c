#include "transport/runtime/mutex.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <thread>

namespace fenceline::internal {

[[gnu::noinline]] void Mutex::Wait() {
  constexpr int kLooksBeforeSleep = 2000;
  constexpr timespec kLongestSleep{.tv_sec = 0, .tv_nsec = 1'000'000};
  waiters_.fetch_add(1, std::memory_order_relaxed);
  while (state_.exchange(kAwaited, std::memory_order_acquire) != kFree) {
    // An unlock that has missed our mark shows within a moment.
    for (int look = 0; look < kLooksBeforeSleep && state_.load(std::memory_order_relaxed) != kFree;
         ++look) {
    }
    if (state_.load(std::memory_order_relaxed) == kFree) continue;
    syscall(SYS_futex, &state_, FUTEX_WAIT_PRIVATE, kAwaited, &kLongestSleep);
  }
  waiters_.fetch_sub(1, std::memory_order_relaxed);
}

[[gnu::noinline]] void Mutex::WakeOne() { syscall(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, 1); }

void Mutex::StandBack() {
  unlock();
  // Bounded, or a stream of submitters would keep the network from moving.
  for (int turn = 0; turn < 64 && waiters_.load(std::memory_order_relaxed) > 0; ++turn) {
    std::this_thread::yield();
  }
  lock();
}

}  // namespace fenceline::internal
