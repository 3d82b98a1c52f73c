#include "soft/sim/sim_executor.h"

#include <algorithm>
#include <map>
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
      fresh_.emplace_back(duration, std::move(job));
    }
  }

  void Poll(TimePoint now) override {
    for (auto& [duration, job] : std::exchange(fresh_, {})) {
      running_.emplace(Later(now, duration), std::move(job));
    }
    while (!running_.empty() && running_.begin()->first <= now) {
      End(running_.extract(running_.begin()).mapped());
    }
  }

  Duration Arm(TimePoint now, Waits& /*descriptors*/) override {
    if (!fresh_.empty()) return {};
    return Until(now, running_.empty() ? kNever : running_.begin()->first);
  }

  void Finish() override {
    while (!fresh_.empty() || !running_.empty()) Poll(kNever);
  }

 private:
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
  std::vector<std::pair<Duration, Job>> fresh_;  // Their time starts at the next poll.
  std::multimap<TimePoint, Job> running_;        // By their end.
};

}  // namespace

std::unique_ptr<Executor> MakeSimExecutor(World& world, const Process& process,
                                          const SimHardware& hardware) {
  return std::make_unique<SimExecutor>(world, process, hardware);
}

}  // namespace fenceline::internal
