// The named scenarios: ways in which other transports have failed. Each runs on every profile, with
// several seeds. Its `expect` lines show that the situation really arose.
#include <filesystem>

#include "chaos/harness.h"
#include "tests/support/process.h"
#include "tests/support/rig.h"

namespace fenceline::internal {
namespace {

constexpr const char* kFolder = "property_tests/scenarios/";

std::vector<std::string> ScenarioNames() {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(kFolder)) {
    names.push_back(entry.path().stem());
  }
  std::ranges::sort(names);
  return names;
}

class Named : public ::testing::TestWithParam<std::string> {};

TEST_P(Named, Passes) {
  Scenario scenario = ParseScenario(test::Contents(kFolder + GetParam() + ".scenario")).value();
  ASSERT_TRUE(
      std::ranges::any_of(scenario.steps, [](const Line& step) { return step.Is("expect"); }));
  const RunResult as_written = RunScenario(scenario, {.keep_text = true});
  EXPECT_TRUE(as_written.violations.empty()) << as_written.trace.Timeline();

  // Elsewhere the situation may not arise, and the properties must hold all the same.
  std::erase_if(scenario.steps, [](const Line& step) { return step.Is("expect"); });
  for (const SimProfile& profile : SimProfiles()) {
    scenario.profile = profile;
    for (scenario.seed = 1; scenario.seed <= 10; ++scenario.seed) {
      EXPECT_THAT(RunScenario(scenario).violations, ::testing::IsEmpty()) << scenario.ToString();
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Scenario, Named, ::testing::ValuesIn(ScenarioNames()),
                         test::ParameterName);

}  // namespace
}  // namespace fenceline::internal
