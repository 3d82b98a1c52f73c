#include "simulation/node_faults.h"

#include <algorithm>

#include "simulation/simulation.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

// Null unless its process lives.
std::shared_ptr<Loop> OpenLoopOf(const ClusterDriver::Node& node) {
  const std::shared_ptr<Loop> loop = node.process.dead ? nullptr : node.loop.lock();
  return loop != nullptr && !loop->closed() ? loop : nullptr;
}

// From its own loop, as one that is paused can do nothing.
void AdvanceAfter(Duration delay, Loop* loop, uint64_t epoch) {
  Callback<void()> advance = [loop, epoch] {
    (void)Enter(loop, [&](Loop& entered) { return entered.core().AdvanceEpoch(Epoch{epoch}); });
  };
  Enter(loop, [&](Loop& entered) { return entered.After(delay, advance); });
}

}  // namespace

std::string DescribeStrike(const Line& rule) {
  Line strike = rule;
  for (const char* key : {"node", "at", "after", "every", "rate"}) strike.Unset(key);
  return strike.ToString();
}

NodeFaults::NodeFaults(Simulation& simulation, std::span<const Line> rules)
    : simulation_(simulation) {
  for (const Line& rule : rules) {
    if (NodeFaultOf(rule)) After(rule.Time("at"), [this, &rule] { Strike(rule); });
  }
}

void NodeFaults::After(Duration delay, Callback<void()> action) {
  ClusterDriver& driver = simulation_.driver();
  timers_.emplace_back(driver.timers(), std::move(action)).Set(Later(driver.now(), delay));
}

void NodeFaults::End() {
  for (Timer& timer : timers_) timer.Cancel();
  cuts_.clear();
  cut_by_test_.clear();
  for (const auto& [loop, epoch] : std::exchange(followers_, {})) {
    AdvanceAfter({}, loop.lock().get(), epoch);
  }
  // A start may block until another node is up, so all are due before the first begins.
  std::vector<Supervisor*> due;
  for (const SimMachine& machine : simulation_.machines()) {
    Supervisor* supervisor = machine.supervisor.get();
    if (supervisor != nullptr && supervisor->Hurry()) due.push_back(supervisor);
  }
  for (Supervisor* supervisor : due) supervisor->Restart();
}

void NodeFaults::CheckNames(std::span<const Line> rules) {
  std::vector<std::string_view> names;
  for (const SimMachine& machine : simulation_.machines()) names.push_back(machine.name_in_plans);
  for (const Line& rule : rules) {
    for (const std::string_view name : {rule.Name("node"), rule.Name("to")}) {
      if (name.empty() || std::ranges::count(names, name) > 0) continue;
      simulation_.Fail(fmt::format(
          "the plan has '{}', but no machine is called {}{}", rule.ToString(), name,
          names.empty() ? "" : fmt::format("; did you mean '{}'?", Nearest(name, names))));
    }
  }
}

void NodeFaults::Strike(const Line& rule) {
  SimMachine* machine = simulation_.MachineInPlans(rule.Name("node"));
  if (machine == nullptr) return;
  const NodeFault fault = NodeFaultOf(rule).value();
  const Duration length = rule.Time("for");
  if (fault == NodeFault::kPartition || fault == NodeFault::kCut) return Partition(*machine, rule);
  if (fault == NodeFault::kCrash && machine->supervisor != nullptr) {
    return machine->supervisor->Crash(length);
  }
  if (machine->nodes.empty() || OpenLoopOf(*machine->nodes.back()) == nullptr) return;
  ClusterDriver::Node& node = *machine->nodes.back();
  const auto note = [&](const char* what) {
    simulation_.NoteTrouble(*machine, length,
                            [&] { return fmt::format("{} for {}", what, RoundDuration(length)); });
  };
  if (fault == NodeFault::kPause) {
    note("is paused");
    simulation_.driver().PauseFor(node, length);
  } else if (fault == NodeFault::kBusy) {
    note("does not drive its loop");
    node.process.busy_until =
        std::max(node.process.busy_until, Later(simulation_.driver().now(), length));
  } else if (fault == NodeFault::kEpoch) {
    RaiseEpoch(*machine, length);
  } else {
    simulation_.NoteTrouble(*machine, {}, [] { return std::string("crashes"); });
    simulation_.driver().Crash(node);
  }
}

