#include "transport/runtime/loop.h"

#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/runtime/own_callbacks.h"

namespace fenceline::internal {
namespace {

using namespace std::chrono_literals;

// The control plane costs a system call to read, which a spinning loop cannot afford every round.
constexpr Duration kSweepInterval = 100us;
// Reading the clock takes longer than a look at shared memory, so a spin looks several times for
// each.
constexpr int kLooksPerSpin = 8;
// What a callback sends waits for those that follow it in the round, and so may share a message
// with theirs. That begins only after this many callbacks that shared their rounds were this brief
// on average, so that an engine with slow handlers among its fast ones holds nothing back.
constexpr size_t kBriefCallbacksBeforeCorking = 1024;
constexpr Duration kBriefCallback = 25us;
// A slow round undoes one of them for each of these, so an interrupt does not end corking.
constexpr Duration kSlowTimePerBriefCallback = 1us;
// How soon a waiting thread notices that the leader is stuck in a callback.
constexpr Duration kFollowerNap = 10ms;
// What arrives just after a run of blocking calls on another thread waits this long at most.
constexpr Duration kLeaderNap = 200us;
// Beyond this, two switches of threads no longer matter.
constexpr Duration kLongestHelp = 1ms;
// A fence takes several rounds. A slow callback or a stopped process uses up one slice of the time
// that closing allows for it, however long the loop stood still.
constexpr int kSlicesOfFenceWait = 32;

[[gnu::always_inline]] inline void Consume(Output& output) {
  auto& driver = static_cast<Driver&>(*output.consumer);
  --driver.queued;
  Counted& owner = output.owner;
  driver.Deliver(output);
  owner.Unref();
}

}  // namespace

void Driver::DropCallbacksOnceIdle() {
  drops_callbacks_ = running_ > 0;
  if (running_ == 0) DropCallbacks();
}

// Makes this thread the leader, for as long as it lives.
class Loop::Leader {
 public:
  [[gnu::always_inline]] explicit Leader(Loop& loop)
      : loop_(loop), previous_(std::exchange(loop.leader_, ThisThread())) {}
  Leader(const Leader&) = delete;
  Leader& operator=(const Leader&) = delete;
  [[gnu::always_inline]] ~Leader() {
    loop_.leader_ = previous_;
    if (loop_.followers_ > 0) loop_.progress_.notify_all();
  }

