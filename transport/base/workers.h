#pragma once

#include <fenceline/callback.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

namespace fenceline::internal {

// Runs jobs that may block, so that the loop does not.
class Workers {
 public:
  // `name` is the threads', of up to 15 bytes.
  Workers(size_t count, const char* name);
  // Finishes the jobs that it has.
  ~Workers();

  void Run(Callback<void()> job);

 private:
  void Work(const std::stop_token& stop, const char* name);

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<Callback<void()>> jobs_;
  std::vector<std::jthread> threads_;
};

}  // namespace fenceline::internal