void NodeFaults::Partition(SimMachine& machine, const Line& rule) {
  const SimMachine* only = rule.Has("to") ? simulation_.MachineInPlans(rule.Name("to")) : nullptr;
  if (rule.Has("to") && only == nullptr) return;
  const bool both_ways = NodeFaultOf(rule) == NodeFault::kPartition;
  const Duration length = rule.Time("for");
  simulation_.NoteTrouble(machine, length, [&] {
    return fmt::format("{} {} for {}", both_ways ? "is cut off from" : "cannot reach",
                       only != nullptr ? only->name : "all others", RoundDuration(length));
  });
  for (const SimMachine& other : simulation_.machines()) {
    if (&other == &machine || (only != nullptr && only != &other)) continue;
    CutFor(machine, other, length);
    if (both_ways) CutFor(other, machine, length);
  }
  After(length, [this, &machine] {
    simulation_.Note(machine.number, Trace::Sort::kStep, 0, {},
                     [] { return std::string("has its path mended"); });
  });
}

void NodeFaults::CutFor(const SimMachine& from, const SimMachine& to, Duration length) {
  const Path path(from.number, to.number);
  ++cuts_[path];
  simulation_.driver().world().Cut(path.first, path.second);
  After(length, [this, path] {
    if (--cuts_[path] > 0 || cut_by_test_.contains(path)) return;
    simulation_.driver().world().Mend(path.first, path.second);
  });
}

void NodeFaults::SetCutByTest(Path path, bool is_cut) {
  World& world = simulation_.driver().world();
  if (is_cut) {
    cut_by_test_.insert(path);
    return world.Cut(path.first, path.second);
  }
  cut_by_test_.erase(path);
  if (cuts_[path] == 0) world.Mend(path.first, path.second);
}

void NodeFaults::RememberEpoch(SimMachine& machine) const {
  std::optional<uint64_t> newest;
  for (const ClusterDriver::Node* node : machine.nodes) {
    if (const std::shared_ptr<Loop> loop = OpenLoopOf(*node)) {
      newest = std::max(newest.value_or(0), Followed(Number(loop->core().epoch())));
    }
  }
  machine.epoch = newest.value_or(machine.epoch);
}

uint64_t NodeFaults::NewEpoch() {
  for (SimMachine& machine : simulation_.machines()) {
    RememberEpoch(machine);
    last_epoch_ = std::max(last_epoch_, machine.epoch);
  }
  return ++last_epoch_;
}

uint64_t NodeFaults::FirstEpochOf(const SimMachine& machine, uint64_t configured) const {
  return Followed(std::max(configured, machine.given_epoch));
}

uint64_t NodeFaults::Followed(uint64_t epoch) const {
  while (raised_to_.contains(epoch)) epoch = raised_to_.at(epoch);
  return epoch;
}

// Only those in the same epoch follow. To move the others would undo a fence of the user's own.
void NodeFaults::RaiseEpoch(SimMachine& first, Duration lag) {
  const uint64_t to = NewEpoch();
  const uint64_t from = first.epoch;
  const auto is_ahead = [&](const SimMachine& machine) { return machine.epoch > from; };
  if (std::ranges::any_of(simulation_.machines(), is_ahead)) return;
  raised_to_[from] = to;
  simulation_.NoteTrouble(first, lag, [&] {
    return fmt::format("moves to epoch {}, and its peers follow after {}", to, RoundDuration(lag));
  });
  for (SimMachine& machine : simulation_.machines()) {
    if (machine.epoch == from) machine.epoch = machine.given_epoch = to;
    for (const ClusterDriver::Node* node : machine.nodes) {
      const std::shared_ptr<Loop> loop = OpenLoopOf(*node);
      if (loop == nullptr || Followed(Number(loop->core().epoch())) != to) continue;
      AdvanceAfter(&machine == &first ? Duration() : lag, loop.get(), to);
      followers_.emplace_back(loop, to);
    }
  }
}

}  // namespace fenceline::internal
