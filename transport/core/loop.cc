#include "transport/core/loop.h"

#include <pthread.h>
#include "transport/base/errors.h"

#include <algorithm>
#include <utility>

#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

using namespace std::chrono_literals;

// The control plane costs a system call to read, which a spinning loop cannot afford every round.
constexpr Duration kSweepInterval = 100us;
// Reading the clock takes longer than a look at shared memory, so a spin looks several times for
// each.
constexpr int kLooksPerSpin = 8;
// What a callback sends waits for those that follow it in the round, and so may share a message
// with theirs. That begins only after this many tasks in a row were this brief on average, so that
// an engine with slow handlers among its fast ones holds nothing back.
constexpr size_t kBriefTasksBeforeCorking = 1024;
constexpr Duration kBriefTask = 25us;
// How soon a waiting thread notices that the driver is stuck in a callback.
constexpr Duration kFollowerNap = 10ms;

}  // namespace

class Loop::Alarm final : public Task {
 public:
  Alarm(Loop& loop, Callback<void()> callback)
      : Task(loop.alarm_tasks_),
        timer(loop.core_.timers(), [this, &loop] { loop.core_.tasks().Push(*this); }),
        callback(std::move(callback)) {}

  void Run(Loop& loop) override {
    Callback<void()> due = std::move(callback);
    loop.alarms_.erase(position);
    loop.CallUser(loop.alarm_tasks_, [&, run = !loop.closing_] {
      Callback<void()> local = std::move(due);
      if (run) local();
    });
  }

  Timer timer;
  Callback<void()> callback;
  std::list<std::shared_ptr<Alarm>>::iterator position;
};

// Makes this thread the driver, for as long as it lives.
class Loop::Driver {
 public:
  explicit Driver(Loop& loop)
      : loop_(loop), previous_(std::exchange(loop.driver_, std::this_thread::get_id())) {}
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  ~Driver() {
    loop_.driver_ = previous_;
    if (loop_.followers_ > 0) loop_.progress_.notify_all();
  }

 private:
  Loop& loop_;
  std::thread::id previous_;
};

Loop::Loop(Parts parts, const EngineOptions& options, Settings settings)
    : device_name_(std::move(parts.device_name)),
      host_(std::move(parts.host)),
      virtual_time_(host_->has_virtual_time()),
      add_counters_(std::move(parts.add_counters)),
      core_(options, std::move(settings), std::move(parts.device), std::move(parts.control),
            host_->Random(), host_->Now()) {}

uint32_t Loop::CountForks() {
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, [] { ++forks_; });
  return forks_;
}

void Loop::Leak(std::shared_ptr<void> state) {
  static auto* const leaked = new std::vector<std::shared_ptr<void>>();
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  leaked->push_back(std::move(state));
}

std::map<std::string, uint64_t> Loop::AllCounters() {
  std::map<std::string, uint64_t> counters;
  core_.counters().ForEach([&](const char* name, uint64_t value) { counters[name] = value; });
  if (add_counters_) add_counters_(counters);
  return counters;
}

size_t Loop::Round(TaskGroup* only, int looks) {
  size_t work = 0;
  ++rounds_;
  if (!released_) {
    const TimePoint now = host_->Now();
    if (tasks_to_time_ > 0 && callbacks_running_ == 0) {
      const bool brief = now - tasks_began_ < kBriefTask * tasks_to_time_;
      brief_tasks_ = brief ? brief_tasks_ + tasks_to_time_ : 0;
      tasks_to_time_ = 0;
    }
    const bool sweep = virtual_time_ || now >= next_sweep_;
    if (sweep) next_sweep_ = now + kSweepInterval;
    work = core_.Pump(now, sweep);
    while (work == 0 && --looks > 0) work = core_.Pump(now, false);
  }
  if (core_.tasks().size() > 0) work += Dispatch(only);
  if (only != nullptr && chores_.queued > 0) work += Dispatch(&chores_);
  if (work > 0 && followers_ > 0) progress_.notify_all();
  return work;
}

