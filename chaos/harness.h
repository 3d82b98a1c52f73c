// Runs one scenario and checks the properties that every transport shares. It is a test on a
// sim::Cluster, as a user's is, that also looks inside its engines.
#pragma once

#include <deque>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "chaos/healthy_work.h"
#include "chaos/recorder.h"
#include "chaos/scenario.h"
#include "simulation/simulation.h"

namespace fenceline::internal {

struct RunOptions {
  bool keep_text = false;
  // Set to run on a real device. The profile, the hardware and cuts then mean nothing.
  ClusterDriver::OpenReal open_real = {};
};

struct RunResult {
  std::vector<std::string> violations;
  // Summed over every process that there was. Those that stayed at zero may be missing.
  std::map<std::string, uint64_t> counters;
  Trace trace;
};

RunResult RunScenario(const Scenario& scenario, const RunOptions& options = {});

// The scenario with as few and as plain steps as still give a violation.
Scenario ShrinkScenario(Scenario scenario);

struct Node {
  uint32_t number = 0;  // From 1.
  std::string machine;
  std::string address;  // The same after a restart.
  uint64_t epoch = 1;
  bool alive = false;
  bool paused = false;
  TimePoint busy_until;
  sim::AnyNode process;
  // While it is alive.
  Engine engine;
  const Recorder* recorder = nullptr;
  std::shared_ptr<const Injector> injector;
};

// What a workload may use.
class Harness {
 public:
  Harness(const Scenario& scenario, const RunOptions& options);
  RunResult Run() &&;

  std::deque<Node>& nodes() { return nodes_; }
  sim::Cluster& cluster() { return cluster_; }
  // For what a user's test cannot do.
  ClusterDriver& driver() { return simulation_.driver(); }
  // A time of the scenario, slowed down for a real device.
  Duration Scaled(Duration time) const;
  // For work on a healed cluster, which may first have to open its lanes.
  Duration AmpleTimeout() const;
  bool failed() const { return simulation_.failed(); }
  uint64_t& counter(const std::string& name) { return totals_[name]; }
  // Unlike Cluster::Fail(), it also counts for what a crashed process does.
  void Violate(std::string what) { driver().oracle().Report(std::move(what)); }

  template <typename Describe>
  void Note(uint32_t node, Trace::Sort sort, uint64_t span, std::initializer_list<uint64_t> facts,
            const Describe& describe) {
    simulation_.Note(node, sort, span, facts, describe);
  }

 private:
  class Life;

  bool real() const { return !simulation_.driver().simulated(); }
  void Watch(Node& node, Parts& parts, const Decorators& decorators);
  void Declare(Node& node);
  void EndProcess(Node& node, bool crash);
  void Apply(const Line& step);
  void ApplyToPath(Node& node, const Line& step);
  void ApplyToProcess(Node& node, const Line& step);
  void Heal();
  void CheckRecovery();
  void CheckExpectations();

  // cost.cc
  void CheckRebuildRate();
  void CheckIdleWakeUps();

  const Scenario& scenario_;
  sim::Cluster cluster_;
  Simulation& simulation_;
  std::map<std::string, uint64_t> totals_;
  Counters counters_;  // Of the processes that have ended.
  std::set<std::pair<uint32_t, uint32_t>> cuts_;
  std::deque<Node> nodes_;
  std::unique_ptr<Workload> workload_;
  HealthyWork healthy_work_;
};

}  // namespace fenceline::internal
