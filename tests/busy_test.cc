// Busy is not dead, and slow is not broken.
#include <sys/mman.h>

#include "tests/support/messaging_pair.h"
#include "tests/support/transfer_pair.h"

namespace fenceline::test {
namespace {

using State = PeerStatus::State;

class Busy : public ::testing::TestWithParam<std::string> {
 protected:
  // A real device has to wait it out.
  const Duration timeout = GetParam().starts_with("sim:") ? Duration(3s) : 600ms;
  const EngineOptions options{.peer_timeout = timeout};
  Rig rig{GetParam()};
};

TEST_P(Busy, AServerOrAClientThatIsBusyIsNotLost) {
  EchoServer server(rig.Start("server", options));
  Engine& engine = rig.Start("client", options);
  rpc::Client client = ReadyClient(rig, engine, {.shards = {server.address}});
  const std::string large = Pattern(500'000, 1);
  for (Engine* busy : {&server.engine, &engine}) {
    const auto call = Track(client, {.request = large, .timeout = kPatience});
    rig.KeepBusy(*busy, timeout * 5 / 2);
    if (busy == &server.engine) {
      EXPECT_TRUE(rig.RunUntil([&] { return engine.peer(server.address).state == State::kBusy; }));
    }
    EXPECT_EQ(Finish(rig, call).data, large) << call->status.message();
  }
  EXPECT_TRUE(rig.RunUntil([&] { return engine.peer(server.address).state == State::kUp; }));
  for (Engine* side : {&server.engine, &engine}) {
    EXPECT_EQ(side->counters()["peers_lost"] + side->counters()["lanes_broken"], 0U);
  }
}

// When the client is back, all that it has of the server are heartbeats that greet nobody.
TEST_P(Busy, TwoSidesThatAreBusyInTurnAcrossAnEpochStayConnected) {
  for (const uint64_t servers_epoch : {1, 2}) {
    SCOPED_TRACE(servers_epoch == 1 ? "it was up" : "it was waiting for the server's epoch");
    EchoServer server(rig.Start("server", options));
    ASSERT_TRUE(server.engine.AdvanceEpoch(servers_epoch).ok());
    Engine& engine = rig.Start("client", options);
    rpc::Client client = rpc::Client::Connect(engine, {.shards = {server.address}}).value();
    const auto is = [&](State state) { return engine.peer(server.address).state == state; };
    ASSERT_TRUE(
        rig.RunUntil([&] { return is(servers_epoch == 1 ? State::kUp : State::kRefused); }));
    rig.RunFor(timeout / 10);

    rig.KeepBusy(engine, kPatience);
    rig.RunFor(timeout * 3 / 2);
    ASSERT_TRUE(server.engine.AdvanceEpoch(3).ok());
    rig.RunFor(timeout / 100);
    rig.KeepBusy(server.engine, timeout);
    ASSERT_TRUE(engine.AdvanceEpoch(3).ok());
    rig.Resume(engine);
    ASSERT_TRUE(rig.RunUntil([&] { return is(State::kUp) || is(State::kDown); }));
    EXPECT_TRUE(is(State::kUp)) << engine.peer(server.address).detail;
  }
}

TEST_P(Busy, ABatchWaitsForABusyTargetOnItsLane) {
  PoolAgent far(rig.Start("far", options), std::string(1 << 20, 'x'));
  PoolAgent near(rig.Start("near", options), Pattern(1 << 20, 2), {.retries = 0});
  const transfer::Segment pool = near.agent.Open(far.address, "pool").value();
  ASSERT_TRUE(Finish(rig, Move(near, pool, {{.bytes = 1}})).status.ok());
  rig.KeepBusy(far.engine, timeout * 5 / 2);
  const transfer::Report report =
      Finish(rig, Move(near, pool, {{.bytes = 1 << 20}}, {.timeout = kPatience, .notify = "done"}));
  EXPECT_TRUE(report.status.ok()) << report.status.message();
  EXPECT_EQ(far.bytes, near.bytes);
  EXPECT_EQ(near.engine.counters()["lanes_broken"], 0U);
}

TEST_P(Busy, AServerThatIsBusyWhenItIsDialledIsNotTakenForDead) {
  EchoServer server(rig.Start("server", options));
  rig.KeepBusy(server.engine, timeout * 5 / 2);
  EngineOptions hasty = options;
  hasty.fail_fast = true;
  rpc::Client client =
      rpc::Client::Connect(rig.Start("client", hasty), {.shards = {server.address}}).value();
  const Tracked call = Finish(rig, Track(client, {.timeout = kPatience}));
  EXPECT_TRUE(call.status.ok()) << call.status.message();
}

TEST_P(Busy, AClientThatPollsLessOftenThanThePeerTimeoutGetsThrough) {
  const EngineOptions hasty{.peer_timeout = timeout / 3};
  EchoServer server(rig.Start("server", hasty));
  Engine& engine = rig.Start("client", hasty);
  rpc::Client client =
      rpc::Client::Connect(engine, {.shards = {server.address}, .lanes = 1}).value();
  const auto call = Track(client, {.timeout = kForever});
  for (int polls = 0; polls < 100 && call->answers == 0; ++polls) {
    rig.KeepBusy(engine, 1h);
    engine.Poll();
    rig.RunFor(hasty.peer_timeout * 5 / 4);
  }
  rig.Resume(engine);
  EXPECT_EQ(call->answers, 1);
  EXPECT_TRUE(call->status.ok()) << call->status.message();
}

INSTANTIATE_TEST_SUITE_P(Device, Busy, ::testing::ValuesIn(AllDevices()), ParameterName);

TEST(BusyPeer, OneThatStopsWhileItIsBusyIsLostWithinTheTimeout) {
  Rig rig("sim:tcp");
  EchoServer server(rig.Start("server"));
  Engine& engine = rig.Start("client");
  const rpc::Client client = ReadyClient(rig, engine, {.shards = {server.address}});
  rig.KeepBusy(server.engine, 1h);
  rig.RunFor(1min);
  EXPECT_EQ(rig.Count(engine, Event::Kind::kPeerLost), 0U);
  rig.Pause(server.engine);
  rig.RunFor(3001ms);
  EXPECT_EQ(rig.Count(engine, Event::Kind::kPeerLost), 1U);
}

TEST(BusyPeer, AJobThatIsSuspendedAsAWholeLosesNobody) {
  Rig rig("sim:tcp");
  EchoServer server(rig.Start("server"));
  Engine& engine = rig.Start("client");
  rpc::Client client = ReadyClient(rig, engine, {.shards = {server.address}});
  const auto call = Track(client, {.method = EchoServer::kHold, .timeout = kForever});
  rig.RunFor(1s);
  rig.Pause(engine);
  rig.Pause(server.engine);
  rig.RunFor(1min);
  rig.Resume(engine);
  rig.RunFor(50ms);
  rig.Resume(server.engine);
  rig.RunFor(1s);
  EXPECT_TRUE(server.held.front().Reply().ok());
  EXPECT_TRUE(Finish(rig, call).status.ok()) << call->status.message();
}

TEST(BusyPeer, AConnectionWaitsForItsNextLaneForAsLongAsItsPeerIsBusy) {
  Rig rig("sim:rc");
  Acceptor far(rig.Start("far"), {});
  Engine& near = rig.Start("near");
  Heard end;
  end.connection = messaging::Connection::Connect(near, far.address, end.Handlers()).value();
  ASSERT_TRUE(rig.RunUntil([&] { return end.established > 0; }));
  rig.KeepBusy(near, 1min);
  ASSERT_TRUE(far.engine.AdvanceEpoch(2).ok());
  ASSERT_TRUE(far.ends[0].connection.Send({.data = "still here"}).ok());
  rig.RunFor(1min);
  ASSERT_TRUE(near.AdvanceEpoch(2).ok());
  EXPECT_TRUE(rig.RunUntil([&] { return !end.texts.empty(); }));
  EXPECT_FALSE(far.ends[0].closed);
  EXPECT_THAT(end.gaps, ::testing::IsEmpty());
}

class Slow : public ::testing::TestWithParam<std::string> {
 protected:
  // Returns the engine that has read.
  Engine& ExpectASlowReadToSucceed(size_t bytes, uint64_t rate, const sim::Hardware& hardware) {
    PoolAgent far(rig.Start("far", {}, hardware), Pattern(bytes, 3));
    PoolAgent near(rig.Start("near", {}, hardware), std::string(bytes, 'x'));
    rig.cluster()->Throttle("far", "near", rate);
    const transfer::Segment pool = near.agent.Open(far.address, "pool").value();
    const auto batch =
        Move(near, pool, {{.bytes = bytes}}, {.op = transfer::Op::kRead, .timeout = 10min});
    EXPECT_TRUE(rig.RunUntil([&] { return batch->answers > 0; }, 11min));
    EXPECT_TRUE(batch->report.status.ok()) << batch->report.status.message();
    EXPECT_EQ(near.bytes, far.bytes);
    return near.engine;
  }

  Rig rig{GetParam()};
};

TEST_P(Slow, ALinkOnWhichOneSliceOutlastsEveryLimitIsNotGivenUp) {
  Engine& near = ExpectASlowReadToSucceed(3 << 20, 100'000, {});
  // A NIC does not show that bytes move, so there the limit has to grow first.
  const bool shows_bytes = GetParam() == "sim:tcp" || GetParam().ends_with("shm");
  EXPECT_LE(near.counters()["lanes_broken"], shows_bytes ? 0U : 3U);
}

TEST_P(Slow, ALinkOfManyRailsDoesNotUseUpTheRetries) {
  ExpectASlowReadToSucceed(200'000, 20'000, {.rails = 8});
}

TEST_P(Slow, MemoryComesBackFromALinkThatErrsWhileItsPeerIsBusy) {
  EchoServer server(rig.Start("far"));
  const PoolAgent far(server.engine, Pattern(100'000, 3));
  PoolAgent near(rig.Start("near", {.faults = "completion-error at=1s; completion-error at=1s"}),
                 std::string(100'000, 'x'));
  rpc::Client client = ReadyClient(rig, near.engine, {.shards = {server.address}});
  const transfer::Segment pool = near.agent.Open(server.address, "pool").value();
  ASSERT_TRUE(Finish(rig, Move(near, pool, {{.bytes = 1}})).status.ok());
  rig.KeepBusy(server.engine, 1h);
  rig.RunFor(2s);
  const auto batch = Move(near, pool, {{.bytes = 100'000}}, {.timeout = 1s});
  const auto call = Track(client, {.request = near.bytes, .timeout = 1s, .memory = &near.memory});
  rig.RunFor(5s);
  EXPECT_EQ(call->releases, 1);
  EXPECT_EQ(batch->answers, 1);
  EXPECT_EQ(near.engine.counters()["faults_injected"], 2U);
}

TEST_P(Slow, ANameThatTakesLongerThanThePeerTimeoutIsReached) {
  EchoServer server(rig.Start("server"));
  Engine& engine = rig.Start("client");
  rig.cluster()->SetLookupTime(engine, 10s);
  rpc::Client client = rpc::Client::Connect(engine, {.shards = {server.address}}).value();
  EXPECT_THAT(client.Invoke({.timeout = 1s}).status.message(), HasSubstr("the look-up of"));
  EXPECT_TRUE(client.Invoke({.timeout = 10s}).status.ok());
}

// Each client keeps one call in flight, and notes the longest that any has taken.
class Callers {
 public:
  Callers(Rig& rig, const std::string& address, int count, const sim::Hardware& hardware) {
    for (int index = 0; index < count; ++index) {
      Engine& engine = *engines.emplace_back(&rig.Start(std::to_string(index), {}, hardware));
      Call(engine,
           clients_.emplace_back(ReadyClient(
               rig, engine,
               {.shards = {address}, .lanes = 1, .request_bytes = 64, .response_bytes = 64})));
    }
  }

  std::vector<Engine*> engines;
  Duration longest{};
  int failures = 0;

 private:
  void Call(Engine& engine, rpc::Client& client) {
    const auto on_response = [&, began = engine.now()](const rpc::Response& response) {
      if (response.status.code() == Code::kCancelled) return;
      failures += response.status.ok() ? 0 : 1;
      longest = std::max(longest, engine.now() - began);
      engine.After(50ms, [&, alive = std::weak_ptr(alive_)] {
        if (!alive.expired()) Call(engine, client);
      });
    };
    (void)client.Start({}, on_response);
  }

  std::deque<rpc::Client> clients_;
  std::shared_ptr<int> alive_ = std::make_shared<int>();
};

constexpr sim::Hardware kSlowCard{
    .rails = 8, .command_time = 500us, .pin_time_per_gigabyte = 100ms};

TEST_P(Slow, Registering64GigabytesStallsNoCall) {
  constexpr size_t kBytes = size_t{64} << 30;
  void* pool = mmap(nullptr, kBytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(pool, MAP_FAILED);
  EchoServer server(rig.Start("server", {}, kSlowCard));
  const Runner runner(server.engine);
  const Callers callers(rig, server.address, 3, kSlowCard);
  const Duration began = server.engine.now();
  EXPECT_TRUE(server.engine.Register(pool, kBytes).ok());
  EXPECT_GT(server.engine.now() - began, 12s);
  EXPECT_LT(callers.longest, 1ms);
  EXPECT_EQ(callers.failures + server.engine.counters()["peers_lost"], 0U);
  munmap(pool, kBytes);
}

TEST_P(Slow, RaisingTheEpochWith200PeersLosesNoneAndStallsNoCall) {
  EchoServer server(rig.Start("server", {}, kSlowCard));
  const Callers callers(rig, server.address, 200, kSlowCard);
  ASSERT_TRUE(server.engine.AdvanceEpoch(2).ok());
  for (Engine* engine : callers.engines) {
    ASSERT_TRUE(engine->AdvanceEpoch(2).ok());
    rig.RunFor(100us);
  }
  rig.RunFor(1s);
  EXPECT_LT(callers.longest, 50ms);
  EXPECT_EQ(callers.failures + server.engine.counters()["peers_lost"], 0U);
  EXPECT_EQ(server.engine.counters()["peers_connected"], 200U);
}

INSTANTIATE_TEST_SUITE_P(Device, Slow, ::testing::ValuesIn(SimDevices()), ParameterName);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Slow);

}  // namespace
}  // namespace fenceline::test