// Only what is queued now, or callbacks that queue more would starve the network.
size_t Loop::Dispatch(TaskGroup* only) {
  const size_t due = only != nullptr ? only->queued : core_.tasks().size();
  if (tasks_to_time_ == 0) tasks_began_ = core_.now();
  tasks_to_time_ += due;
  const bool corks =
      core_.settings().bundle_calls && (virtual_time_ || brief_tasks_ >= kBriefTasksBeforeCorking);
  size_t ran = 0;
  for (; ran < due; ++ran) {
    Task* task = core_.tasks().Pop(only);
    if (task == nullptr) break;
    core_.set_corking(corks && ran + 1 < due && standby_.Alert());
    task->Run(*this);
  }
  Uncork();
  return ran;
}

// The callbacks may have taken so long that some of what was held is past its deadline.
void Loop::Uncork() {
  if (!core_.corked().empty()) Tick();
  core_.Uncork();
}

size_t Loop::Poll() {
  if (watcher_ == std::this_thread::get_id()) watched_ = false;
  const bool nested = driving();
  if (!nested && driver_ != std::thread::id()) return 0;
  const Driver driver(*this);
  return Round(nested ? &chores_ : nullptr);
}

bool Loop::Drive(TimePoint limit, Predicate done, TaskGroup* only) {
  if (inherited()) return false;
  if (only != nullptr && !driving() && !virtual_time_) return Assist(limit, done, *only);
  while (!done()) {
    if (driving() || driver_ == std::thread::id()) return Lead(limit, done, only);
    if (Tick() >= limit) return false;
    Follow(std::min(kFollowerNap, Until(core_.now(), limit)));
  }
  return true;
}

// A thread that runs only some callbacks drives one round at a time. If it stayed the driver, it
// would hold up the rest, which another thread may be waiting to run.
bool Loop::Assist(TimePoint limit, Predicate done, TaskGroup& only) {
  for (Duration nap = kSweepInterval; !done(); nap = std::min(nap * 2, kFollowerNap)) {
    if (driver_ == std::thread::id()) {
      const Driver driver(*this);
      if (Round(&only) > 0) nap = kSweepInterval / 2;
      if (done()) return true;
      if (released_ && only.queued == 0) return false;
    }
    if (Tick() >= limit) return false;
    Follow(std::min(nap, Until(core_.now(), limit)));
  }
  return true;
}

bool Loop::Lead(TimePoint limit, Predicate done, TaskGroup* only) {
  const Driver driver(*this);
  const Duration spin = virtual_time_ ? Duration::zero() : core_.settings().spin;
  TimePoint last_work = core_.now();
  for (bool spinning = false;;) {
    const size_t work = Round(only, spinning ? kLooksPerSpin : 1);
    if (done()) return true;
    if (released_ && (only != nullptr ? only->queued : core_.tasks().size()) == 0) return false;
    if (core_.now() >= limit) return false;
    if (work > 0) last_work = core_.now();
    spinning = core_.now() - last_work < spin;
    if (work > 0 || spinning) {
      mutex_.Yield();
      continue;
    }
    const Duration sleep = std::min(PrepareToSleep(only), Until(core_.now(), limit));
    if (sleep == Duration::zero()) {
      mutex_.Yield();
      continue;
    }
    // Ours alone while we sleep: another thread may call Arm().
    Waits descriptors = std::move(descriptors_);
    sleeping_ = true;
    {
      const Unlock unlock(*this);
      host_->Sleep(sleep, descriptors);
    }
    sleeping_ = false;
    descriptors_ = std::move(descriptors);
  }
}

void Loop::Follow(Duration nap) {
  Rouse();
  ++followers_;
  const auto outcome = progress_.wait_for(mutex_, nap);
  --followers_;
  // A slow callback must not make this thread miss its deadline.
  if (outcome == std::cv_status::timeout && callbacks_running_ > 0) {
    Round(&chores_);
    Rouse();
  }
}

Duration Loop::PrepareToSleep(const TaskGroup* only) {
  descriptors_.clear();
  if ((only != nullptr ? only->queued + chores_.queued : core_.tasks().size()) > 0) return {};
  if (released_) return Duration::max();
  next_sweep_ = {};
  return core_.Arm(descriptors_);
}

Duration Loop::Arm() {
  Tick();
  const Duration sleep = PrepareToSleep(driving() ? &chores_ : nullptr);
  if (!virtual_time_ && !host_->Watch(descriptors_).ok()) return std::min<Duration>(sleep, 1ms);
  watched_ = true;
  watcher_ = std::this_thread::get_id();
  return sleep;
}

