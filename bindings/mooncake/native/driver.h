// Who drives the engine's loop. A thread of ours does, as a Runner would, so that peers are served.
// But a call that is alone drives it itself: a Runner would compete with it for the lock at each
// batch, and would then have to wake it.
#pragma once

#include <fenceline/engine.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>

namespace fenceline::mooncake {

// Close the engine before destroying it.
class Driver {
 public:
  // Lasts for a blocking call. If it drives, its thread must wait in Engine::RunUntil().
  class Turn {
   public:
    explicit Turn(Driver& driver) : driver_(driver), drives_(driver.Enter()) {}
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() { driver_.Leave(drives_); }

    bool drives() const { return drives_; }

   private:
    Driver& driver_;
    const bool drives_;
  };

  explicit Driver(Engine& engine);
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  ~Driver();

  // After a call has driven, the loop may stand still for a millisecond in case another follows.
  // This spares that wait for work that needs the loop and has no Turn.
  void Resume();

 private:
  bool Enter();
  void Leave(bool drove);
  void Serve();
  void StandBy(std::unique_lock<std::mutex>& lock);

  Engine& engine_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> call_drives_ = false;  // It changes under the lock.
  size_t calls_ = 0;
  uint64_t turns_ = 0;
  bool thread_drives_ = false;
  bool awaits_end_of_turn_ = false;
  bool is_needed_ = true;
  std::thread thread_;
};

}  // namespace fenceline::mooncake