 private:
  Loop& loop_;
  const void* previous_;
};

Loop::Loop(Parts parts, const EngineOptions& options, Settings settings)
    : device_name_(std::move(parts.device_name)),
      host_(std::move(parts.host)),
      virtual_time_(host_->has_virtual_time()),
      add_counters_(std::move(parts.add_counters)),
      locate_(parts.locate),
      own_callbacks_(std::make_unique<OwnCallbacks>(*this, options)),
      core_(std::move(settings), *own_callbacks_, std::move(parts.device), std::move(parts.control),
            host_->Random(), host_->Now()),
      spinner_(virtual_time_ ? Duration::zero() : core_.settings().spin),
      helpers_spinner_(spinner_) {}

// A call on a closed engine may have emitted what no round will deliver.
Loop::~Loop() {
  while (Output* output = callbacks_.PopFront()) output->owner.Unref();
  while (Output* output = chores_.PopFront()) output->owner.Unref();
}

void Loop::DropSelfAndUnlock() {
  const std::shared_ptr<Loop> last = std::move(self_);
  mutex_.unlock();
}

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

[[gnu::always_inline]] inline size_t Loop::RoundInline(const Consumer* only, int looks) {
  ++rounds_;
  const TimePoint now = RecentTime();
  if (callbacks_to_time_ > 0) [[unlikely]]
    TimeCallbacks(now);
  size_t work = 0;
  if (now >= next_sweep_) [[unlikely]] {
    work = Sweep(now);
  } else {
    do {
      work = core_.Pump(now, false);
    } while (work == 0 && --looks > 0);
  }
  if (!callbacks_.empty()) work += only == nullptr ? RunCallbacks() : RunCallbacksOf(*only);
  if (!chores_.empty()) [[unlikely]]
    work += RunChores();
  return work;
}

[[gnu::noinline]] size_t Loop::Sweep(TimePoint now) {
  if (released_) return 0;
  if (!virtual_time_) next_sweep_ = now + kSweepInterval;
  return core_.Pump(now, true);
}

[[gnu::noinline]] void Loop::TimeCallbacks(TimePoint now) {
  if (callbacks_running_ > 0) return;
  const Duration took = now - callbacks_began_;
  if (took < kBriefCallback * callbacks_to_time_) {
    brief_callbacks_ =
        std::min(brief_callbacks_ + callbacks_to_time_, 2 * kBriefCallbacksBeforeCorking);
  } else {
    brief_callbacks_ -= std::min<size_t>(brief_callbacks_, took / kSlowTimePerBriefCallback);
  }
  callbacks_to_time_ = 0;
}

[[gnu::noinline]] size_t Loop::Round(const Consumer* only, int looks) {
  // A callback is waiting for the network, or is slow.
  if (core_.corking() || !core_.corked().empty()) Uncork();
  const size_t work = RoundInline(only, looks);
  if (followers_ > 0 && work > 0) progress_.notify_all();
  return work;
}

// Only what is queued now, or callbacks that queue more would starve the network.
[[gnu::always_inline]] inline size_t Loop::RunCallbacks() {
  if (callbacks_.size() > 1) return RunCallbacksCorked();
  Consume(callbacks_.TakeFront());
  core_.Settle();
  return 1;
}

[[gnu::noinline]] size_t Loop::RunCallbacksCorked() {
  const size_t due = callbacks_.size();
  if (callbacks_to_time_ == 0) callbacks_began_ = core_.now();
  callbacks_to_time_ += due;
  core_.set_corking(core_.settings().bundle_calls &&
                    (virtual_time_ || brief_callbacks_ >= kBriefCallbacksBeforeCorking) &&
                    standby_.Alert());
  for (size_t left = due; left > 1 && !callbacks_.empty(); --left) {
    Consume(callbacks_.TakeFront());
    core_.Settle();
  }
  core_.set_corking(false);
  if (!callbacks_.empty()) Consume(callbacks_.TakeFront());
  core_.Settle();
  if (!core_.corked().empty()) Uncork();
  return due;
}

[[gnu::noinline]] size_t Loop::RunCallbacksOf(const Consumer& only) {
  const size_t due = only.queued;
  for (size_t left = due; left > 0 && only.queued > 0; --left) {
    auto next = callbacks_.begin();
    while ((*next).consumer != &only) ++next;
    callbacks_.Remove(*next);
    Consume(*next);
    core_.Settle();
  }
  return due;
}

[[gnu::noinline]] size_t Loop::RunChores() {
  size_t ran = 0;
  for (; !chores_.empty(); ++ran) {
    Consume(chores_.TakeFront());
    core_.Settle();
  }
  return ran;
}

// The callbacks may have taken so long that some of what was held is past its deadline.
void Loop::Uncork() {
  Tick();
  core_.Uncork();
  core_.Settle();
}

void Loop::Wake() {
  if (std::exchange(lets_leader_nap_, false)) return;
  sleeping_ = false;
  watcher_ = nullptr;
  wants_waking_ = virtual_time_;
  host_->Wake();
}

size_t Loop::Poll() {
  LockAndHold();
  if (watcher_ == ThisThread()) [[unlikely]] {
    watcher_ = nullptr;
    wants_waking_ = virtual_time_ || sleeping_;
  }
  size_t work = 0;
  if (leader_ == nullptr) [[likely]] {
    const Leader leader(*this);
    work = RoundInline(nullptr, 1);
  } else if (leading()) {
    work = Round(&no_callbacks_);
  }
  Rouse();
  DropAndUnlock();
  return work;
}

bool Loop::Drive(TimePoint limit, Predicate done, const Consumer* only) {
  if (inherited()) return false;
  core_.Settle();
  if (only != nullptr && !leading() && !virtual_time_) return Assist(limit, done, *only);
  while (!done()) {
    if (leading() || leader_ == nullptr) return Lead(limit, done, only);
    if (Tick() >= limit) return false;
    Follow(std::min(kFollowerNap, Until(core_.now(), limit)));
  }
  return true;
}

// A thread that runs only some callbacks leads one round at a time. If it stayed the leader, it
// would hold up the rest, which another thread may be waiting to run.
bool Loop::Assist(TimePoint limit, Predicate done, const Consumer& only) {
  for (Duration nap = kSweepInterval; !done(); nap = std::min(nap * 2, kFollowerNap)) {
    if (leader_ == nullptr) {
      const Leader leader(*this);
      const bool worked = Round(&only) > 0;
      if (done()) return true;
      if (released_ && only.queued == 0 && !worked) return false;
      if (worked) nap = kSweepInterval / 2;
    } else if (&only == &no_callbacks_) {
      // A registration need not wait for the leader, which may be waiting for this thread.
      Round(&only);
      if (done()) return true;
    }
    if (Tick() >= limit) return false;
    Follow(std::min(nap, Until(core_.now(), limit)));
  }
  return true;
}

bool Loop::Lead(TimePoint limit, Predicate done, const Consumer* only) {
  const Leader leader(*this);
  spinner_.Begin(core_.now());
  for (int looks = 1;;) {
    const size_t work = Round(only, looks);
    if (work > 0) spinner_.OnWork(core_.now());
    if (done()) return true;
    if (released_ && Due(only) == 0) return false;
    if (core_.now() >= limit) return false;
    if (work > 0) {
      looks = 1;
      mutex_.Yield();
      continue;
    }
    const bool is_often_helped = std::exchange(helps_, 0) > 1 && followers_ == 0;
    if ((is_helped_ || is_often_helped) && runner_is_idle()) {
      Sleep(std::min(kLeaderNap, Until(core_.now(), core_.timers().next())), true);
      continue;
    }
    const Spinner::Step step = spinner_.OnNoWork(core_.now());
    looks = step == Spinner::Step::kSpin ? kLooksPerSpin : 1;
    if (step == Spinner::Step::kYield) {
      OfferProcessor(spinner_);
      continue;
    }
    if (step == Spinner::Step::kSpin) {
      mutex_.Yield();
      continue;
    }
    const Duration sleep = std::min(PrepareToSleep(only), Until(core_.now(), limit));
    if (sleep == Duration::zero()) {
      mutex_.Yield();
      continue;
    }
    Sleep(sleep, false);
  }
}

void Loop::OfferProcessor(Spinner& spinner) {
  const TimePoint from = Tick();
  {
    const Unlock unlock(*this);
    std::this_thread::yield();
  }
  spinner.OnYielded(from, Tick());
}

void Loop::Sleep(Duration timeout, bool is_nap) {
  // Ours alone while we sleep: another thread may call Arm().
  Waits descriptors = std::move(descriptors_);
  if (is_nap) descriptors.clear();
  sleeping_ = wants_waking_ = true;
  napping_ = is_nap;
  {
    const Unlock unlock(*this);
    host_->Sleep(timeout, descriptors);
  }
  sleeping_ = napping_ = lets_leader_nap_ = false;
  wants_waking_ = virtual_time_ || watcher_ != nullptr;
  descriptors_ = std::move(descriptors);
}

bool Loop::Help(Predicate done) {
  core_.Settle();
  is_helped_ = true;
  ++helps_;
  helpers_spinner_.Begin(core_.now());
  const TimePoint limit = core_.After(kLongestHelp);
  for (int looks = 1; !done() && runner_is_idle() && core_.now() < limit;) {
    const bool has_worked = Round(&no_callbacks_, looks) > 0;
    if (has_worked) {
      helpers_spinner_.OnWork(core_.now());
    } else if (const Spinner::Step step = helpers_spinner_.OnNoWork(core_.now());
               step == Spinner::Step::kYield) {
      OfferProcessor(helpers_spinner_);
    } else if (step == Spinner::Step::kSleep) {
      break;
    }
    looks = has_worked ? 1 : kLooksPerSpin;
    mutex_.Yield();
  }
  is_helped_ = false;
  if (done()) {
    lets_leader_nap_ =
        napping_ && sleeping_ && followers_ == 0 && watcher_ == nullptr && runner_is_idle();
    return true;
  }
  helps_ = 0;
  const bool is_done = Drive(kNever, done, nullptr);
  if (!is_helped_) helpers_spinner_.OnWork(core_.now());
  return is_done;
}

void Loop::Follow(Duration nap) {
  Rouse();
  ++followers_;
  const auto outcome = progress_.wait_for(mutex_, nap);
  --followers_;
  // A slow callback must not make this thread miss its deadline.
  if (outcome == std::cv_status::timeout && callbacks_running_ > 0) {
    Round(&no_callbacks_);
    Rouse();
  }
}

Duration Loop::PrepareToSleep(const Consumer* only) {
  descriptors_.clear();
  if (Due(only) > 0 || !chores_.empty()) return {};
  if (released_) return Duration::max();
  next_sweep_ = {};
  return core_.Arm(descriptors_);
}

Duration Loop::Arm() {
  Tick();
  const Duration sleep = PrepareToSleep(leading() ? &no_callbacks_ : nullptr);
  if (!virtual_time_ && !host_->Watch(descriptors_).ok()) return std::min<Duration>(sleep, 1ms);
  watcher_ = ThisThread();
  wants_waking_ = true;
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
  own_callbacks_->After(Later(Tick(), delay), std::move(callback));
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
  std::optional<Result<std::string>> bound;
  Await(kNever, [&] { return closed() || (bound = core_.control().Listen(address)); });
  if (!bound) return EngineClosed();
  if (bound->ok() && ReachOf(**bound) > ReachOf(address_)) address_ = **bound;
  return *bound;
}

Result<std::string> Loop::ListenOnLoopback() {
  if (!loopback_address_.empty()) return loopback_address_;
  Result<std::string> bound = core_.control().Listen("127.0.0.1:0").value();
  if (bound.ok()) loopback_address_ = *bound;
  return bound;
}

Result<std::string> Loop::AddressForPeers(std::string_view option) const {
  if (ReachOf(address_) != Reach::kWildcard) return address_;
  return Failure(Code::kInvalidArgument, "the engine listens at {}, which no peer can dial; set {}",
                 address_, option);
}

void Loop::Close() {
  const bool nested = leading();
  // It runs every callback, also from within one.
  const auto drive = [&](TimePoint limit, const auto& done) {
    return Drive(limit, Predicate(done), nullptr);
  };
  if (!std::exchange(closing_, true)) {
    core_.ShutDownMachines();
    own_callbacks_->DropAlarms();
    drive(kNever, [&] { return !core_.lingering(); });
    core_.CloseLanes();
    // These end whatever the peers do, so they do not count against the time for fences.
    drive(kNever, [&] { return !core_.acquiring(); });
    // Many fences take long on a slow device. It is given up only when none ends any more.
    const Duration slice = core_.settings().peer_timeout / kSlicesOfFenceWait;
    for (int in_vain = 0; !core_.fenced() && in_vain < kSlicesOfFenceWait;) {
      const size_t before = core_.unfenced();
      const bool has_ended = drive(Later(Tick(), slice), [&] { return core_.unfenced() < before; });
      in_vain = has_ended || core_.device().IsPinning() ? 0 : in_vain + 1;
    }
    if (!core_.fenced() && core_.has_leases()) {
      core_.reporter().Log(
          LogLevel::kWarning,
          "closing waits for lent memory that the device cannot fence. On fabric:shm, "
          "continue or kill the peer that is stopped; on a NIC, see the kernel's log");
      drive(kNever, [&] { return !core_.has_leases(); });
    }
    // Peers need a moment to hear that we drained. Otherwise they use their device's fence.
    drive(Later(Tick(), core_.settings().drain_timeout), [&] { return core_.idle(); });
    standby_.Stop();
    core_.Release();
    released_ = true;
    next_sweep_ = {};
  }
  // A callback of the first Close() leaves that one to finish, once the user's memory is safe.
  const bool is_within_close = nested && !released_;
  drive(kNever, [&] {
    return (is_within_close ? !core_.has_leases() : released_) && callbacks_.empty() &&
           chores_.empty() && (nested || callbacks_running_ == 0);
  });
}

std::string DescribeException(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::exception& error) {
    return "threw: " + Printable(error.what());
  } catch (...) {
    return "threw something that is not an exception";
  }
}

void Loop::LogException(const std::exception_ptr& thrown) {
  const std::string what = "a callback " + DescribeException(thrown);
  core_.reporter().Log(LogLevel::kError, "{}", what);
  host_->OnException(what);
}

Status EngineClosed() {
  return {Code::kClosed, "the engine is closed, or was inherited through fork; open a new one"};
}

}  // namespace fenceline::internal