Result<int> Loop::Watch() {
  Arm();
  return host_->Watch(descriptors_);
}

bool Loop::RefuseEmpty(std::string_view callback) {
  core_.reporter().Log(LogLevel::kError, "{}", EmptyCallback(callback).message());
  return false;
}

bool Loop::After(Duration delay, Callback<void()>& callback) {
  if (closed()) return false;
  if (!callback) return RefuseEmpty("the callback of After()");
  Alarm& alarm = *alarms_.emplace_back(std::make_shared<Alarm>(*this, std::move(callback)));
  alarm.position = std::prev(alarms_.end());
  alarm.timer.Set(Later(Tick(), delay));
  return true;
}

namespace {

enum class Reach : uint8_t { kNowhere, kLoopback, kWildcard, kNetwork };

Reach ReachOf(std::string_view bound) {
  if (bound.empty()) return Reach::kNowhere;
  if (bound.starts_with("127.") || bound.starts_with("[::1]:")) return Reach::kLoopback;
  return bound.starts_with("0.0.0.0:") || bound.starts_with("[::]:") ? Reach::kWildcard
                                                                     : Reach::kNetwork;
}

}  // namespace

Result<std::string> Loop::Listen(std::string_view address) {
  if (closed()) return EngineClosed();
  Result<std::string> bound = core_.control().Listen(address);
  if (bound.ok() && ReachOf(*bound) > ReachOf(address_)) address_ = *bound;
  return bound;
}

Result<std::string> Loop::ListenOnLoopback() {
  if (!loopback_address_.empty()) return loopback_address_;
  Result<std::string> bound = core_.control().Listen("127.0.0.1:0");
  if (bound.ok()) loopback_address_ = *bound;
  return bound;
}

Result<std::string> Loop::AddressForPeers(std::string_view option) const {
  if (ReachOf(address_) != Reach::kWildcard) return address_;
  return Failure(Code::kInvalidArgument, "the engine listens at {}, which no peer can dial; set {}",
                 address_, option);
}

void Loop::Close() {
  const bool nested = driving();
  if (!std::exchange(closing_, true)) {
    Tick();
    while (!tenants_.empty()) tenants_.front()->Shutdown();
    for (const std::shared_ptr<Alarm>& alarm : alarms_) {
      alarm->timer.Cancel();
      core_.tasks().Push(*alarm);
    }
    Drive(kNever, Predicate([&] { return lingering_ == 0; }), nullptr);
    const TimePoint limit = Later(Tick(), core_.settings().peer_timeout);
    core_.CloseLanes();
    if (!Drive(limit, Predicate([&] { return core_.fenced(); }), nullptr) && loans_ > 0) {
      core_.reporter().Log(
          LogLevel::kWarning,
          "closing waits for lent memory that the device cannot fence. On shm, "
          "continue or kill the peer that is stopped; on a NIC, see the kernel's log");
      Drive(kNever, Predicate([&] { return loans_ == 0; }), nullptr);
    }
    // Peers need a moment to hear that we drained. Otherwise they use their device's fence.
    Drive(Later(Tick(), core_.settings().drain_timeout), Predicate([&] { return core_.idle(); }),
          nullptr);
    standby_.Stop();
    core_.Release();
    released_ = true;
  }
  const auto finished = [&] {
    return released_ && core_.tasks().size() == 0 && (nested || callbacks_running_ == 0);
  };
  if (released_ || !nested) {
    Drive(kNever, Predicate(finished), nullptr);
  } else {
    // From a callback of the first Close(), which is left to finish once the user's memory is safe.
    Drive(kNever, Predicate([&] { return loans_ == 0 && core_.tasks().size() == 0; }), nullptr);
  }
}

void Loop::LogException(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::exception& error) {
    core_.reporter().Log(LogLevel::kError, "a callback threw: {}", Printable(error.what()));
  } catch (...) {
    core_.reporter().Log(LogLevel::kError, "a callback threw something that is not an exception");
  }
}

Status EngineClosed() {
  return {Code::kClosed, "the engine is closed, or was inherited through fork; open a new one"};
}

}  // namespace fenceline::internal
