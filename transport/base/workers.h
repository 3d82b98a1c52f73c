#pragma once

#include <fenceline/callback.h>
#include <sys/types.h>

#include <cstddef>
#include <memory>

namespace fenceline::internal {

// Runs jobs that may block, so that the loop does not. A thread starts when a job finds none idle,
// takes none of the application's signals, and ends when it has been idle for a while.
//
// It does not take after the thread that starts it, which may be pinned or real-time: it has
// SCHED_OTHER, and the CPUs that the process had when this library was loaded. Only what the system
// refuses of these is inherited.
class Workers {
 public:
  // Up to `count` jobs run at once. `name` is the threads', of up to 15 bytes.
  Workers(size_t count, const char* name);
  // Finishes the jobs that it has. In a forked child, which lacks the threads, it does nothing.
  ~Workers();

  // If the system gives it no thread at all, the job runs in this call.
  void Run(Callback<void()> job);
  // The same, but then it returns false, and leaves `job` as it is.
  [[nodiscard]] bool TryRun(Callback<void()>& job);

 private:
  struct Pool;

  const pid_t process_;
  std::unique_ptr<Pool> pool_;
};

}  // namespace fenceline::internal
