// What must happen by itself and within a bound, in virtual time. Chaos cannot see these: it waits
// for long enough that a slower way, such as the loss of the peer, hides them.
#include "tests/support/messaging_pair.h"

namespace fenceline::test {
namespace {

class Bounds : public ::testing::TestWithParam<std::string> {
 protected:
  rpc::Client Connect(Engine& from) {
    return ReadyClient(rig, from, {.shards = {echo.address}, .lanes = 1});
  }

  Rig rig{GetParam()};
  EchoServer echo{rig.Start("server")};
  Engine& engine = rig.Start("client");
};

TEST_P(Bounds, AnIdlePairLosesNothingAndWhoeverLeavesHasLostNoPeer) {
  rpc::Client client = Connect(engine);
  Engine& hasty = rig.Start("hasty", {.peer_timeout = 500ms});
  const rpc::Client other = Connect(hasty);
  rig.RunFor(20s);
  for (Engine* side : {&engine, &hasty, &echo.engine})
    EXPECT_EQ(side->counters().at("peers_lost"), 0U);
  client = {};
  rig.RunFor(1s);
  EXPECT_EQ(engine.counters().at("peers_lost"), 0U);
  client = Connect(engine);
  const uint64_t lost = echo.engine.counters().at("peers_lost");
  echo.engine.Close();
  EXPECT_EQ(echo.engine.counters().at("peers_lost"), lost);
}

TEST_P(Bounds, ALentRequestComesBackLongBeforeItsStalledServerIsLost) {
  rpc::Client client = Connect(engine);
  std::string request(100'000, 'a');
  const Memory memory = engine.Register(request.data(), request.size()).value();
  rig.Pause(echo.engine);
  rig.cluster()->Cut("server", "client");
  const auto call = Track(client, {.request = request, .timeout = 1ms, .memory = &memory});
  EXPECT_TRUE(rig.RunUntil([&] { return call->releases == 1; }, 500ms));
}

TEST_P(Bounds, ADeadPeersMemoryComesBackThoughAnothersCallNeverEnds) {
  rpc::Client patient = Connect(engine);
  Track(patient, {.method = EchoServer::kHold, .timeout = kForever});
  Engine& doomed = rig.Start("doomed");
  const rpc::Client other = Connect(doomed);
  rig.RunFor(1ms);
  rig.cluster()->Crash(doomed);
  rig.RunFor(1500ms);
  EXPECT_GT(rig.Count(echo.engine, Event::Kind::kLaneFenced), 0U);
  EXPECT_EQ(echo.engine.counters().at("quarantined_bytes"), 0U);
}

TEST_P(Bounds, CreditFlowsBackWhileItsLastMessageHasNotCompleted) {
  Acceptor far(rig.Start("far", {.faults = "reorder every=2 for=2ms"}), {});
  const messaging::Options options{.buffers = 64, .buffer_bytes = 3000};
  auto connection = messaging::Connection::Connect(engine, far.address, {}, options).value();
  ASSERT_TRUE(rig.RunUntil([&] { return !far.ends.empty(); }));
  // Paused, it has nothing to say, so credit travels in messages of its own.
  far.ends[0].connection.Pause();
  for (uint64_t tag = 0; tag < 60; ++tag) {
    ASSERT_TRUE(connection.Send({.tag = tag, .data = Pattern(2900, tag)}).ok());
  }
  rig.RunFor(100ms);
  far.ends[0].connection.Resume();
  EXPECT_TRUE(rig.RunUntil([&] { return far.ends[0].tags == Counting(60); }, 1s));
}

TEST_P(Bounds, AHandlerThatDestroysItsServerIsFreedThoughARequestIsHeld) {
  const auto captured = std::make_shared<int>();
  rpc::Server server;
  rpc::Request held;
  server =
      rpc::Server::Start(echo.engine, {.service = "brief"}, [&, captured](rpc::Request request) {
        held = std::move(request);
        server = {};
      }).value();
  rpc::Client client = ReadyClient(rig, engine, {.shards = {echo.address}, .service = "brief"});
  EXPECT_EQ(Finish(rig, Track(client, {})).outcome, rpc::Outcome::kUnknown);
  EXPECT_EQ(captured.use_count(), 1);
}

INSTANTIATE_TEST_SUITE_P(Device, Bounds, ::testing::ValuesIn(SimDevices()), ParameterName);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Bounds);

}  // namespace
}  // namespace fenceline::test
