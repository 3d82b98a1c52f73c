// Drives a Core: the clock, the lock, sleeping, and calls into user code. Everything about threads
// is here, so that the protocol has none of it.
//
// One lock guards the engine and all that is built on it. It is released around user code and while
// sleeping. One thread at a time is the driver, and only it runs callbacks; others wait for it.
#pragma once

#include <fenceline/engine.h>

#include <atomic>
#include <condition_variable>
#include <exception>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "transport/core/core.h"
#include "transport/core/host.h"
#include "transport/core/mutex.h"
#include "transport/core/standby.h"

namespace fenceline::internal {

// What an engine is made of.
struct Parts {
  std::string device_name;
  std::unique_ptr<Host> host;
  std::unique_ptr<Device> device;
  std::unique_ptr<ControlPlane> control;
  // Adds the counters of decorators, if there are any.
  std::function<void(std::map<std::string, uint64_t>&)> add_counters = {};
};

Result<Engine> Assemble(Parts parts, const EngineOptions& options);

// A client or a server. The loop shuts it down if the engine closes first.
class Tenant : public ListNode<Tenant> {
 public:
  // Cancels all work, and leaves the loop's list. It must not drive the loop.
  virtual void Shutdown() = 0;

 protected:
  ~Tenant() = default;
};

class Loop {
 public:
  // For entries from user code that give the loop nothing to do.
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

  // For all other entries. It wakes the driver, which went to sleep on older news.
  class Lock {
   public:
    explicit Lock(Loop& loop) : loop_(loop), lock_(loop) {}
    [[gnu::always_inline]] ~Lock() {
      // Only the driver's own sends wait for its callbacks, one of which may be waiting for us.
      if (!loop_.core_.corked().empty() && !loop_.driving() && !loop_.inherited()) loop_.Uncork();
      loop_.Rouse();
    }

   private:
    Loop& loop_;
    QuietLock lock_;
  };

  Loop(Parts parts, const EngineOptions& options, Settings settings);

  // These need no lock.
  const std::string& device_name() const { return device_name_; }
  Host& host() { return *host_; }
  // This process is a fork of the one that opened the engine. The device and the connections are
  // the parent's, so nothing may be done with them, nor undone.
  bool inherited() const { return forks_at_opening_ != forks_; }
  // For a handle's destructor, which has nothing more to do if this returns true.
  template <typename State>
  bool LeakIfInherited(const std::shared_ptr<State>& state) const {
    if (inherited()) Leak(state);
    return inherited();
  }

  // All of the rest need the lock.

  Core& core() { return core_; }
  // True from the moment that closing starts.
  bool closed() const { return closing_ || inherited(); }
  // Brings the core's time up to date.
  TimePoint Tick() {
    core_.SetTime(host_->Now());
    return core_.now();
  }
  // The first of its Listen() addresses that other machines can dial, or else the first on
  // loopback, or nothing. A wildcard is an error that says to set `option`.
  Result<std::string> AddressForPeers(std::string_view option) const;
  void LogException(const std::exception_ptr& thrown);
  List<Tenant>& tenants() { return tenants_; }
  // How many pieces of work hold memory of the user's.
  size_t& loans() { return loans_; }
  // How many parts of destroyed objects still deliver what those had accepted. Each gives up after
  // Settings::linger.
  size_t& lingering() { return lingering_; }
  Standby& standby() { return standby_; }
  // Tasks that call no user code, and so may run on any thread and inside callbacks.
  TaskGroup& chores() { return chores_; }
  // For calls that return no Status. It logs, and returns false.
  bool RefuseEmpty(std::string_view callback);

  Result<std::string> Listen(std::string_view address);
  // For an engine that was told no address. It never becomes the AddressForPeers().
  Result<std::string> ListenOnLoopback();
  std::map<std::string, uint64_t> AllCounters();
  size_t Poll();
  Duration Arm();
  Result<int> Watch();
  bool After(Duration delay, Callback<void()>& callback);
  void Close();

