// A thread that moves an engine's network while no other does. It runs no callback.
//
// Two things cannot wait for the application to drive the loop: a future, whose owner may be
// blocked in get(), and sends that are held for a bundle behind a callback that blocks. The thread
// starts when the first of them occurs, and sleeps when there have been none for a while.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <thread>

namespace fenceline::internal {

class Loop;

// All of it needs the loop's lock.
class Standby {
 public:
  explicit Standby(Loop& loop) : loop_(loop) {}

  // Call it before either occurs. Returns false if there can be no thread.
  bool Alert() {
    alerted_ = true;
    return !parked_ || Unpark();
  }
  // How many are not ready yet.
  size_t& futures() { return futures_; }
  // For good. It releases the lock meanwhile.
  void Stop();

 private:
  bool Unpark();
  void Watch();

  Loop& loop_;
  size_t futures_ = 0;
  bool alerted_ = false;
  bool parked_ = true;
  bool stopped_ = false;
  std::condition_variable_any wake_;
  std::thread thread_;
};

}  // namespace fenceline::internal
