#include "transport/base/workers.h"

#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <system_error>
#include <thread>

#include "transport/base/signals.h"

namespace fenceline::internal {
namespace {

constexpr auto kLongestIdleTime = std::chrono::seconds(2);

}  // namespace

struct Workers::Pool {
  using Threads = std::list<std::thread>;

  Pool(size_t count, const char* name) : count(count), name(name) {}

  // The caller holds the mutex.
  void StartThread() {
    const SignalsBlocked blocked;
    const auto place = running.emplace(running.end());
    try {
      *place = std::thread([this, place] { Work(place); });
    } catch (const std::system_error&) {
      running.erase(place);
    }
  }

  void Work(Threads::iterator self) {
    pthread_setname_np(pthread_self(), name);
    std::unique_lock lock(mutex);
    while (wake.wait_for(lock, kLongestIdleTime, [&] { return !jobs.empty() || stopping; }) &&
           !jobs.empty()) {
      Callback<void()> job = std::move(jobs.front());
      jobs.pop_front();
      ++busy;
      lock.unlock();
      job();
      job = {};
      lock.lock();
      --busy;
    }
    if (!stopping) ended.splice(ended.end(), running, self);
  }

  const size_t count;
  const char* const name;
  std::mutex mutex;
  std::condition_variable wake;
  std::deque<Callback<void()>> jobs;
  Threads running;
  Threads ended;  // A thread cannot join itself.
  size_t busy = 0;
  bool stopping = false;
};

Workers::Workers(size_t count, const char* name)
    : process_(getpid()), pool_(std::make_unique<Pool>(count, name)) {}

Workers::~Workers() {
  if (getpid() != process_) {
    static_cast<void>(pool_.release());  // NOLINT(bugprone-unused-return-value)
    return;
  }
  {
    const std::scoped_lock lock(pool_->mutex);
    pool_->stopping = true;
  }
  pool_->wake.notify_all();
  for (std::thread& thread : pool_->running) thread.join();
  for (std::thread& thread : pool_->ended) thread.join();
}

void Workers::Run(Callback<void()> job) {
  Pool& pool = *pool_;
  std::unique_lock lock(pool.mutex);
  for (; !pool.ended.empty(); pool.ended.pop_front()) pool.ended.front().join();
  const bool all_are_taken = pool.busy + pool.jobs.size() >= pool.running.size();
  if (all_are_taken && pool.running.size() < pool.count && !pool.stopping) pool.StartThread();
  const bool has_thread = !pool.running.empty();
  if (has_thread) pool.jobs.push_back(std::move(job));
  lock.unlock();
  has_thread ? pool.wake.notify_one() : job();  // NOLINT(bugprone-use-after-move)
}

}  // namespace fenceline::internal
