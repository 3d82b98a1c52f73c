// Carries out the rules of a plan that strike a whole node: each at its time, and undone after its
// length.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "fault/plan.h"
#include "transport/core/timers.h"

namespace fenceline::internal {

class Loop;
class Simulation;
struct SimMachine;

// A device's rule, without what only says when and where it strikes.
std::string DescribeStrike(const Line& rule);

class NodeFaults {
 public:
  using Path = std::pair<uint32_t, uint32_t>;

  NodeFaults(Simulation& simulation, std::span<const Line> rules);

  // No more strike, and the nodes that they crashed start, and those that lag take up their epoch.
  void End();
  // Fails the run if a rule names a machine that does not exist.
  void CheckNames(std::span<const Line> rules);

  // A path stays cut for as long as the test or any rule has cut it.
  void SetCutByTest(Path path, bool is_cut);

  uint64_t NewEpoch();
  // A process that starts takes up the epochs that its cluster was moved through meanwhile.
  uint64_t FirstEpochOf(const SimMachine& machine, uint64_t configured) const;
  void RememberEpoch(SimMachine& machine) const;

 private:
  void After(Duration delay, Callback<void()> action);
  void Strike(const Line& rule);
  void Partition(SimMachine& machine, const Line& rule);
  void CutFor(const SimMachine& from, const SimMachine& to, Duration length);
  void RaiseEpoch(SimMachine& first, Duration lag);
  uint64_t Followed(uint64_t epoch) const;

  Simulation& simulation_;
  std::deque<Timer> timers_;
  std::map<Path, size_t> cuts_;  // How many rules keep each path cut.
  std::set<Path> cut_by_test_;
  std::vector<std::pair<std::weak_ptr<Loop>, uint64_t>> followers_;
  uint64_t last_epoch_ = 1;
  std::map<uint64_t, uint64_t> raised_to_;
};

}  // namespace fenceline::internal
