// Random plans for a real command. Each rule strikes once and passes, so a program that recovers
// can always finish.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "fault/journal.h"

namespace fenceline::tools {

struct CommandPlan {
  // On one line.
  std::string ToString() const;

  internal::Layer layer = internal::Layer::kNic;
  std::vector<internal::Line> rules;
};

// The value of --kinds. Empty is all but corrupt.
std::set<internal::Fault> ParseKinds(const std::string& typed);

class CommandPlans {
 public:
  // From a run with no faults.
  CommandPlans(const internal::JournalSummary& calm, const std::set<internal::Fault>& kinds);

  // If the command gave none of the kinds an occasion.
  bool empty() const { return layers_.empty(); }
  CommandPlan Draw(uint64_t seed) const;

 private:
  struct Target {
    const internal::KindSpec* kind = nullptr;
    uint64_t occasions = 0;
  };

  std::vector<std::pair<internal::Layer, std::vector<Target>>> layers_;
};

}  // namespace fenceline::tools
