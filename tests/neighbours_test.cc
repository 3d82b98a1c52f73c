// What happens to one peer, or to one operation, costs the others a pause at most.
#include "tests/support/transfer_pair.h"

namespace fenceline::test {
namespace {

class Neighbours : public ::testing::TestWithParam<std::string> {
 protected:
  // Calls of each size and way, which the server holds.
  void StartHeldCalls() {
    for (const size_t size : {size_t{8}, size_t{100'000}}) {
      const Bytes request = Bytes(bytes).first(size);
      for (const Memory* lent : {static_cast<const Memory*>(nullptr), &std::as_const(memory)}) {
        calls.push_back(Track(client, {.method = EchoServer::kHold,
                                       .request = request,
                                       .timeout = kPatience,
                                       .memory = lent}));
      }
    }
    ASSERT_TRUE(rig.RunUntil([&] { return server.held.size() == calls.size(); }));
  }

  void ExpectHeldCallsToSucceed() {
    for (rpc::Request& request : server.held) {
      const Bytes response = Bytes(pool.bytes).first(request.data().size());
      EXPECT_TRUE((&request == &server.held.back() ? request.Gather(pool.memory, {&response, 1})
                                                   : request.Reply(response))
                      .ok());
    }
    for (const auto& call : calls) {
      EXPECT_TRUE(Finish(rig, call).status.ok()) << call->status.message();
      EXPECT_TRUE(!call->data.empty() && pool.bytes.starts_with(call->data));
    }
    EXPECT_EQ(server.served, calls.size());
  }

  // It has written to a page, and so may again.
  transfer::Exposure LendToNeighbour() {
    const std::array<uint32_t, 1> page{100};
    transfer::Exposure loan = pool.agent.Lend(pool.memory, 4096, page).value();
    segment = neighbour.agent.Open(server.address, loan.name()).value();
    EXPECT_TRUE(Finish(rig, Move(neighbour, segment, {{.bytes = 4096}})).status.ok());
    return loan;
  }

  // Long before the server would forget a lane by itself.
  bool Drains() {
    for (int tries = 0; tries < 1000 && !server.server.Drain(0s).ok(); ++tries) {
      rig.RunFor(options.peer_timeout / 100);
    }
    return server.server.Drain(0s).ok();
  }

  bool simulated() const { return rig.cluster() != nullptr; }

  const EngineOptions options{.peer_timeout = GetParam().starts_with("sim:") ? 3s : 1s};
  Rig rig{GetParam()};
  EchoServer server{rig.Start("server", options)};
  PoolAgent pool{server.engine, Pattern(1 << 20, 1)};
  PoolAgent neighbour{rig.Start("neighbour", options), Pattern(4096, 2)};
  transfer::Segment segment;
  Engine& engine = rig.Start("client", options);
  std::string bytes = Pattern(100'000, 3);
  Memory memory = engine.Register(bytes.data(), bytes.size()).value();
  rpc::Client client = ReadyClient(rig, engine, {.shards = {server.address}});
  std::vector<std::shared_ptr<Tracked>> calls;
};

TEST_P(Neighbours, OneThatIsLostFailsNoCallOfAnother) {
  const transfer::Exposure loan = LendToNeighbour();
  StartHeldCalls();
  rig.Pause(neighbour.engine);
  ASSERT_TRUE(rig.RunUntil([&] { return rig.Count(server.engine, Event::Kind::kPeerLost) > 0; }));
  ASSERT_TRUE(rig.RunUntil([&] { return server.engine.counters()["quarantined_bytes"] == 0; }));
  ExpectHeldCallsToSucceed();
  rig.Resume(neighbour.engine);
}

TEST_P(Neighbours, APageComesBackFromAStoppedOneSoonAndFailsNoCallOfAnother) {
  transfer::Exposure loan = LendToNeighbour();
  const rpc::Client idle = ReadyClient(rig, neighbour.engine, {.shards = {server.address}});
  StartHeldCalls();
  rig.Pause(neighbour.engine);
  const Duration began = engine.now();
  bool safe = false;
  ASSERT_TRUE(loan.TakeBack([&] { safe = true; }).ok());
  ASSERT_TRUE(rig.RunUntil([&] { return safe; }));
  if (simulated()) {
    EXPECT_LT(engine.now() - began, 115ms);
  }
  ExpectHeldCallsToSucceed();
  rig.Resume(neighbour.engine);
}

// On fabric:shm that closes the server's endpoint, and the server can say why only when it is back.
TEST_P(Neighbours, OneThatGivesUpOnABusyServerFailsNoCallOfAnother) {
  const transfer::Exposure loan = LendToNeighbour();
  rig.KeepBusy(server.engine, options.peer_timeout * 2);
  Finish(rig, Move(neighbour, segment, {{.bytes = 4096}}, {.timeout = options.peer_timeout / 20}));
  const auto call = Track(client, {.request = bytes, .timeout = kPatience});
  EXPECT_TRUE(Finish(rig, call).status.ok()) << call->status.message();
}

TEST_P(Neighbours, ACallOutlivesAnEpochAndRunsOnce) {
  StartHeldCalls();
  ASSERT_TRUE(server.engine.AdvanceEpoch(2).ok());
  ASSERT_TRUE(rig.RunUntil([&] { return engine.counters()["rpc_calls_handed_over"] == 4; }));
  // The request stays with the call.
  memory = {};
  ASSERT_TRUE(engine.AdvanceEpoch(2).ok());
  ExpectHeldCallsToSucceed();
  EXPECT_EQ(rig.Count(engine, Event::Kind::kPeerLost), 0U);
  // Nothing is kept for a client that has all its answers.
  EXPECT_TRUE(Drains());
}

TEST_P(Neighbours, AServerThatDrainsStillAnswersTheCallsOfALaneThatIsDisplaced) {
  StartHeldCalls();
  EXPECT_EQ(server.server.Drain(0s).code(), Code::kTimeout);
  ASSERT_TRUE(server.engine.AdvanceEpoch(2).ok());
  ASSERT_TRUE(engine.AdvanceEpoch(2).ok());
  rig.RunFor(50ms);
  EXPECT_EQ(server.server.Drain(0s).code(), Code::kTimeout);
  ExpectHeldCallsToSucceed();
  EXPECT_TRUE(Drains());
}

TEST_P(Neighbours, SoItDoesAfterASuccessorHasTakenItsName) {
  StartHeldCalls();
  EXPECT_EQ(server.server.Drain(0s).code(), Code::kTimeout);
  const EchoServer successor(server.engine);
  ASSERT_TRUE(server.engine.AdvanceEpoch(2).ok());
  ASSERT_TRUE(engine.AdvanceEpoch(2).ok());
  ExpectHeldCallsToSucceed();
  EXPECT_EQ(successor.served, 0U);
}

TEST_P(Neighbours, ACallThatWasHandedOverIsAnsweredWhenItsServerIsLost) {
  StartHeldCalls();
  ASSERT_TRUE(engine.AdvanceEpoch(2).ok());
  rig.Pause(server.engine);
  for (const auto& call : calls) {
    EXPECT_EQ(Finish(rig, call).status.code(), Code::kInterrupted);
    EXPECT_EQ(call->outcome, rpc::Outcome::kUnknown);
  }
  rig.Resume(server.engine);
}

INSTANTIATE_TEST_SUITE_P(Device, Neighbours, ::testing::ValuesIn(AllDevices()), ParameterName);

using SimulatedNeighbours = Neighbours;

TEST_P(SimulatedNeighbours, CancellingALentRequestFailsNoOtherCallOfItsLane) {
  StartHeldCalls();
  rig.cluster()->Throttle("client", "server", 10'000);
  for (int lane = 0; lane < 2; ++lane) {
    EXPECT_EQ(client.Invoke({.request = bytes, .timeout = 1ms, .memory = &memory}).status.code(),
              Code::kTimeout);
  }
  rig.cluster()->Throttle("client", "server", 0);
  EXPECT_GT(engine.counters()["rpc_calls_handed_over"], 0U);
  ExpectHeldCallsToSucceed();
}

TEST_P(SimulatedNeighbours, AResponseThatWasPlacedAsItsLaneEndedIsFound) {
  calls.push_back(
      Track(client, {.method = EchoServer::kHold, .request = bytes, .timeout = kPatience}));
  ASSERT_TRUE(rig.RunUntil([&] { return !server.held.empty(); }));
  // At each moment of its way.
  for (Duration delay = 0us; delay < 20us; delay += 1us) {
    const Bytes response = Bytes(pool.bytes).subspan(delay / 1us, 100'000);
    const std::string expected(response.text());
    bool released = false;
    ASSERT_TRUE(
        server.held.back().Gather(pool.memory, {&response, 1}, [&] { released = true; }).ok());
    rig.RunFor(delay);
    for (Engine* side : {&engine, &server.engine})
      ASSERT_TRUE(side->AdvanceEpoch(2 + delay / 1us).ok());
    EXPECT_EQ(Finish(rig, calls.back()).data, expected) << calls.back()->status.message();
    EXPECT_TRUE(rig.RunUntil([&] { return released; }));
    calls.push_back(
        Track(client, {.method = EchoServer::kHold, .request = bytes, .timeout = kPatience}));
    ASSERT_TRUE(rig.RunUntil([&] { return server.held.size() == calls.size(); }));
  }
}

TEST_P(SimulatedNeighbours, OneThatKeepsBreakingItsLanesDisturbsTheOthersOnce) {
  Engine& flaky = rig.Start("flaky", {.faults = "completion-error every=4"});
  rpc::Client other = ReadyClient(rig, flaky, {.shards = {server.address}, .lanes = 1});
  const Duration began = engine.now();
  while (flaky.counters()["lanes_rebuilt"] < 200) (void)other.Invoke({});
  EXPECT_LE(engine.counters()["lanes_rebuilt"], 2U);
  // Beyond a burst, 40 a second.
  EXPECT_GT(engine.now() - began, 4s);
}

TEST_P(SimulatedNeighbours, PagesThatAreTakenBackUseUpNoRetriesOfAnotherBatch) {
  PoolAgent near(engine, Pattern(1 << 19, 4), {.retries = 0});
  const transfer::Segment whole = near.agent.Open(server.address, "pool").value();
  const std::array<uint32_t, 1> page{200};
  transfer::Exposure loan = pool.agent.Lend(pool.memory, 4096, page).value();
  const transfer::Segment lent = near.agent.Open(server.address, loan.name()).value();
  ASSERT_TRUE(Finish(rig, Move(near, lent, {{.bytes = 1}})).status.ok());
  rig.cluster()->Throttle("client", "server", 1'000'000);
  const auto batch = Move(near, whole, {{.bytes = 1 << 19}}, {.timeout = kPatience});
  rig.RunFor(10ms);
  Move(near, lent, {{.bytes = 4096}});
  loan = {};
  EXPECT_TRUE(Finish(rig, batch).status.ok()) << batch->report.status.message();
  EXPECT_GT(engine.counters()["transfer_slices_retried"], 0U);
  EXPECT_TRUE(pool.bytes.starts_with(near.bytes));
}

TEST_P(SimulatedNeighbours, ABatchSucceedsIfItsNotificationWasHandledAndItsPageIsGone) {
  transfer::Exposure loan = LendToNeighbour();
  pool.on_notification = [&] {
    EXPECT_TRUE(loan.TakeBack([] {}).ok());
    EXPECT_TRUE(server.engine.AdvanceEpoch(2).ok());
  };
  const auto batch = Move(neighbour, segment, {{.bytes = 4096}}, {.notify = "done"});
  rig.RunFor(1s);
  ASSERT_TRUE(neighbour.engine.AdvanceEpoch(2).ok());
  EXPECT_TRUE(Finish(rig, batch).status.ok()) << batch->report.status.message();
  EXPECT_EQ(pool.notifications.size(), 1U);
}

INSTANTIATE_TEST_SUITE_P(Device, SimulatedNeighbours, ::testing::ValuesIn(SimDevices()),
                         ParameterName);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(SimulatedNeighbours);

}  // namespace
}  // namespace fenceline::test
