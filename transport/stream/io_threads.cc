#include "transport/stream/io_threads.h"

#include "transport/base/signals.h"

namespace fenceline::internal {

IoThreads::IoThreads(size_t count) {
  const SignalsBlocked blocked;
  while (threads_.size() < count) {
    threads_.emplace_back([this](const std::stop_token& stop) { Work(stop); });
  }
}

IoThreads::~IoThreads() = default;

void IoThreads::Run(Callback<void()> job) {
  {
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(std::move(job));
  }
  wake_.notify_one();
}

void IoThreads::Work(const std::stop_token& stop) {
  pthread_setname_np(pthread_self(), "fenceline-io");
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
