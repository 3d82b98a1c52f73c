#include "soft/sim/sim_executor.h"

#include <algorithm>
#include <queue>
#include <utility>
#include <vector>

namespace fenceline::internal {
namespace {

class SimExecutor final : public Executor {
 public:
  SimExecutor(World& world, const Process& process, const SimHardware& hardware)
      : world_(world),
        process_(process),
        command_time_(hardware.command_time),
        pin_time_per_gigabyte_(hardware.pin_time_per_gigabyte) {}

  void Start(Job job) override {
    const Duration duration = DurationOf(job.cost);
    if (duration == Duration::zero()) {
      End(job);
    } else {
      fresh_.push_back({.duration = duration, .job = &(jobs_.Take() = std::move(job))});
    }
  }

  void Poll(TimePoint now) override {
    if (!fresh_.empty() || (!running_.empty() && running_.top().end <= now)) Advance(now);
  }

  [[gnu::noinline]] void Advance(TimePoint now) {
    for (const Fresh& fresh : fresh_) {
      running_.push({.end = Later(now, fresh.duration), .order = ++started_, .job = fresh.job});
    }
    fresh_.clear();
    while (!running_.empty() && running_.top().end <= now) {
      Job& job = *running_.top().job;
      running_.pop();
      End(job);
      jobs_.Give(job = {});
    }
  }

  Duration Arm(TimePoint now, Waits& /*descriptors*/) override {
    if (!fresh_.empty()) return {};
    return Until(now, running_.empty() ? kNever : running_.top().end);
  }

  void Finish() override {
    while (!fresh_.empty() || !running_.empty()) Poll(kNever);
  }

 private:
  struct Fresh {
    Duration duration;
    Job* job;
  };
  struct Running {
    // Reversed, because the standard heap puts the greatest first.
    bool operator<(const Running& other) const {
      return std::pair(end, order) > std::pair(other.end, other.order);
    }

    TimePoint end;
    uint64_t order;
    Job* job;
  };

  static void End(Job& job) {
    job.work();
    job.then();
  }

  Duration DurationOf(JobCost cost) {
    constexpr double kLongest = 1e18;  // In nanoseconds, and within their range.
    const double gigabytes = static_cast<double>(cost.pinned_bytes) / 1e9;
    Duration pinning(static_cast<int64_t>(
        std::min(gigabytes * static_cast<double>(pin_time_per_gigabyte_.count()), kLongest)));
    if (cost.pinned_bytes > 0) pinning += process_.pinning_time;
    if (command_time_ == Duration::zero()) return pinning;
    const auto lock = world_.Enter();
    return pinning + command_time_ + Duration(world_.random().Below(command_time_.count() / 2 + 1));
  }

  World& world_;
  const Process& process_;
  const Duration command_time_;
  const Duration pin_time_per_gigabyte_;
  Pool<Job> jobs_;
  std::vector<Fresh> fresh_;  // Their time starts at the next poll.
  std::priority_queue<Running> running_;
  uint64_t started_ = 0;
};

}  // namespace

std::unique_ptr<Executor> MakeSimExecutor(World& world, const Process& process,
                                          const SimHardware& hardware) {
  return std::make_unique<SimExecutor>(world, process, hardware);
}

}  // namespace fenceline::internal
