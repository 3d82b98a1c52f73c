// Drives a cluster of engines from the calling thread, and injects its faults. The public
// simulator, the chaos harness, the fuzzers and the tests all use it.
//
// In a simulated cluster time passes only while it runs, which it also does whenever one of its
// engines blocks. A cluster on a real device follows the real clock.
#pragma once

#include <fenceline/engine.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "fault/decorate.h"
#include "simulation/oracle.h"
#include "soft/sim/profile.h"
#include "soft/sim/world.h"
#include "transport/core/timers.h"
#include "transport/runtime/entry.h"

namespace fenceline::internal {

// Ends the code of a crashed process that would otherwise retry a call for ever. It is no
// std::exception, as a retry loop may catch those.
struct ProcessHasCrashed {};

// Make it with make_shared, as its simulated engines keep it alive.
class ClusterDriver : public std::enable_shared_from_this<ClusterDriver> {
 public:
  using OpenReal = std::function<Result<Parts>(const EngineOptions&)>;
  // Adds more to an engine's parts, outside the decorators.
  using Wrap = std::function<void(Parts&, const Decorators&)>;

  // One process.
  struct Node {
    Node(ClusterDriver& cluster, Process& process);

    Process& process;
    std::weak_ptr<Loop> loop;
    Decorators decorators;
    // The frames on the stack that may be running its code.
    size_t running = 0;
    bool unwinds_when_dead = false;
    std::function<void(std::string_view what)> on_exception;

   private:
    friend class ClusterDriver;

    Timer turn;
    Timer resumption;      // After PauseFor().
    bool is_held = false;  // By Pause().
    uint64_t turns = 0;
    // After a crash.
    Duration clock_ahead{};
    uint64_t refusals = 0;
    uint64_t sleeps_while_dead = 0;
  };

  // While it lives, the code that runs is this node's.
  class RunningAs {
   public:
    RunningAs(ClusterDriver& cluster, Node& node)
        : cluster_(cluster), node_(node), outer_(std::exchange(cluster.current_, &node)) {
      ++node.running;
    }
    RunningAs(const RunningAs&) = delete;
    RunningAs& operator=(const RunningAs&) = delete;
    ~RunningAs() {
      --node_.running;
      cluster_.current_ = outer_;
    }

   private:
    ClusterDriver& cluster_;
    Node& node_;
    Node* outer_;
  };

  ClusterDriver(uint64_t seed, const SimProfile& profile);
  // On a real device. Only Start() needs `open`.
  explicit ClusterDriver(OpenReal open = {});

  // Starts a process on a machine, which is made on first mention. With a plan, even an empty one,
  // the engine has the decorators and is watched by the oracle.
  Result<Engine> Start(std::string_view machine, const EngineOptions& options,
                       const SimHardware& hardware, const std::optional<Plan>& plan,
                       const Wrap& wrap = {});
  // On a real device: also drives an engine that came from Open().
  void Add(std::string_view machine, Engine& engine);
  // Whether the engine is open and of this cluster.
  bool Drives(Engine& engine);

  // These take only engines of this cluster.

  Node& NodeOf(Engine& engine);
  // Empty if it was started with no plan.
  const Decorators& DecoratorsOf(Engine& engine) { return NodeOf(engine).decorators; }
  void Inject(Engine& engine, const Line& rule);
  // Its process stops; its card goes on. A blocking call on a simulated engine resumes it.
  void Pause(Engine& engine);
  // The same in virtual time, but a blocking call waits for the end.
  void PauseFor(Node& node, Duration duration);
  // Its application does not drive its loop for this long, or until Resume() or a blocking call.
  void KeepBusy(Engine& engine, Duration duration);
  void Resume(Engine& engine) { Resume(NodeOf(engine)); }
  void Resume(Node& node);
  // Its endpoints and connections vanish, with no goodbye. Its objects still have to be destroyed,
  // which takes none of the cluster's time. A real engine cannot vanish from inside its process, so
  // it closes.
  void Crash(Engine& engine) { Crash(NodeOf(engine)); }
  void Crash(Node& node);
  // Its engine, whoever has that by now.
  static void Close(Node& node);

  // Resumes every engine and ends every rule. Paths are left as they are.
  void EndFaults();

  // These do nothing to a real device.

  // One direction only.
  void Cut(std::string_view from, std::string_view to) { world_->Cut(Machine(from), Machine(to)); }
  void Mend(std::string_view from, std::string_view to) {
    world_->Mend(Machine(from), Machine(to));
  }
  // See World::Throttle().
  void Throttle(std::string_view from, std::string_view to, double bytes_per_second) {
    world_->Throttle(Machine(from), Machine(to), bytes_per_second);
  }
  // What each name look-up takes from now on, and what is added to each pinning.
  void SetLookupTime(Engine& engine, Duration time) { NodeOf(engine).process.lookup_time = time; }
  void SetPinningTime(Engine& engine, Duration time) { NodeOf(engine).process.pinning_time = time; }
  // How often its loop has been woken.
  uint64_t Turns(Engine& engine) { return NodeOf(engine).turns; }
  // For a test that looks at another machine's memory: ends Hardware::write_delay for these bytes.
  void ShowWrites(std::span<const std::byte> bytes);

  bool RunUntil(const std::function<bool()>& done, Duration timeout);
  void RunFor(Duration duration);
  TimePoint now() const;

  // In virtual time. Their callbacks are steps, and may run the cluster.
  TimerQueue& timers() { return turns_; }
  // Called after each step. It is told whether the caller at the bottom of the stack is only
  // waiting for a destructor, and so may have destroyed other things.
  void set_after_step(Callback<void(bool in_destructor)> after_step) {
    after_step_ = std::move(after_step);
  }
  // Its number, from 1.
  uint32_t Machine(std::string_view name);

  // Whether the code that is running belongs to a process that has crashed.
  bool runs_the_dead() const { return current_ != nullptr && current_->process.dead; }
  bool simulated() const { return profile_.has_value(); }
  // It has the checkers' reports too.
  Oracle& oracle() const { return *oracle_; }
  World& world() { return *world_; }

 private:
  class NodeHost;

  Node& AddNode(std::string_view machine);
  Parts SimulatedParts(Node& node, std::string_view machine, const EngineOptions& options,
                       const SimHardware& hardware);
  Node* Find(Engine& engine);
  bool PollUntil(const std::function<bool()>& done, Duration timeout);

  // In virtual time.
  void Schedule(Node& node, TimePoint when);
  void TakeTurn(Node& node);
  // Does the next thing. Returns false if there is none before `limit`.
  bool Step(TimePoint limit);
  void Sleep(Node& node, Duration timeout);

  // On a real device it only holds the processes.
  const std::shared_ptr<World> world_;
  const std::optional<SimProfile> profile_;
  const OpenReal open_real_;
  const std::shared_ptr<Oracle> oracle_ = std::make_shared<Oracle>();
  std::map<std::string, uint32_t, std::less<>> machines_;
  TimerQueue turns_;
  std::deque<Node> nodes_;
  Node* innermost_ = nullptr;  // In Sleep(). It takes its own turn when that returns.
  Node* current_ = nullptr;
  size_t steps_running_ = 0;
  bool in_destructor_ = false;
  Callback<void(bool)> after_step_;
};

}  // namespace fenceline::internal
