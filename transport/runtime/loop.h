// Drives a Core: the clock, the lock, sleeping, and calls into user code. Everything about threads
// is in this folder, so that the protocols have none of it.
//
// One lock guards the engine and all that is built on it. It is released around user code and while
// sleeping. One thread at a time leads the loop, and only it runs callbacks; others wait for it.
#pragma once

#include <fenceline/engine.h>

#include <condition_variable>
#include <exception>
#include <memory>
#include <string>
#include <thread>

#include "transport/core/core.h"
#include "transport/runtime/host.h"
#include "transport/runtime/mutex.h"
#include "transport/runtime/spinner.h"
#include "transport/runtime/standby.h"

namespace fenceline::internal {

// What an engine is made of.
struct Parts {
  std::string device_name;
  std::unique_ptr<Host> host;
  std::unique_ptr<Device> device;
  std::unique_ptr<ControlPlane> control;
  // Adds the counters of decorators, if there are any.
  std::function<void(std::map<std::string, uint64_t>&)> add_counters = {};
  // Checks the user's memory before it is registered, and finds out where it lies. It may block.
  Status (*locate)(MemoryRange& range, const Limits& limits) = nullptr;
};

Result<Engine> Assemble(Parts parts, const EngineOptions& options);
Status EngineClosed();
// "threw: WHAT".
std::string DescribeException(const std::exception_ptr& thrown);

// Consumes outputs. It needs the loop's lock.
class Driver : public Consumer {
 public:
  // Chores call no user code, and so may run on any thread and inside callbacks.
  enum class Runs : bool { kCallbacks, kChores };

  explicit Driver(Loop& loop, Runs runs = Runs::kCallbacks);
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;

  Loop& loop() const { return loop_; }
  // The loop holds the output's owner meanwhile.
  virtual void Deliver(Output& output) = 0;
  // Runs user code, with the lock released. An exception is logged.
  template <typename Function>
  void CallUser(const Function& function);

 protected:
  ~Driver() = default;

  // Now, or when the callback that is ending its own object has returned.
  [[gnu::cold]] void DropCallbacksOnceIdle();
  virtual void DropCallbacks() {}

 private:
  friend class Loop;

  Loop& loop_;
  size_t running_ = 0;
  bool drops_callbacks_ = false;
};

class Loop : public std::enable_shared_from_this<Loop> {
 public:
  // These two are for those who own the loop, such as a directory or a simulated cluster. Public
  // classes use Enter().
  class QuietLock {
   public:
    // After a fork, a thread that the child lacks may hold the mutex.
    explicit QuietLock(Loop& loop) : loop_(loop) {
      if (!loop.inherited()) loop.mutex_.lock();
    }
    QuietLock(const QuietLock&) = delete;
    QuietLock& operator=(const QuietLock&) = delete;
    ~QuietLock() {
      if (!loop_.inherited()) loop_.mutex_.unlock();
    }

   private:
    Loop& loop_;
  };
  // It also wakes the leader, which went to sleep on older news.
  class Lock {
   public:
    explicit Lock(Loop& loop) : loop_(loop), lock_(loop) {}
    ~Lock() {
      if (!loop_.inherited()) loop_.SettleAndWake();
    }

   private:
    Loop& loop_;
    QuietLock lock_;
  };
  // For user code that is not a callback, whose exceptions belong to our caller.
  class Unlock {
   public:
    explicit Unlock(Loop& loop) : loop_(loop) { loop.mutex_.unlock(); }
    Unlock(const Unlock&) = delete;
    Unlock& operator=(const Unlock&) = delete;
    ~Unlock() { loop_.mutex_.lock(); }

   private:
    Loop& loop_;
  };

  Loop(Parts parts, const EngineOptions& options, Settings settings);
  ~Loop();

  // These need no lock.
  const std::string& device_name() const { return device_name_; }
  Host& host() { return *host_; }
  Status Locate(MemoryRange& range) const {
    return locate_ != nullptr ? locate_(range, core_.limits()) : Status();
  }
  // This process is a fork of the one that opened the engine. The device and the connections are
  // the parent's, so nothing may be done with them, nor undone.
  bool inherited() const { return forks_at_opening_ != forks_; }
  // For a destructor, which has nothing more to do if this returns true.
  template <typename State>
  bool LeakIfInherited(const std::shared_ptr<State>& state) const {
    if (inherited()) Leak(state);
    return inherited();
  }

  size_t Poll();

