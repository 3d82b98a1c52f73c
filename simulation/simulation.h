// What stands behind a sim::Cluster: one run, with its machines, its plan, its properties and its
// trace. A user's search and our own scenarios both run on it.
#pragma once

#include <fenceline/sim.h>

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "simulation/driver.h"
#include "simulation/node_faults.h"
#include "simulation/supervisor.h"
#include "simulation/trace.h"

namespace fenceline::internal {

struct SimMachine {
  uint32_t number = 0;
  std::string name;
  std::string name_in_plans;                     // Empty if no rule can name it.
  std::vector<ClusterDriver::Node*> nodes = {};  // Its processes, the oldest first.
  std::unique_ptr<Supervisor> supervisor;        // If it was declared.
  uint64_t epoch = 0;                            // The last that it was seen in, or was given.
  uint64_t given_epoch = 0;
  bool was_cut_by_test = false;
};

class Simulation : public std::enable_shared_from_this<Simulation> {
 public:
  struct Options {
    uint64_t seed = 1;
    SimProfile profile = {};
    // Set to run on a real device. The profile, the hardware and cuts then mean nothing.
    ClusterDriver::OpenReal open_real = {};
    SimHardware hardware = {};
    Plan plan = {};
    // Otherwise a rule for a machine that has not appeared by the healing fails the run.
    bool is_drawn = false;
    Trace::Text text = Trace::Text::kNone;
    // Adds more to each engine's parts.
    std::function<void(const SimMachine&, Parts&, const Decorators&)> wrap = {};
    // Told of each step's time.
    std::function<void(Duration)> on_step = {};
  };

  // The hardware must be valid.
  static sim::Cluster NewCluster(Options options);
  static Simulation& Of(const sim::Cluster& cluster) { return *cluster.simulation_; }
  explicit Simulation(Options options);
  ~Simulation();

  ClusterDriver& driver() { return *driver_; }
  Trace& trace() { return trace_; }
  Random& random() { return random_; }
  NodeFaults& node_faults() { return node_faults_; }
  const SimHardware& hardware() const { return options_.hardware; }
  Duration elapsed() const { return driver_->now() - start_; }

  // It is made on first mention.
  SimMachine& MachineCalled(std::string_view name);
  // Null if there is none.
  SimMachine* MachineInPlans(std::string_view name);
  SimMachine& MachineOf(const ClusterDriver::Node& node) {
    return machines_[node.process.machine - 1];
  }
  std::deque<SimMachine>& machines() { return machines_; }
  bool has_declared_any() const;
  Result<Engine> StartEngine(SimMachine& machine, EngineOptions options,
                             const SimHardware& hardware);

  template <typename Describe>
  void Note(uint32_t node, Trace::Sort sort, uint64_t span, std::initializer_list<uint64_t> facts,
            const Describe& describe) {
    trace_.Note({.time = elapsed(), .node = node, .sort = sort, .span = span}, facts, describe);
  }
  // For a fault of a whole machine or path.
  template <typename Describe>
  void NoteTrouble(const SimMachine& machine, Duration length, const Describe& describe) {
    has_had_trouble_ = true;
    trace_.Note({.time = elapsed(), .node = machine.number, .length = length}, {}, describe);
  }
  bool has_had_trouble() const { return has_had_trouble_; }

  // These three come from the user's code, and so do nothing while that belongs to the dead.
  void NoteText(uint32_t node, std::string_view text);
  void Fail(std::string problem);
  void Forbid(Bytes bytes) {
    if (!driver_->runs_the_dead()) driver_->oracle().Forbid(bytes);
  }
  bool failed() const { return !driver_->oracle().violations().empty(); }
  // Each Supervisor is asked to Reap() after the coming steps.
  void ReapLater();

  void Always(std::string_view name, std::function<bool()> holds);
  void Sometimes(std::string_view name, std::function<bool()> reached);
  // Each state that Sometimes() has named, and whether it was reached.
  const std::map<std::string, bool, std::less<>>& marks() const { return marks_; }
  void Heal();
  std::optional<Duration> healed_at() const { return healed_at_; }
  // The test has returned, and its conditions may refer to nothing.
  void End();

 private:
  struct Condition {
    std::string name;
    std::function<bool()> ask;
    bool is_invariant = false;
  };

  Plan PlanFor(const SimMachine& machine);
  void NoteEvent(uint32_t node, const Event& event);
  void WatchSteps();
  void AfterStep(bool in_destructor);
  void Ask(Condition& condition);

  Options options_;
  const std::shared_ptr<ClusterDriver> driver_;
  const TimePoint start_;
  Trace trace_;
  Random random_;  // The user's.
  NodeFaults node_faults_;
  std::deque<Condition> conditions_;
  std::map<std::string, bool, std::less<>> marks_;
  std::optional<Duration> healed_at_;
  bool has_had_trouble_ = false;
  bool has_graves_ = false;
  bool watches_steps_ = false;
  bool is_asking_ = false;
  std::deque<SimMachine> machines_;
};

}  // namespace fenceline::internal
