#include <fenceline/runner.h>
#include <pthread.h>

#include <thread>
#include <utility>

#include "transport/base/signals.h"
#include "transport/runtime/entry.h"

namespace fenceline {

using internal::Loop;

class Runner::Thread {
 public:
  explicit Thread(std::shared_ptr<Loop> loop) : loop_(std::move(loop)) {
    if (loop_->host().has_virtual_time()) {
      ++loop_->simulated_runners();
      return;
    }
    const internal::SignalsBlocked blocked;
    thread_ = std::thread([loop = loop_, stop = stop_] {
      pthread_setname_np(pthread_self(), "fenceline");
      const Loop::Lock lock(*loop);
      loop->Run([&] { return *stop || loop->closed(); });
    });
  }

  ~Thread() {
    if (loop_->host().has_virtual_time()) {
      --loop_->simulated_runners();
      return;
    }
    // The thread is the parent's, and can be neither joined nor detached.
    if (loop_->inherited()) {
      loop_->LeakIfInherited(std::make_shared<std::thread>(std::move(thread_)));
      return;
    }
    {
      const Loop::Lock lock(*loop_);
      *stop_ = true;
    }
    if (thread_.get_id() == std::this_thread::get_id()) {
      thread_.detach();  // Destroyed by one of its own callbacks.
    } else {
      thread_.join();
    }
  }

 private:
  std::shared_ptr<Loop> loop_;
  std::shared_ptr<bool> stop_ = std::make_shared<bool>(false);  // Guarded by the loop's lock.
  std::thread thread_;
};

Runner::Runner(Engine& engine) {
  const std::shared_ptr<Loop>& loop = internal::Access::loop(engine);
  if (loop == nullptr || loop->inherited()) return;
  thread_ = std::make_unique<Thread>(loop);
}

Runner::Runner(Runner&& other) noexcept = default;
Runner& Runner::operator=(Runner&& other) noexcept = default;
Runner::~Runner() = default;

}  // namespace fenceline
