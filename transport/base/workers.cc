#include "transport/base/workers.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <optional>

#include "transport/base/signals.h"

namespace fenceline::internal {
namespace {

constexpr auto kLongestIdleTime = std::chrono::seconds(2);

// One set has room for only 1,024 CPUs.
using CpuMask = std::array<cpu_set_t, 8>;

const std::optional<CpuMask>& CpusAtLoad() noexcept {
  static const std::optional<CpuMask> cpus = []() -> std::optional<CpuMask> {
    CpuMask mask{};
    if (sched_getaffinity(getpid(), sizeof mask, mask.data()) != 0) return std::nullopt;
    return mask;
  }();
  return cpus;
}

// Later, the main thread's mask may be a pin of its own.
[[maybe_unused]] const bool kCpusAreKnown = CpusAtLoad().has_value();

// They are set from outside, because a thread that began behind a real-time one on its CPU would
// never get to set them itself.
bool CreateThread(pthread_t& thread, void* (*run)(void*), void* argument, bool sets_cpus,
                  bool sets_policy) {
  pthread_attr_t attributes;
  if (pthread_attr_init(&attributes) != 0) return false;
  if (const std::optional<CpuMask>& cpus = CpusAtLoad(); sets_cpus && cpus) {
    pthread_attr_setaffinity_np(&attributes, sizeof *cpus, cpus->data());
  }
  if (sets_policy) {
    const sched_param priority{};
    pthread_attr_setinheritsched(&attributes, PTHREAD_EXPLICIT_SCHED);
    pthread_attr_setschedpolicy(&attributes, SCHED_OTHER);
    pthread_attr_setschedparam(&attributes, &priority);
  }
  const int error = pthread_create(&thread, &attributes, run, argument);
  pthread_attr_destroy(&attributes);
  return error == 0;
}

}  // namespace

struct Workers::Pool {
  using Threads = std::list<pthread_t>;

  Pool(size_t count, const char* name) : count(count), name(name) {}

  // The caller holds the mutex.
  void StartThread() {
    const SignalsBlocked blocked;
    const auto run = [](void* pool) -> void* {
      static_cast<Pool*>(pool)->Work();
      return nullptr;
    };
    pthread_t& thread = running.emplace_back();
    // The cpuset may have lost those CPUs, and leaving SCHED_IDLE may need a privilege.
    for (const bool sets_policy : {true, false}) {
      for (const bool sets_cpus : {true, false}) {
        if (CreateThread(thread, run, this, sets_cpus, sets_policy)) return;
      }
    }
    running.pop_back();
  }

  void Work() {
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
    if (!stopping) ended.splice(ended.end(), running, std::ranges::find(running, pthread_self()));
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
  for (const pthread_t thread : pool_->running) pthread_join(thread, nullptr);
  for (const pthread_t thread : pool_->ended) pthread_join(thread, nullptr);
}

void Workers::Run(Callback<void()> job) {
  if (!TryRun(job)) job();
}

bool Workers::TryRun(Callback<void()>& job) {
  Pool& pool = *pool_;
  std::unique_lock lock(pool.mutex);
  for (; !pool.ended.empty(); pool.ended.pop_front()) pthread_join(pool.ended.front(), nullptr);
  const bool all_are_taken = pool.busy + pool.jobs.size() >= pool.running.size();
  if (all_are_taken && pool.running.size() < pool.count && !pool.stopping) pool.StartThread();
  const bool has_thread = !pool.running.empty();
  if (has_thread) pool.jobs.push_back(std::move(job));
  lock.unlock();
  if (has_thread) pool.wake.notify_one();
  return has_thread;
}

}  // namespace fenceline::internal
