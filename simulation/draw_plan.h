// Random plans for a search. Each draws on a few of the kinds, because a bug that needs three
// crashes is rarely met by runs that have some of everything.
#pragma once

#include <fenceline/sim.h>

#include <map>
#include <set>
#include <string>
#include <vector>

#include "fault/plan.h"

namespace fenceline::internal {

// What the runs so far have shown of a test.
struct Terrain {
  // By their names in plans: whether each was declared, and so can be crashed.
  std::map<std::string, bool> machines;
  // With no faults: how long it runs before it heals, and a sample of the times of its steps.
  Duration length{};
  std::vector<Duration> busy_times;
};

class PlanDrawer {
 public:
  static Result<PlanDrawer> For(const sim::SearchOptions& options);

  // Whether the options fit the test.
  Status Check(const Terrain& terrain) const;
  std::vector<Line> Draw(uint64_t seed, const Terrain& terrain) const;

 private:
  class Run;

  std::vector<const KindSpec*> node_kinds_;
  std::vector<const KindSpec*> device_kinds_;
  std::set<std::string> spared_;
  size_t max_rules_ = 0;
  Duration fault_time_{};
};

}  // namespace fenceline::internal
