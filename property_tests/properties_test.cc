// The properties, over random clusters, workloads and faults. The harness checks them all in every
// run; docs/chaos.md lists them. FENCELINE_SEED chooses the cases, and RC_PARAMS="max_success=M"
// more.
#include <fmt/core.h>
#include <rapidcheck.h>

#include <cstdlib>
#include <cstring>

#include "chaos/harness.h"
#include "open.h"
#include "simulation/shrink.h"
#include "tests/support/rig.h"

namespace fenceline::internal {

// NOLINTNEXTLINE(misc-use-internal-linkage): rapidcheck finds it by argument-dependent look-up.
void showValue(const Scenario& scenario, std::ostream& out) { out << scenario.ToString(); }

namespace {

rc::Seq<Scenario> SmallerScenarios(const Scenario& scenario) {
  std::vector<Scenario> smaller;
  AnySmaller(scenario.steps, [&](std::vector<Line> steps) {
    smaller.push_back(scenario);
    smaller.back().steps = std::move(steps);
    return false;
  });
  return rc::seq::fromContainer(std::move(smaller));
}

rc::Gen<Scenario> AnyScenario(const SimProfile* profile) {
  const auto seeds =
      rc::gen::noShrink(rc::gen::resize(rc::kNominalSize, rc::gen::arbitrary<uint64_t>()));
  const auto draw = [profile](uint64_t seed) {
    return DrawScenario(seed, *Transports()[seed % Transports().size()], profile);
  };
  return rc::gen::shrink(rc::gen::map(seeds, draw), &SmallerScenarios);
}

template <typename Property>
void Check(int cases, const Property& property) {
  rc::detail::TestParams params = rc::detail::configuration().testParams;
  const char* chosen = secure_getenv("RC_PARAMS");
  if (chosen == nullptr) params.maxSuccess = cases;
  if (chosen == nullptr || std::strstr(chosen, "seed=") == nullptr) params.seed = test::Seed();
  const rc::detail::TestResult result =
      rc::detail::checkTestable(property, rc::detail::TestMetadata(), params);
  std::ostringstream message;
  rc::detail::printResultMessage(result, message);
  EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << message.str();
}

class OnProfile : public ::testing::TestWithParam<std::string> {
 protected:
  const SimProfile profile = FindSimProfile(GetParam().substr(4)).value();
};

TEST_P(OnProfile, EveryScenarioKeepsThePromisesAndRecovers) {
  Check(400, [&] {
    RC_ASSERT(RunScenario(*AnyScenario(&profile)).violations == std::vector<std::string>());
  });
}

TEST_P(OnProfile, ASavedScenarioGivesTheSameTraceWithOrWithoutItsStory) {
  Check(40, [&] {
    const Scenario scenario = *AnyScenario(&profile);
    const Scenario read_back = ParseScenario(scenario.ToString()).value();
    RC_ASSERT(read_back.ToString() == scenario.ToString());
    RC_ASSERT(RunScenario(read_back, {.keep_text = true}).trace.hash() ==
              RunScenario(scenario).trace.hash());
  });
}

INSTANTIATE_TEST_SUITE_P(Device, OnProfile, ::testing::ValuesIn(test::SimDevices()),
                         test::ParameterName);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(OnProfile);

class OnRealDevice : public ::testing::TestWithParam<std::string> {};

// A real run does not repeat, so it is not shrunk. Its timeline is the evidence.
TEST_P(OnRealDevice, EveryScenarioKeepsThePromisesAndRecovers) {
  const DeviceName name = ParseDeviceName(GetParam()).value();
  const RunOptions options{.keep_text = true, .open_real = [&](const EngineOptions& engine) {
                             return OpenParts(name, engine);
                           }};
  uint64_t faults = 0;
  Check(15, [&] {
    RunResult result = RunScenario(*rc::gen::noShrink(AnyScenario(nullptr)), options);
    faults += result.counters["faults_injected"];
    // Not through rapidcheck, which would run it again for the message, and may see it pass.
    EXPECT_THAT(result.violations, ::testing::IsEmpty()) << result.trace.Timeline();
  });
  EXPECT_GT(faults, 0U);
}

INSTANTIATE_TEST_SUITE_P(Device, OnRealDevice, ::testing::ValuesIn(test::RealDevices()),
                         test::ParameterName);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(OnRealDevice);

// Without this the properties could hold merely because nothing happened.
TEST(Coverage, EveryFaultStrikesAndEveryFenceFires) {
  std::map<std::string, uint64_t> counters;
  for (uint64_t seed = 1; seed <= 2000; ++seed) {
    for (const TransportSpec* transport : Transports()) {
      if (seed > 500 && transport != &RpcTransport()) continue;
      for (const auto& [name, count] : RunScenario(DrawScenario(seed, *transport)).counters) {
        counters[name] += count;
      }
    }
  }
  for (size_t fault = 0; fault < kFaultKinds; ++fault) {
    EXPECT_GT(counters[CounterName(static_cast<Fault>(fault))], 0U)
        << CounterName(static_cast<Fault>(fault));
  }
  for (const char* fence : {"stale_incarnation",
                            "stale_epoch",
                            "stale_generation",
                            "control_frames_stale",
                            "lane_opens_stale",
                            "handshakes_refused",
                            "fences_by_drain",
                            "fences_by_device",
                            "rpc_responses_refused",
                            "rpc_responses_late",
                            "rpc_requests_dropped",
                            "rpc_stale_sequence",
                            "messages_repeated",
                            "transfer_slices_retried",
                            "transfer_stale_refused",
                            "transfer_take_backs_fenced",
                            "transfer_notifications_repeated",
                            "transfer_peers_evicted",
                            "messaging_gaps",
                            "stream_chunks_bad",
                            "stream_chunks_repeated"}) {
    EXPECT_GT(counters[fence], 0U) << fence;
  }
}

// The nth call that creates anything fails, for every n, on each side. The harness then demands
// that all slots work and that the checker counts no live resource.
TEST(Resources, EachCreatingCallFailsInTurnAndNothingLeaks) {
  for (const SimProfile& profile : SimProfiles()) {
    for (const int node : {1, 2}) {
      int failed_calls = 0;
      for (bool struck = true; struck; ++failed_calls) {
        const std::string text = fmt::format(
            "scenario version=1; cluster profile={} nodes=2; rpc lanes=2; resource-error node={} "
            "after={}\n"
            "call node=2 size=2000 reply=2000 lend=yes handler=gather; wait for=5ms; expect "
            "counter=rpc-calls-ran min=1",
            profile.name, node, failed_calls);
        RunResult result = RunScenario(ParseScenario(text).value());
        EXPECT_THAT(result.violations, ::testing::IsEmpty()) << text;
        struck = result.counters["faults_injected"] > 0;
      }
      EXPECT_GT(failed_calls, 9);
    }
  }
}

TEST(Shrinking, KeepsOnlyTheStepsThatMatter) {
  const Scenario scenario = DrawScenario(7, RpcTransport());
  // No broken transport is at hand, so "a call ran" stands in for a violation.
  const auto a_call_runs = [&](const std::vector<Line>& steps) {
    Scenario tried = scenario;
    tried.steps = steps;
    return RunScenario(tried).counters["rpc_calls_ran"] > 0;
  };
  ASSERT_TRUE(a_call_runs(scenario.steps));
  EXPECT_EQ(ToString(Shrink(scenario.steps, a_call_runs)).substr(0, 4), "call");
  EXPECT_EQ(Shrink(scenario.steps, a_call_runs).size(), 1U);
}

}  // namespace
}  // namespace fenceline::internal
