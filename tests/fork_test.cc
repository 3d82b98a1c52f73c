#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "tests/support/rig.h"
#include "tests/support/traffic.h"
#include "transport/base/pages.h"

namespace fenceline::test {
namespace {

class Fork : public ::testing::TestWithParam<std::string> {};

TEST_P(Fork, AChildKeepsItsMemoryGetsAClearErrorAndLeavesTheParentAlone) {
  const EngineOptions options{.peer_timeout = kPatience};
  Engine server = Open(GetParam(), options).value();
  std::optional<EchoServer> echo(server);
  std::optional<Runner> runner(server);
  Engine engine = Open(GetParam(), options).value();
  rpc::Client client =
      rpc::Client::Connect(engine, {.shards = {echo->address}, .lanes = 1, .slots_per_lane = 2})
          .value();
  const internal::Pages pages = internal::Pages::Allocate(size_t{3} * 4096).value();
  std::ranges::fill(pages.bytes(), std::byte{7});
  const std::span<std::byte> lent = pages.bytes().first(4096 + 2048);
  Memory memory = engine.Register(lent.data(), lent.size()).value();
  const rpc::Call call{.request = lent, .timeout = kPatience, .memory = &memory};
  ASSERT_EQ(client.Invoke(call).status.message(), "");

  const std::shared_ptr<Tracked> in_flight = Track(client, call);
  const pid_t child = fork();
  if (child == 0) {
    const bool neighbour_is_there = pages.bytes()[lent.size()] == std::byte{7};
    std::ranges::fill(pages.bytes(), std::byte{9});
    const auto is_clear = [](const Status& status) {
      return status.code() == Code::kClosed && status.message().find("fork") != std::string::npos;
    };
    const bool errors_are_clear = is_clear(client.Invoke(call).status) &&
                                  is_clear(server.Listen("127.0.0.1:0").status()) &&
                                  server.Poll() == 0;
    client = {};
    memory = {};
    runner.reset();
    echo.reset();
    engine = {};
    server = {};
    _exit(neighbour_is_there && errors_are_clear && in_flight->answers == 0 ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  ASSERT_TRUE(engine.RunUntil([&] { return in_flight->releases > 0; }, kPatience));
  EXPECT_EQ(in_flight->data, std::string(lent.size(), '\7'));

  // A write after the fork must not part the process from the pages that the NIC has pinned.
  std::ranges::fill(lent, std::byte{8});
  EXPECT_EQ(client.Invoke(call).text(), std::string(lent.size(), '\10'));
  EXPECT_EQ(engine.counters().at("lanes_broken"), 0U);
}

// Returns how the child ended. It prints what went wrong.
int InAChild(const std::function<std::vector<std::string>()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(kPatience / 1s);
    const std::vector<std::string> problems = work();
    for (const std::string& problem : problems) std::fprintf(stderr, "%s\n", problem.c_str());
    _exit(problems.empty() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

TEST_P(Fork, EveryCallOfEveryTransportFailsInAChildAndTheParentsWorkGoesOn) {
  for (const char* transport : kTransports) {
    SCOPED_TRACE(transport);
    Rig rig(GetParam());
    Engine& near = rig.Start("near", {.peer_timeout = kPatience});
    Engine& far = rig.Start("far", {.peer_timeout = kPatience});
    const std::unique_ptr<Traffic> traffic = Traffic::Start(transport, near, far);
    const auto becomes_idle = [&] { return rig.RunUntil([&] { return traffic->idle(); }); };
    traffic->Submit();
    EXPECT_TRUE(becomes_idle());

    traffic->Submit();
    near.Poll();
    const size_t callbacks = traffic->callbacks();
    const size_t succeeded = traffic->succeeded();
    const auto use_and_destroy = [&] {
      traffic->CallInherited();
      std::vector<std::string> problems = traffic->FinishInherited();
      if (traffic->callbacks() != callbacks) problems.emplace_back("a callback ran");
      return problems;
    };
    EXPECT_EQ(InAChild(use_and_destroy), 0);

    EXPECT_TRUE(becomes_idle());
    traffic->Submit();
    EXPECT_TRUE(becomes_idle());
    EXPECT_GT(traffic->succeeded(), succeeded);
    EXPECT_EQ(near.counters().at("lanes_broken") + far.counters().at("lanes_broken"), 0U);
    const std::array runners{Runner(near), Runner(far)};
    EXPECT_THAT(traffic->Finish(), ::testing::IsEmpty());
  }
}

TEST_P(Fork, AnInheritedEngineDoesNothingAndAChildMayOpenItsOwn) {
  Engine engine = Open(GetParam()).value();
  bool ran = false;
  engine.After(0s, [&] { ran = true; });
  const auto use_both = [&] {
    std::vector<std::string> problems;
    char byte = 0;
    for (const Status& status :
         {engine.Listen("127.0.0.1:0").status(), engine.AdvanceEpoch(2),
          engine.Register(&byte, 1).status(), engine.descriptor().status()}) {
      if (status.code() != Code::kClosed) problems.push_back("not closed: " + status.message());
    }
    const Runner runner(engine);
    engine.After(0s, [&] { ran = true; });
    engine.Wake();
    engine.RunFor(kForever);
    if (engine.RunUntil([] { return false; }) || engine.Poll() != 0 || engine.Arm() != kForever)
      problems.emplace_back("the loop runs");
    if (engine.device() != GetParam() || engine.counters().empty() ||
        Metrics::Of(engine).counters.empty()) {
      problems.emplace_back("the engine does not say what it was");
    }
    engine.Close();
    if (ran) problems.emplace_back("a callback ran");

    if (GetParam().starts_with("efa")) {
      const Status refusal = Open(GetParam()).status();
      if (refusal.code() != Code::kUnsupported ||
          refusal.message().find("fork before the first engine opens") == std::string::npos) {
        problems.push_back("not refused by name: " + refusal.message());
      }
      return problems;
    }
    Engine own = Open(GetParam()).value();
    const EchoServer echo(own);
    rpc::Client client = rpc::Client::Connect(own, {.shards = {echo.address}, .lanes = 1}).value();
    const rpc::Answer answer = client.Invoke({.request = "own", .timeout = kPatience});
    if (answer.text() != "own") problems.push_back(answer.status.message());
    return problems;
  };
  EXPECT_EQ(InAChild(use_both), 0);
  EXPECT_TRUE(engine.RunUntil([&] { return ran; }, kPatience));
}

INSTANTIATE_TEST_SUITE_P(Device, Fork, ::testing::ValuesIn(RealDevices()), ParameterName);

}  // namespace
}  // namespace fenceline::test
