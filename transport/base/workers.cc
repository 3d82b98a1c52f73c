#include "transport/base/workers.h"

#include "transport/base/signals.h"

namespace fenceline::internal {

Workers::Workers(size_t count, const char* name) {
  const SignalsBlocked blocked;
  while (threads_.size() < count) {
    threads_.emplace_back([this, name](const std::stop_token& stop) { Work(stop, name); });
  }
}

Workers::~Workers() = default;

void Workers::Run(Callback<void()> job) {
  {
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(std::move(job));
  }
  wake_.notify_one();
}

void Workers::Work(const std::stop_token& stop, const char* name) {
  pthread_setname_np(pthread_self(), name);
  while (true) {
    Callback<void()> job;
    {
      std::unique_lock lock(mutex_);
      if (!wake_.wait(lock, stop, [&] { return !jobs_.empty(); })) return;
      job = std::move(jobs_.front());
      jobs_.pop_front();
    }
    job();
  }
}

}  // namespace fenceline::internal
