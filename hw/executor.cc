#include "hw/executor.h"

#include <sys/eventfd.h>

#include <atomic>
#include <cerrno>
#include <list>
#include <mutex>
#include <utility>
#include <vector>

#include "transport/base/descriptor.h"
#include "transport/base/errors.h"
#include "transport/base/workers.h"

namespace fenceline::internal {
namespace {

// Pinning more takes over 10 ms, which a lane that is opening should not have to wait for.
constexpr size_t kLongPinningBytes = size_t{128} << 20;

class ThreadedExecutor final : public Executor {
 public:
  explicit ThreadedExecutor(Descriptor signal) : signal_(std::move(signal)) {}

  void Start(Job job) override {
    const auto place = jobs_.insert(jobs_.end(), std::move(job));
    WorkersFor(place->cost).Run([this, place] {
      place->work();
      const std::scoped_lock lock(mutex_);
      done_.push_back(place);
      if (!has_done_.exchange(true)) eventfd_write(signal_.get(), 1);
    });
  }

  void Poll(TimePoint /*now*/) override {
    if (has_done_.load(std::memory_order_relaxed)) EndDoneJobs();
  }

  // Also with no job, because another thread may start one during the sleep.
  Duration Arm(TimePoint /*now*/, Waits& descriptors) override {
    descriptors.push_back(Readable(signal_.get()));
    return has_done_ ? Duration::zero() : Duration::max();
  }

  void Finish() override {
    while (!jobs_.empty()) {
      pollfd signal = Readable(signal_.get());
      poll(&signal, 1, -1);
      EndDoneJobs();
    }
  }

 private:
  using Place = std::list<Job>::iterator;

  Workers& WorkersFor(JobCost cost) {
    if (cost.kind == JobCost::Kind::kFence) return fences_;
    if (cost.kind == JobCost::Kind::kLookUp) return look_ups_;
    return cost.pinned_bytes > kLongPinningBytes ? long_pinnings_ : commands_;
  }

  void EndDoneJobs() {
    std::vector<Place> done;
    {
      const std::scoped_lock lock(mutex_);
      done.swap(done_);
      eventfd_t count = 0;
      if (has_done_.exchange(false)) eventfd_read(signal_.get(), &count);
    }
    for (const Place place : done) {
      place->then();
      jobs_.erase(place);
    }
  }

  const Descriptor signal_;  // Readable while `done_` is not empty.
  std::list<Job> jobs_;
  std::mutex mutex_;
  std::vector<Place> done_;
  std::atomic<bool> has_done_ = false;  // Spares each poll the mutex.
  // The firmware runs few commands at once, so more threads would only wait there.
  Workers commands_{2, "fenceline-nic"};
  Workers long_pinnings_{2, "fenceline-pin"};
  Workers fences_{4, "fenceline-fence"};
  // These sleep until a peer answers, so a few dead peers must not take them all.
  Workers look_ups_{64, "fenceline-path"};
};

}  // namespace

Result<std::unique_ptr<Executor>> MakeThreadedExecutor() {
  Descriptor signal =
      Descriptor::Uninherited([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
  if (!signal) return SystemFailure("cannot make an event descriptor", errno);
  return {std::make_unique<ThreadedExecutor>(std::move(signal))};
}

}  // namespace fenceline::internal
