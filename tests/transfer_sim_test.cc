// Batch transfer on hardware that only the simulator has: rails that fail, limits, and many peers.
#include <fenceline/sim.h>

#include <algorithm>

#include "tests/support/transfer_pair.h"

namespace fenceline::test {
namespace {

class SimTransfer : public ::testing::TestWithParam<std::string> {
 protected:
  void Make(const sim::Hardware& hardware, size_t bytes = 4 << 20,
            const transfer::AgentOptions& options = {}) {
    cluster.emplace(
        sim::Cluster::Create({.profile = GetParam().substr(4), .hardware = hardware}).value());
    to.emplace(Start("target"), std::string(bytes, '.'));
    from.emplace(Start("initiator"), Pattern(bytes, 1), options);
    pool = from->agent.Open(to->address, "pool").value();
  }

  void TearDown() override {
    if (cluster) {
      EXPECT_THAT(cluster->violations(), ::testing::IsEmpty());
    }
  }

  Engine& Start(const std::string& machine) {
    return engines.emplace_back(cluster->Start(machine).value());
  }

  transfer::Report Await(const std::shared_ptr<Moved>& batch) {
    EXPECT_TRUE(cluster->RunUntil([&] { return batch->answers > 0; }, 2 * kPatience));
    return batch->report;
  }

  // Of moving the whole pool.
  Duration Time(const transfer::Batch& batch = {}) {
    std::ranges::fill(to->bytes, '.');
    const Duration start = cluster->now();
    EXPECT_EQ(Await(Move(*from, pool, {{0, 0, to->bytes.size()}}, batch)).status.message(), "");
    EXPECT_TRUE(to->bytes == from->bytes);
    return cluster->now() - start;
  }

  uint64_t Counter(const char* name) { return from->engine.counters().at(name); }