  // Drives the loop, or waits for the thread that does, until `done` (the result), `limit` or the
  // end of the engine. Inside a callback it moves the network but runs no other callback.
  template <typename Done>
  bool Drive(TimePoint limit, const Done& done) {
    return Drive(limit, Predicate(done), driving() ? &chores_ : nullptr);
  }
  // For destructors: the same, but it runs only the callbacks of `group`, from a callback too. It
  // also waits until none of them is queued, or running on another thread.
  template <typename Done>
  void Finish(TaskGroup& group, TimePoint limit, const Done& done) {
    const bool nested = driving();
    const auto finished = [&] {
      return group.queued == 0 && (group.running == 0 || nested) && done();
    };
    Drive(limit, Predicate(finished), &group);
  }

  // Wakes the driver, as the end of a Lock does.
  void Rouse() {
    // A simulated cluster polls only the engines that ask for it.
    if (sleeping_ || watched_ || virtual_time_) {
      sleeping_ = watched_ = false;
      host_->Wake();
    }
  }

  // Runs user code, with the lock released.
  template <typename Function>
  void CallUser(TaskGroup& group, const Function& function) {
    ++group.running;
    ++callbacks_running_;
    mutex_.unlock();
    try {
      function();
      mutex_.lock();
    } catch (...) {
      mutex_.lock();
      LogException(std::current_exception());
    }
    --callbacks_running_;
    --group.running;
  }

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

  friend class Standby;
  class Alarm;
  class Driver;

  bool driving() const { return driver_ == std::this_thread::get_id(); }
  // `only` limits which callbacks run; null means all.
  bool Drive(TimePoint limit, Predicate done, TaskGroup* only);
  bool Lead(TimePoint limit, Predicate done, TaskGroup* only);
  bool Assist(TimePoint limit, Predicate done, TaskGroup& only);
  void Follow(Duration nap);
  size_t Round(TaskGroup* only, int looks = 1);
  size_t Dispatch(TaskGroup* only);
  void Uncork();
  Duration PrepareToSleep(const TaskGroup* only);

  static uint32_t CountForks();
  static void Leak(std::shared_ptr<void> state);

  static inline uint32_t forks_ = 0;  // Written only in a new child, which has one thread.
  const uint32_t forks_at_opening_ = CountForks();
  const std::string device_name_;
  const std::unique_ptr<Host> host_;
  const bool virtual_time_;
  const decltype(Parts::add_counters) add_counters_;
  Core core_;

  Mutex mutex_;
  std::condition_variable_any progress_;
  std::thread::id driver_;
  size_t followers_ = 0;
  size_t callbacks_running_ = 0;
  bool sleeping_ = false;
  std::thread::id watcher_;
  bool watched_ = false;  // The user's own loop may be waiting on our descriptor.
  bool closing_ = false;
  bool released_ = false;  // The device and the control plane are gone.
  TimePoint next_sweep_;
  // Of the last round that ran tasks, until the next round has timed it.
  size_t tasks_to_time_ = 0;
  TimePoint tasks_began_;
  size_t brief_tasks_ = 0;
  Waits descriptors_;

  std::string address_;
  std::string loopback_address_;
  List<Tenant> tenants_;
  size_t loans_ = 0;
  size_t lingering_ = 0;
  uint64_t rounds_ = 0;
  Standby standby_{*this};
  TaskGroup chores_;
  TaskGroup alarm_tasks_;
  std::list<std::shared_ptr<Alarm>> alarms_;
};

// The way in to the public handles.
struct Access {
  static std::shared_ptr<Loop>& loop(Engine& engine) { return engine.loop_; }
  static const std::shared_ptr<Loop>& loop(const Engine& engine) { return engine.loop_; }
  static const std::shared_ptr<Registration>& registration(const Memory& memory) {
    return memory.registration_;
  }
  static std::shared_ptr<Registration>& registration(Memory& memory) {
    return memory.registration_;
  }
};

// As Engine::Register(). It takes the lock.
Result<Memory> Register(const std::shared_ptr<Loop>& loop, void* data, size_t bytes,
                        const MemoryOptions& options);

Status EngineClosed();

}  // namespace fenceline::internal
