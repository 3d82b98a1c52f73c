#include "transport/runtime/standby.h"

#include <pthread.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "transport/base/signals.h"
#include "transport/runtime/loop.h"

namespace fenceline::internal {
namespace {

// While it moves the network itself.
constexpr Duration kShortestStandbyNap = std::chrono::microseconds(50);
// A loop that makes no round in this time, and is not asleep, counts as stalled.
constexpr Duration kStallTime = std::chrono::milliseconds(2);
constexpr Duration kLongestStandbyNap = std::chrono::milliseconds(10);
// Waking it costs a system call, which a steady stream of futures should not pay each time.
constexpr int kIdleLooksBeforeParking = 20;

}  // namespace

bool Standby::Unpark() {
  // A simulated cluster has one thread.
  if (loop_.virtual_time_) return true;
  if (stopped_) return false;
  try {
    if (!thread_.joinable()) {
      const SignalsBlocked blocked;
      thread_ = std::thread([this] { Watch(); });
    }
  } catch (const std::system_error&) {
    return false;
  }
  parked_ = false;
  wake_.notify_one();
  return true;
}

void Standby::Stop() {
  stopped_ = parked_ = true;
  if (!thread_.joinable()) return;
  wake_.notify_one();
  std::thread thread = std::move(thread_);
  const Loop::Unlock unlock(loop_);
  thread.join();
}

void Standby::Watch() {
  pthread_setname_np(pthread_self(), "fenceline-spare");
  const Loop::QuietLock lock(loop_);
  Duration nap = kStallTime;
  for (int idle_looks = 0; !stopped_;) {
    const uint64_t rounds = loop_.rounds_;
    wake_.wait_for(loop_.mutex_, nap);
    const bool alerted = std::exchange(alerted_, false);
    const bool needed = futures_ > 0 || loop_.core_.corking() || !loop_.core_.corked().empty();
    idle_looks = alerted || needed ? 0 : idle_looks + 1;
    nap = std::min(nap * 2, kLongestStandbyNap);
    if (needed && loop_.rounds_ == rounds && !loop_.sleeping_) {
      while (loop_.Round(&loop_.no_callbacks_) > 0 && futures_ > 0) {
        nap = kShortestStandbyNap;
        loop_.mutex_.Yield();
      }
      if (alerted) nap = kShortestStandbyNap;
      nap = std::min(nap, std::max(Until(loop_.core_.now(), loop_.core_.timers().next()),
                                   kShortestStandbyNap));
      loop_.Rouse();
    } else if (idle_looks > kIdleLooksBeforeParking) {
      parked_ = true;
      wake_.wait(loop_.mutex_, [&] { return !parked_ || stopped_; });
      nap = kStallTime;
    } else if (alerted || loop_.rounds_ != rounds) {
      nap = kStallTime;
    }
  }
}

}  // namespace fenceline::internal