  std::optional<sim::Cluster> cluster;
  std::deque<Engine> engines;
  std::optional<PoolAgent> to;
  std::optional<PoolAgent> from;
  transfer::Segment pool;
};

TEST_P(SimTransfer, AMissingCapabilityIsNamedOrHasASubstitute) {
  Make({.can_read = false});
  EXPECT_EQ(
      Await(Move(*from, pool, {{5, 9, 3 << 20}}, {.op = transfer::Op::kRead})).status.message(),
      "");
  EXPECT_TRUE(from->bytes.substr(5, 3 << 20) == to->bytes.substr(9, 3 << 20));
  Engine poor = cluster->Start("poor", {}, sim::Hardware{.can_write = false}).value();
  for (const Status& status : {transfer::Agent::Start(poor).status(),
                               rpc::Client::Connect(poor, {.shards = {"a:1"}}).status()}) {
    EXPECT_EQ(status.code(), Code::kUnsupported);
    EXPECT_THAT(status.message(), HasSubstr("needs one-sided writes"));
  }
}

TEST_P(SimTransfer, EveryBatchOverTwoRailsFinishesWithNothingToPushIt) {
  Make({.queue_depth = 16, .rails = 2});
  ASSERT_TRUE(pool.WaitUntilReady(1s).ok());
  for (const uint64_t count : {1, 15, 16, 17, 33}) {
    std::vector<transfer::Block> blocks;
    for (uint64_t i = 0; i < count; ++i) blocks.push_back({i * 200, i * 200, 100});
    EXPECT_EQ(Await(Move(*from, pool, blocks, {.timeout = 5ms})).status.message(), "") << count;
  }
}

TEST_P(SimTransfer, MemoryBeyondTheLimitOfOneKeyWorksToItsLastByte) {
  for (const bool can_read : {true, false}) {
    pool = {};
    from.reset();
    to.reset();
    Make({.max_region_bytes = 1 << 20, .can_read = can_read}, 7 << 19);
    Time();
    std::ranges::fill(from->bytes, '?');
    const std::vector<transfer::Block> blocks{{(1 << 20) - 9, (2 << 20) - 5, 20},
                                              {0, (7 << 19) - 1, 1}};
    ASSERT_EQ(Await(Move(*from, pool, blocks, {.op = transfer::Op::kRead})).status.message(), "");
    EXPECT_EQ(from->bytes.substr((1 << 20) - 9, 20), to->bytes.substr((2 << 20) - 5, 20));
    EXPECT_EQ(from->bytes[0], to->bytes.back());
  }
}

TEST_P(SimTransfer, GpuMemoryThatTheDeviceCannotUseIsRefusedAtRegistration) {
  Make({});
  const uint64_t before = Counter("registered_bytes");
  const Status status = from->engine.Register(from->bytes.data(), 4096, {.gpu = 0}).status();
  EXPECT_EQ(status.code(), Code::kUnsupported);
  EXPECT_THAT(status.message(), HasSubstr("cannot use GPU"));
  EXPECT_EQ(Counter("registered_bytes"), before);
}

// tests/rxe_test.cc has the GID that moves.
TEST_P(SimTransfer, ARailFailsOverAndRejoinsAtFullSpeed) {
  Make({.rails = 2}, 16 << 20);
  ASSERT_TRUE(pool.WaitUntilReady(1s).ok());
  const Duration both = Time();
  ASSERT_TRUE(cluster->Inject(from->engine, "port-down after=5 rail=2 for=5s").ok());
  to->on_notification = [&] { EXPECT_TRUE(to->bytes == from->bytes); };
  Time({.notify = "landed"});
  EXPECT_EQ(to->notifications.size(), 1U);
  EXPECT_GT(Counter("transfer_slices_retried"), 0U);
  cluster->RunFor(2s);
  EXPECT_GT(Time(), both * 3 / 2);
  cluster->RunFor(4s);
  EXPECT_LT(Time(), both * 11 / 10);
  EXPECT_EQ(Counter("transfer_batches_failed"), 0U);
}

TEST_P(SimTransfer, MemoryKeepsToTheRailsOfItsNumaNodeWhileOneIsUp) {
  Make({.rails = 2, .numa_nodes = 2});
  ASSERT_TRUE(pool.WaitUntilReady(1s).ok());
  const Memory near_second =
      from->engine.Register(from->bytes.data(), from->bytes.size(), {.numa_node = 1}).value();
  Time();
  cluster->RunFor(1ms);
  ASSERT_TRUE(cluster->Inject(from->engine, "delay every=1 rail=1 for=1ns").ok());
  Time({.memory = &near_second});
  EXPECT_EQ(Counter("faults_injected"), 0U) << "operations on the first rail";
  ASSERT_TRUE(cluster->Inject(from->engine, "port-down at=0 rail=2 for=1min").ok());
  Time({.memory = &near_second});
  EXPECT_GT(Counter("faults_injected"), 10U);
}

TEST_P(SimTransfer, TheRetryBudgetEndsABatchThatAlwaysFails) {
  Make({}, 4096, {.retries = 3});
  ASSERT_TRUE(pool.WaitUntilReady(1s).ok());
  ASSERT_TRUE(cluster->Inject(from->engine, "completion-error every=1").ok());
  const auto batch = Move(*from, pool, {{0, 0, 64}}, {.timeout = 20s});
  // Only the slice fails, and not the records that lead up to it.
  for (uint64_t tries = 1; batch->answers == 0 && tries < 100; ++tries) {
    cluster->Heal();
    ASSERT_TRUE(cluster->RunUntil(
        [&] { return batch->answers > 0 || Counter("transfer_slices_retried") == tries; }, 5s));
    ASSERT_TRUE(cluster->Inject(from->engine, "completion-error every=1").ok());
    cluster->RunUntil(
        [&, before = Counter("faults_injected")] { return Counter("faults_injected") > before; },
        1ms);
  }
  EXPECT_THAT(batch->report.status.message(), HasSubstr("in each of 4 tries"));
  EXPECT_TRUE(batch->report.peer_is_quiet);
}

TEST_P(SimTransfer, AtTheCapOnLinksOneNewPeerEvictsOneIdlePeer) {
  Make({}, 64, {.max_links = 4});
  std::deque<PoolAgent> peers;
  std::vector<transfer::Segment> segments;
  for (int i = 0; i < 5; ++i) {
    PoolAgent& peer = peers.emplace_back(Start("peer" + std::to_string(i)), std::string(64, '.'));
    segments.push_back(from->agent.Open(peer.address, "pool").value());
    ASSERT_EQ(Await(Move(*from, segments.back(), {{0, 0, 64}})).status.message(), "");
  }
  EXPECT_EQ(Counter("transfer_peers_evicted"), 1U);
}

TEST_P(SimTransfer, TheCapOnLinksHoldsAndIdleLinksGoWithNoNewTraffic) {
  if (GetParam() != "sim:rc")
    GTEST_SKIP() << "one profile with a queue pair for each link shows it";
  Make({.max_endpoints = 256}, 64, {.max_links = 256, .idle_timeout = 5s});
  std::deque<PoolAgent> peers;
  std::vector<transfer::Segment> segments;
  for (int i = 0; i < 2000; ++i) {
    PoolAgent& peer = peers.emplace_back(Start("peer" + std::to_string(i)), std::string(64, '.'));
    segments.push_back(from->agent.Open(peer.address, "pool").value());
    ASSERT_EQ(Await(Move(*from, segments.back(), {{0, 0, 64}}, {.timeout = 10ms})).status.message(),
              "");
    if (i % 2 == 1) {
      EXPECT_TRUE(cluster->Crash(peer.engine).ok());
    }
  }
  EXPECT_GT(Counter("transfer_peers_evicted"), 700U);
  cluster->RunFor(6s);
  EXPECT_EQ(Counter("lanes_open") + Counter("peers_connected"), 0U);
  EXPECT_EQ(Await(Move(*from, segments.front(), {{0, 0, 64}})).status.message(), "");
}

INSTANTIATE_TEST_SUITE_P(Device, SimTransfer, ::testing::ValuesIn(SimDevices()), ParameterName);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(SimTransfer);

}  // namespace
}  // namespace fenceline::test
