// Fault plans, scenarios and saved runs: what parses must print, and parse again to the same.
#include "chaos/scenario.h"
#include "fault/injector.h"
#include "simulation/saved_run.h"
#include "transport/base/check.h"

namespace fenceline::internal {

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const std::string_view text(data, size);
  if (const Result<Plan> plan = ParsePlan(text); plan.ok()) {
    FL_CHECK(ParsePlan(plan->ToString()).value().ToString() == plan->ToString());
    Injector injector(plan->seed, [] { return TimePoint(std::chrono::hours(1)); });
    for (const Line& rule : plan->rules) injector.Add(rule);
    std::vector<Strike> strikes;
    injector.Draw(Fault::kCompletionError, Fault::kControlReorder, {.peer = 1}, strikes);
    FL_CHECK(strikes.size() <= plan->rules.size());
  } else {
    FL_CHECK(plan.status().message().starts_with("line "));
  }
  if (const Result<Scenario> scenario = ParseScenario(text); scenario.ok()) {
    FL_CHECK(ParseScenario(scenario->ToString()).value().ToString() == scenario->ToString());
  }
  if (const Result<SavedRun> run = SavedRun::Parse(text); run.ok()) {
    FL_CHECK(SavedRun::Parse(run->ToString()).value().ToString() == run->ToString());
  }
  return 0;
}

}  // namespace fenceline::internal
