// What threads and event loops wait on. It is native because an exception can strike Python's main
// thread between any two calls, and would leave a Condition or a Future locked.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "bindings/python/native/interpreter.h"

namespace fenceline::python {

// Wakes an event loop, and tells it for which of its waits.
class Wakeup {
 public:
  Wakeup();
  Wakeup(const Wakeup&) = delete;
  Wakeup& operator=(const Wakeup&) = delete;
  ~Wakeup() { close(descriptor_); }

  int descriptor() const { return descriptor_; }
  void Notify(uint64_t key);
  // They stay until they are forgotten, so that an exception in between loses none.
  std::vector<uint64_t> notified();
  void Forget(size_t count);

 private:
  int descriptor_;
  std::mutex mutex_;
  std::vector<uint64_t> notified_;
};

// Counts how often something has happened. Read the count, look, and wait for it to change.
class Signal {
 public:
  uint64_t count() const { return count_; }
  void Fire();

  // Each returns whether the count differs from `seen`. The first is for without the GIL. The
  // second releases it, and throws what a signal's handler raises.
  bool Block(uint64_t seen, Duration timeout);
  bool Wait(uint64_t seen, Duration timeout);

  // Rings once, when the count differs from `seen`.
  void Watch(uint64_t seen, std::shared_ptr<Wakeup> wakeup, uint64_t key);
  void Unwatch(uint64_t key);

 private:
  std::atomic<uint64_t> count_ = 0;
  Origin origin_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<uint64_t, std::shared_ptr<Wakeup>> watchers_;
};

using SignalPtr = std::shared_ptr<Signal>;

// How long a wait goes without a look at Python's signals.
inline constexpr Duration kNap = std::chrono::milliseconds(50);

}  // namespace fenceline::python