  // The engine, handles and entries hold the loop by a count that its lock guards, which costs far
  // less than a shared_ptr for each call. A forked child drops no hold, and so leaves it alone.
  [[gnu::always_inline]] void LockAndHold() {
    mutex_.lock();
    Hold();
  }
  Mutex& mutex() { return mutex_; }
  // All of the rest need the lock.
  void Hold() { ++holders_; }
  // For a holder that is not the last.
  void Drop() { --holders_; }
  [[gnu::always_inline]] void DropAndUnlock() {
    --holders_ > 0 ? mutex_.unlock() : DropSelfAndUnlock();
  }

  Core& core() { return core_; }
  // True from the moment that closing starts.
  bool closed() const { return closing_ || inherited(); }
  // Brings the core's time up to date.
  [[gnu::always_inline]] TimePoint Tick() {
    core_.SetTime(host_->Now());
    return core_.now();
  }
  // The same, to within a microsecond.
  [[gnu::always_inline]] void TickRoughly() { core_.SetTime(RecentTime()); }
  // Ends a call from outside.
  [[gnu::always_inline]] void SettleAndWake() {
    core_.Settle();
    // Only the leader's own sends wait for its callbacks, one of which may be waiting for us.
    if (!core_.corked().empty() && !leading()) Uncork();
    Rouse();
  }
  void Rouse() {
    if (wants_waking_) Wake();
  }

  // The first of its Listen() addresses that other machines can dial, or else the first on
  // loopback, or nothing. A wildcard is an error that says to set `option`.
  Result<std::string> AddressForPeers(std::string_view option) const;
  void LogException(const std::exception_ptr& thrown);
  // In a simulated cluster a Runner has no thread, and a caller that waits does its work.
  size_t& simulated_runners() { return simulated_runners_; }
  // The handles that are being destroyed. A simulated cluster checks no invariant meanwhile.
  size_t& closing_handles() { return closing_handles_; }
  Standby& standby() { return standby_; }
  // For calls that return no Status. It logs, and returns false.
  bool RefuseEmpty(std::string_view callback);

  Result<std::string> Listen(std::string_view address);
  // For an engine that was told no address. It never becomes the AddressForPeers().
  Result<std::string> ListenOnLoopback();
  std::map<std::string, uint64_t> AllCounters();
  Duration Arm();
  Result<int> Watch();
  bool After(Duration delay, Callback<void()>& callback);
  void Close();

  // Leads the loop, or waits for the thread that does, until `done` (the result), `limit` or the
  // engine's end. Inside a callback it moves the network, and runs no other callback.
  template <typename Done>
  bool Drive(TimePoint limit, const Done& done) {
    return Drive(limit, Predicate(done), leading() ? &no_callbacks_ : nullptr);
  }
  // The same, but it runs no callback.
  template <typename Done>
  bool Await(TimePoint limit, const Done& done) {
    return Drive(limit, Predicate(done), &no_callbacks_);
  }
  // Drive() for a Runner, whose `done` changes only with a Lock.
  template <typename Done>
  void Run(const Done& done) {
    runner_ = ThisThread();
    Drive(kNever, done);
    if (runner_ == ThisThread()) runner_ = nullptr;
  }
  // Drive() for what needs no callback to end. Beside a Runner that has none to run, this thread
  // moves the network itself for as long as it would spin, which spares two switches of threads.
  template <typename Done>
  bool Complete(const Done& done) {
    return !is_helped_ && runner_is_idle() ? Help(Predicate(done)) : Drive(kNever, done);
  }
  // For destructors. It runs only the callbacks of `driver`, from a callback too. It also waits
  // until none of them is queued, or running on another thread.
  template <typename Done>
  void Finish(Driver& driver, const Done& done) {
    const bool nested = leading();
    const auto finished = [&] {
      return driver.queued == 0 && chores_.empty() && (driver.running_ == 0 || nested) && done();
    };
    Drive(kNever, Predicate(finished), &driver);
  }

 private:
  // Borrows a function that returns bool.
  class Predicate {
   public:
    template <typename Function>
    explicit Predicate(const Function& function)
        : function_(&function),
          call_([](const void* self) -> bool { return (*static_cast<const Function*>(self))(); }) {}
    bool operator()() const { return call_(function_); }

   private:
    const void* function_;
    bool (*call_)(const void*);
  };

  friend Result<Engine> Assemble(Parts parts, const EngineOptions& options);
  friend class Driver;
  friend class Standby;
  class Leader;
  class OwnCallbacks;

