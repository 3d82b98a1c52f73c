// The Python side of one engine: it runs the callbacks, and waits. All of it needs the GIL.
//
// A real engine's callbacks run on a thread of its own, which no signal interrupts. Those of a
// simulated cluster run on the thread that waits, and its time stands still meanwhile.
#pragma once

#include <fenceline/sim.h>

#include <unordered_map>

#include "bindings/python/native/queue.h"

namespace fenceline::python {

class Hub;

struct World {
  void AfterStep() const;

  sim::Cluster cluster;
  bool is_quiet = false;  // Its engines log nothing.
  // Asks the test's conditions, and runs the tasks that can go on.
  py::object after_step = py::none();
  SignalPtr changed = std::make_shared<Signal>();
  std::vector<std::weak_ptr<Hub>> hubs = {};
};

// A handler that an exception has interrupted is run again. It calls the user's code through this,
// which does so at most once, and from then on repeats the result.
class Once {
 public:
  Once() = default;
  Once(const Once&) = delete;
  Once& operator=(const Once&) = delete;
  ~Once() { Drop(result_); }

  py::object Run(const py::handle& callback, const py::args& arguments);

 private:
  bool called_ = false;
  py::object result_;
};

// While it lives, the Python code that runs belongs to that simulated engine, or to none.
class RunningFor {
 public:
  explicit RunningFor(const Hub* hub) : outer_(std::exchange(current_, hub)) {}
  RunningFor(const RunningFor&) = delete;
  RunningFor& operator=(const RunningFor&) = delete;
  ~RunningFor() { current_ = outer_; }

  // Whether that is of a process which has crashed.
  static bool IsDead();

 private:
  static inline thread_local const Hub* current_ = nullptr;
  const Hub* outer_;
};

class Hub {
 public:
  // With no world, it is a real engine's.
  static std::shared_ptr<Hub> Create(const std::shared_ptr<World>& world);
  explicit Hub(std::shared_ptr<World> world);
  Hub(const Hub&) = delete;
  Hub& operator=(const Hub&) = delete;
  ~Hub() { ReleaseAll(); }

  const std::shared_ptr<Queue>& queue() const { return queue_; }
  bool simulated() const { return world_ != nullptr; }
  bool stopped() const { return queue_->stopped->count() > 0; }

  // Keeps `object` alive until the port is retired. If it gets events, it is called with a Once and
  // their values.
  PortPtr Keep(py::object object, bool from_peers);
  // Lets go of all that is retired. That includes `key`, even if another thread is at it.
  void Release(std::optional<uint64_t> key = {});

  // A real engine's thread. It returns when the engine has closed and its events are handled.
  void Serve();
  // After the engine has closed: waits for that, unless a callback is calling.
  void Finish(Duration timeout);

  // Each throws what a signal's handler raises. The result is whether the count has changed.
  bool Wait(Signal& signal, uint64_t seen, Duration timeout);
  // Calls `attempt`, and again whenever `signal` has fired, until it returns something.
  py::object Repeat(Signal& signal, const py::handle& attempt, std::optional<double> timeout,
                    const std::string& what);
  // Waits for the first firing. It runs no Python, so nothing interrupts it.
  void WaitOut(Signal& signal);
  void CheckCanMove(bool endless) const;
  Duration now() const;
  Duration Deadline(Duration timeout) const;

  // Runs the callbacks of a whole cluster that are due, or stops once one has let time pass.
  // Returns the count of World::changed that it has dealt with.
  uint64_t HandleWorld();

  bool paused = false;
  // For a simulated engine. No callback runs once its process has crashed.
  std::function<bool()> is_dead;
  py::object on_error = py::none();
  py::object create_task = py::none();

 private:
  bool WaitUntil(Signal& signal, uint64_t seen, Duration deadline, bool ends_with_engine);
  bool HandleNext();
  // With `until_time_passes` it stops after a callback that has blocked, as those can go on for
  // ever.
  void HandleAll(bool until_time_passes = false);
  void ReleaseAll();

  const std::shared_ptr<World> world_;
  const std::shared_ptr<Queue> queue_;
  std::unordered_map<uint64_t, py::object> kept_;
  uint64_t last_key_ = 0;
  std::set<uint64_t> releasing_;
  Signal released_;
  // Of the event that is running, or was interrupted.
  std::weak_ptr<const Queue::Event> begun_;
  py::object arguments_;
  std::thread::id server_;
  Signal served_;
};

inline Duration TimeoutOf(std::optional<double> timeout) {
  return timeout ? Seconds(*timeout) : kForever;
}

}  // namespace fenceline::python
