#include "bindings/mooncake/native/driver.h"

#include <pthread.h>

#include "transport/base/signals.h"

namespace fenceline::mooncake {
namespace {

// Each end of a nap takes a processor from a thread that copies.
constexpr Duration kNap = std::chrono::milliseconds(1);

}  // namespace

Driver::Driver(Engine& engine) : engine_(engine) {
  const internal::SignalsBlocked blocked;
  thread_ = std::thread([this] { Serve(); });
}

// The thread ends when it finds the engine closed.
Driver::~Driver() {
  Resume();
  thread_.join();
}

void Driver::Resume() {
  const std::scoped_lock lock(mutex_);
  if (thread_drives_ && !call_drives_) return;
  is_needed_ = true;
  changed_.notify_one();
}

bool Driver::Enter() {
  const std::scoped_lock lock(mutex_);
  if (calls_++ > 0) return false;
  call_drives_ = true;
  ++turns_;
  if (thread_drives_) engine_.Wake();
  return true;
}

void Driver::Leave(bool drove) {
  const std::scoped_lock lock(mutex_);
  --calls_;
  if (!drove) return;
  call_drives_ = false;
  is_needed_ = is_needed_ || calls_ > 0;
  if (is_needed_ || awaits_end_of_turn_) changed_.notify_one();
}

void Driver::Serve() {
  pthread_setname_np(pthread_self(), "fenceline");
  std::unique_lock lock(mutex_);
  for (bool is_open = true; is_open;) {
    StandBy(lock);
    is_needed_ = false;
    thread_drives_ = true;
    lock.unlock();
    is_open = engine_.RunUntil([this] { return call_drives_.load(); });
    lock.lock();
    thread_drives_ = false;
    // The call that sent it away may have come and gone, and left others waiting.
    is_needed_ = is_needed_ || !call_drives_;
  }
}

void Driver::StandBy(std::unique_lock<std::mutex>& lock) {
  const auto must_drive = [this] { return is_needed_ && !call_drives_; };
  for (;;) {
    const uint64_t turn = turns_;
    changed_.wait_for(lock, kNap, must_drive);
    if (!call_drives_) return;
    if (turns_ != turn) continue;
    awaits_end_of_turn_ = true;
    changed_.wait(lock, [&] { return !call_drives_ || turns_ != turn; });
    awaits_end_of_turn_ = false;
  }
}

}  // namespace fenceline::mooncake