  // Cheaper than a thread's id, and as unique among those that live.
  static const void* ThisThread() { return __builtin_thread_pointer(); }
  bool leading() const { return leader_ == ThisThread(); }
  // Reading the clock is a fifth of a small call's cost. The cycle counter takes less than half as
  // long, and tells when the last reading is still good.
  [[gnu::always_inline]] TimePoint RecentTime() {
#ifdef __x86_64__
    constexpr uint64_t kFreshCycles = 1024;
    if (!virtual_time_) {
      const uint64_t cycles = __builtin_ia32_rdtsc();
      if (cycles - clock_read_at_ < kFreshCycles) return core_.now();
      clock_read_at_ = cycles;
    }
#endif
    return host_->Now();
  }
  // `only` limits whose callbacks run; null means everyone's.
  bool Drive(TimePoint limit, Predicate done, const Consumer* only);
  bool Lead(TimePoint limit, Predicate done, const Consumer* only);
  bool Assist(TimePoint limit, Predicate done, const Consumer& only);
  // One that was told to poll for long does not nap, and would only get in the way.
  bool runner_is_idle() const {
    return runner_ != nullptr && leader_ == runner_ && callbacks_running_ == 0 &&
           callbacks_.empty() && !spinner_.polls_for_long();
  }
  bool Help(Predicate done);
  void OfferProcessor(Spinner& spinner);
  void Sleep(Duration timeout, bool is_nap);
  void Follow(Duration nap);
  size_t Round(const Consumer* only, int looks = 1);
  size_t RoundInline(const Consumer* only, int looks);
  size_t Sweep(TimePoint now);
  void TimeCallbacks(TimePoint now);
  size_t RunCallbacks();
  size_t RunCallbacksCorked();
  size_t RunCallbacksOf(const Consumer& only);
  size_t RunChores();
  size_t Due(const Consumer* only) const {
    return only != nullptr ? only->queued : callbacks_.size();
  }
  void Uncork();
  [[gnu::cold]] void Wake();
  Duration PrepareToSleep(const Consumer* only);
  [[gnu::cold]] void DropSelfAndUnlock();

  static uint32_t CountForks();
  static void Leak(std::shared_ptr<void> state);

  // Written only in a new child, which has one thread.
  [[gnu::visibility("hidden")]] static inline uint32_t forks_ = 0;
  const uint32_t forks_at_opening_ = CountForks();
  const std::string device_name_;
  const std::unique_ptr<Host> host_;
  const bool virtual_time_;
  const decltype(Parts::add_counters) add_counters_;
  const decltype(Parts::locate) locate_;
  List<Output> callbacks_;
  List<Output> chores_;
  const Consumer no_callbacks_{callbacks_};
  const std::unique_ptr<OwnCallbacks> own_callbacks_;
  Core core_;
  Spinner spinner_;
  Spinner helpers_spinner_;
  uint64_t clock_read_at_ = 0;  // In cycles.

  Mutex mutex_;
  size_t holders_ = 1;
  std::shared_ptr<Loop> self_;  // While it has holders.
  std::condition_variable_any progress_;
  const void* leader_ = nullptr;
  size_t followers_ = 0;
  size_t callbacks_running_ = 0;
  bool sleeping_ = false;
  // See Complete(). While others do its work the Runner naps, and watches no descriptor.
  const void* runner_ = nullptr;
  bool is_helped_ = false;
  size_t helps_ = 0;  // Since the leader last had nothing to do.
  bool napping_ = false;
  bool lets_leader_nap_ = false;  // Through the next Rouse().
  // The thread of the user's own loop, while that may be waiting on our descriptor.
  const void* watcher_ = nullptr;
  // For either of those two, or always in a simulated cluster, which polls only engines that ask.
  bool wants_waking_ = virtual_time_;
  bool closing_ = false;
  bool released_ = false;  // The device and the control plane are gone.
  TimePoint next_sweep_;
  // Of the last round that ran callbacks, until the next round has timed it.
  size_t callbacks_to_time_ = 0;
  TimePoint callbacks_began_;
  size_t brief_callbacks_ = 0;
  Waits descriptors_;

  std::string address_;
  std::string loopback_address_;
  uint64_t rounds_ = 0;
  size_t simulated_runners_ = 0;
  size_t closing_handles_ = 0;
  Standby standby_{*this};
};

inline Driver::Driver(Loop& loop, Runs runs)
    : Consumer{runs == Runs::kChores ? loop.chores_ : loop.callbacks_}, loop_(loop) {}

template <typename Function>
[[gnu::always_inline]] inline void Driver::CallUser(const Function& function) {
  Loop& loop = loop_;
  ++running_;
  ++loop.callbacks_running_;
  loop.mutex_.unlock();
  try {
    function();
    loop.mutex_.lock();
  } catch (...) {
    loop.mutex_.lock();
    loop.LogException(std::current_exception());
  }
  --loop.callbacks_running_;
  --running_;
  if (drops_callbacks_) DropCallbacksOnceIdle();
}

}  // namespace fenceline::internal
