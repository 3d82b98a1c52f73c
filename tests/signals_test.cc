// Real processes and real signals, under load. How long recovery takes is for ci/bench to measure.
#include <csignal>
#include <filesystem>

#include "tests/support/load.h"
#include "tests/support/process.h"

namespace fenceline::test {
namespace {

constexpr const char* kPeer = "tests/peer";
constexpr uint32_t kCounter = 1;

class Signals : public ::testing::TestWithParam<std::string> {
 protected:
  void StartServer() {
    server.emplace(std::vector<std::string>{kPeer, "serve", GetParam(), address});
    address = server->FirstLine();
  }

  void SetUp() override { StartServer(); }

  uint64_t ServerCounter(const char* name) {
    if (!asker) asker = rpc::Client::Connect(engine, {.shards = {address}, .lanes = 1}).value();
    rpc::Answer answer;
    for (int tries = 0; tries < 10 && answer.data.empty(); ++tries) {
      asker->Invoke({.method = kCounter, .request = name, .timeout = kPatience}, answer);
    }
    return std::stoull(std::string(answer.text()));
  }

  bool Eventually(const std::function<bool()>& condition) {
    for (const Duration start = engine.now(); !condition(); engine.RunFor(10ms)) {
      if (engine.now() - start > kPatience) return false;
    }
    return true;
  }

  std::string address = "127.0.0.1:0";
  std::optional<Process> server;
  Engine engine = Open(GetParam(), {.log_level = LogLevel::kOff}).value();
  std::optional<rpc::Client> asker;
};

TEST_P(Signals, TheServerIsKilledAndRestarted) {
  Load load(engine, address, 300ms);
  for (int round = 0; round < 4; ++round) {
    ASSERT_TRUE(load.Progresses());
    server.reset();
    engine.RunFor(round * 150ms);
    StartServer();
  }
  ASSERT_TRUE(load.Progresses());
  EXPECT_GT(load.failed, 0U);
  EXPECT_EQ(engine.counters().at("peers_back"), 4U);
  EXPECT_TRUE(Eventually([&] { return engine.counters().at("quarantined_bytes") == 0; }));
}

TEST_P(Signals, TheServerIsStoppedAndContinued) {
  Load load(engine, address, 100ms);
  // The last is longer than the peer timeout.
  for (const Duration stopped : {5ms, 50ms, 150ms, 250ms, 400ms, 3500ms}) {
    ASSERT_TRUE(load.Progresses());
    server->Signal(SIGSTOP);
    engine.RunFor(stopped);
    server->Signal(SIGCONT);
  }
  ASSERT_TRUE(load.Progresses());
  EXPECT_GT(load.failed, 0U);
  EXPECT_TRUE(Eventually([&] { return engine.counters().at("quarantined_bytes") == 0; }));
}

TEST_P(Signals, CallsToAStoppedOrDeadServerAreAnsweredAlsoIfNeverPosted) {
  rpc::Client client = rpc::Client::Connect(engine, {.shards = {address}}).value();
  ASSERT_TRUE(client.WaitUntilReady(kPatience).ok());
  for (const int signal : {SIGSTOP, SIGKILL}) {
    server->Signal(signal);
    ASSERT_TRUE(Eventually([&] {
      const std::string status = Contents("/proc/" + std::to_string(server->pid()) + "/status");
      return status.find(signal == SIGSTOP ? "State:\tT" : "State:\tZ") != std::string::npos;
    }));
    std::vector<std::shared_ptr<Tracked>> calls;
    calls.reserve(40);
    for (uint64_t i = 0; i < 40; ++i) {
      calls.push_back(Track(client, {.request = Pattern(1 << 20, i), .timeout = 200ms}));
    }
    // Timers fire in order, so this says "by the deadline" without asking how fast the machine is.
    bool checked = false;
    engine.After(200ms, [&] {
      for (const auto& call : calls) EXPECT_EQ(call->answers, 1);
      checked = true;
    });
    ASSERT_TRUE(engine.RunUntil([&] { return checked; }, kPatience));
    for (const auto& call : calls) {
      EXPECT_THAT(call->status.code(), ::testing::AnyOf(Code::kTimeout, Code::kInterrupted));
    }
    EXPECT_EQ(calls.back()->outcome, rpc::Outcome::kNotRun);
  }
}

TEST_P(Signals, TheServerFreesWhatKilledAndStoppedClientsHad) {
  Load load(engine, address, kPatience);
  ASSERT_TRUE(load.Progresses());
  const uint64_t bytes = ServerCounter("registered_bytes");
  const size_t descriptors = OpenDescriptors(server->pid());
  for (const auto& [size, signal] :
       {std::pair("64", SIGKILL), {"200000", SIGKILL}, {"200000", SIGSTOP}}) {
    SCOPED_TRACE(::testing::Message() << size << " bytes, signal " << signal);
    const Process victim({kPeer, "load", GetParam(), address, size});
    ASSERT_TRUE(Eventually([&] { return !victim.out().empty(); }));
    EXPECT_GT(ServerCounter("registered_bytes"), bytes);
    victim.Signal(signal);
    ASSERT_TRUE(load.Progresses());
    ASSERT_TRUE(Eventually([&] { return ServerCounter("peers_connected") == 1; }));
    // About one in ten stops in the middle of a copy, which fabric:shm cannot fence until it ends.
    // A virtual NIC keeps its sockets to a process until that ends.
    if (GetParam() == "fabric:shm" || secure_getenv("FENCELINE_NIC") != nullptr)
      victim.Signal(SIGKILL);
    EXPECT_TRUE(Eventually([&] {
      return ServerCounter("registered_bytes") == bytes &&
             OpenDescriptors(server->pid()) <= descriptors + 1;
    }));
    ASSERT_TRUE(load.Progresses());
  }
  // A connected device fences the dead client alone.
  if (GetParam() == "tcp" || GetParam() == "shm" || GetParam() == "fabric:tcp") {
    EXPECT_EQ(load.failed, 0U);
  }
}

TEST_P(Signals, AKilledProcessLeavesNothingInSharedMemoryForGood) {
  if (GetParam() != "fabric:shm") GTEST_SKIP() << "only fabric:shm makes files";
  const auto files = [prefix = "fenceline-" + std::to_string(server->pid()) + "-"] {
    return std::ranges::count_if(
        std::filesystem::directory_iterator("/dev/shm"),
        [&](const auto& entry) { return entry.path().filename().string().starts_with(prefix); });
  };
  Load load(engine, address, 300ms);
  ASSERT_TRUE(load.Progresses());
  EXPECT_GT(files(), 0);
  server.reset();
  StartServer();
  ASSERT_TRUE(load.Progresses());
  EXPECT_EQ(files(), 0);
}

TEST_P(Signals, AnIdleServerStaysSmall) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer's own memory counts as resident";
#endif
  EXPECT_EQ(ServerCounter("peers_connected"), 1U);
  EXPECT_LT(StatusField(server->pid(), "VmRSS"), 64U << 10);
}

INSTANTIATE_TEST_SUITE_P(Device, Signals, ::testing::ValuesIn(RealDevices()), ParameterName);

}  // namespace
}  // namespace fenceline::test
