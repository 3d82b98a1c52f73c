// sim::Search: random fault plans, and the shrinking of one that fails.
#include <fenceline/sim.h>

#include "fault/plan.h"
#include "simulation/shrink.h"
#include "transport/base/errors.h"
#include "transport/base/random.h"

namespace fenceline::sim {
namespace {

std::string ProblemOf(const ClusterOptions& options, const Test& test) {
  Cluster cluster = Cluster::Create(options).value();
  std::string problem;
  try {
    problem = test(cluster);
  } catch (const std::exception& error) {
    problem = std::string("the test threw: ") + error.what();
  } catch (...) {
    problem = "the test threw";
  }
  return cluster.violations().empty() ? problem : cluster.violations().front();
}

}  // namespace

std::string Failure::ToString() const {
  return fmt::format("{}\non profile {} with seed {}, and this fault plan:\n{}", problem,
                     options.profile, options.seed,
                     options.faults.empty() ? "(none)\n" : options.faults);
}

Result<std::optional<Failure>> Search(const SearchOptions& search, const Test& test) {
  if (!test) return internal::EmptyCallback("the test");
  if (search.profiles.empty() || search.seeds == 0 ||
      search.fault_time < std::chrono::microseconds(1) ||
      search.fault_time > std::chrono::hours(1) || search.max_rules > internal::kMaxRules) {
    return Status(Code::kInvalidArgument,
                  "a search needs a profile, a seed, a fault_time from 1us to 1h, and at "
                  "most 10000 rules");
  }
  for (const std::string& profile : search.profiles) {
    const Result<Cluster> valid =
        Cluster::Create({.profile = profile, .hardware = search.hardware});
    if (!valid.ok()) return valid.status();
  }
  for (uint64_t seed = search.first_seed; seed - search.first_seed < search.seeds; ++seed) {
    internal::Random random(seed);
    ClusterOptions options{.seed = seed,
                           .profile = search.profiles[seed % search.profiles.size()],
                           .hardware = search.hardware};
    std::vector<internal::Line> rules;
    for (uint64_t left = std::min<uint64_t>(1 + random.Below(search.max_rules), search.max_rules);
         left > 0; --left) {
      rules.push_back(RandomRule(random, internal::Dialect::kPlan, search.fault_time));
    }
    const auto problem_with = [&](const std::vector<internal::Line>& tried) {
      options.faults = internal::ToString(tried);
      return ProblemOf(options, test);
    };
    if (problem_with(rules).empty()) continue;
    rules = Shrink(rules, [&](const auto& tried) { return !problem_with(tried).empty(); });
    std::string problem = problem_with(rules);
    if (problem.empty()) {
      problem = "the test failed, then passed on the same cluster: it is not deterministic";
    }
    return std::optional(Failure{.options = options, .problem = problem});
  }
  return std::optional<Failure>();
}

}  // namespace fenceline::sim
