#pragma once

#include <sys/types.h>

#include <atomic>
#include <functional>
#include <thread>

namespace embedding {

// Runs a function in a forked process. The simulator connects only engines of one process, so for
// it a thread stands in, and can only be asked to stop.
class Worker {
 public:
  using Body = std::function<void(const std::atomic<bool>& stop)>;

  // `failed` must lie in shared memory. It is set if `body` throws.
  Worker(bool as_thread, std::atomic<bool>& failed, const Body& body);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() { Stop(); }

  void Stop();
  void Kill();

 private:
  void End(int signal);

  pid_t process_ = -1;
  std::thread thread_;
  std::atomic<bool> stop_thread_ = false;
};

// Set by SIGINT and SIGTERM, once this has been called.
const std::atomic<bool>& Interrupted();

}  // namespace embedding
