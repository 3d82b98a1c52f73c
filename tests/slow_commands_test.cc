// What goes on while the device is registering memory, making a key or opening a link.
#include "tests/support/messaging_pair.h"
#include "tests/support/transfer_pair.h"

namespace fenceline::test {
namespace {

class SlowCommands : public ::testing::TestWithParam<std::string> {
 protected:
  static internal::SimHardware Slow(Duration command, Duration gigabyte = {}) {
    internal::SimHardware hardware;
    hardware.command_time = command;
    hardware.pin_time_per_gigabyte = gigabyte;
    return hardware;
  }

  Rig rig{GetParam()};
};

TEST_P(SlowCommands, ARegistrationThatOutlastsThePeerTimeoutLosesNoPeerAndStallsNoWrite) {
  Engine& engine = rig.Start("target", {}, Slow(0s, 1000s));
  const PoolAgent to(engine, std::string(64, '.'));
  PoolAgent from(rig.Start("initiator"), Pattern(64, 1));
  const transfer::Segment pool = from.agent.Open(to.address, "pool").value();
  ASSERT_TRUE(Finish(rig, Move(from, pool, {{0, 0, 1}})).status.ok());
  std::shared_ptr<Moved> meanwhile;
  from.engine.After(5s, [&] { meanwhile = Move(from, pool, {{0, 0, 64}}, {.timeout = 1ms}); });

  std::string large(10'000'000, '.');
  const Duration began = engine.now();
  const Memory memory = engine.Register(large.data(), large.size()).value();
  EXPECT_GE(engine.now() - began, 10s);
  ASSERT_NE(meanwhile, nullptr);
  EXPECT_EQ(meanwhile->answers, 1);
  EXPECT_EQ(meanwhile->report.status.message(), "");
  EXPECT_EQ(from.engine.counters().at("peers_lost") + engine.counters().at("peers_lost"), 0U);
}

TEST_P(SlowCommands, ClosingAnEngineAtAnyMomentOfAnOpeningFreesEverything) {
  const EchoServer server(rig.Start("server", {}, Slow(1ms)));
  for (Duration wait = 0us; wait < 10ms; wait += 250us) {
    Engine& engine = rig.Start("client", {.faults = ""}, Slow(1ms));
    rpc::Client client = rpc::Client::Connect(engine, {.shards = {server.address}}).value();
    const auto call = Track(client, {.request = "hello"});
    rig.RunFor(wait);
    engine.Close();
    EXPECT_EQ(call->answers, 1);
    EXPECT_EQ(call->releases, 1);
    EXPECT_EQ(engine.counters().at("registered_bytes") + engine.counters().at("quarantined_bytes"),
              0U);
  }
  rig.RunFor(1s);
  EXPECT_EQ(
      server.engine.counters().at("lanes_open") + server.engine.counters().at("registered_bytes"),
      0U);
}

TEST_P(SlowCommands, ClosingWaitsForFencesThatTogetherOutlastThePeerTimeout) {
  const EchoServer server(rig.Start("server"));
  Engine& engine = rig.Start("client", {}, Slow(500ms));
  std::vector<rpc::Client> clients(40);
  for (rpc::Client& client : clients)
    client = ReadyClient(rig, engine, {.shards = {server.address}, .lanes = 1});
  engine.Close();
  EXPECT_EQ(engine.counters().at("quarantined_bytes"), 0U);
}

// Engines in virtual time share a thread, so one that sleeps in Close() stands still during
// another's callback, as if its process were stopped.
TEST_P(SlowCommands, ClosingDoesNotCountTheTimeInWhichItsLoopStoodStill) {
  const EchoServer server(rig.Start("server"));
  Engine& bystander = rig.Start("bystander");
  Engine& engine = rig.Start("client", {}, Slow(200ms));
  const rpc::Client client = ReadyClient(rig, engine, {.shards = {server.address}, .lanes = 1});
  bystander.After(1us, [&] { rig.RunFor(10s); });
  const Duration began = engine.now();
  engine.Close();
  EXPECT_GE(engine.now() - began, 10s);
  EXPECT_EQ(engine.counters().at("quarantined_bytes") + engine.counters().at("registered_bytes"),
            0U);
}

// The lane ends while the receiver waits for a key. That is not a lack of memory.
TEST_P(SlowCommands, AnInterruptedGrantDoesNotEndAConnectionLater) {
  const messaging::Options options{.send_timeout = 1s};
  Engine& near = rig.Start("near", {}, Slow(10ms));
  std::optional<Acceptor> far(std::in_place, rig.Start("far"), options);
  const std::string address = far->address;
  Heard end;
  end.connection = messaging::Connection::Connect(near, address, end.Handlers(), options).value();
  ASSERT_TRUE(rig.RunUntil([&] { return end.established == 1 && !far->ends.empty(); }));
  ASSERT_TRUE(far->ends.front().connection.Send({.data = Pattern(10'000, 1)}).ok());
  rig.RunFor(1ms);
  rig.cluster()->Crash(far->engine);
  const Acceptor successor(rig.Start("far"), options, address);

  rig.RunFor(8s);
  EXPECT_EQ(end.connection.Send({.tag = 7}).message(), "");
  rig.RunFor(1s);
  ASSERT_EQ(successor.ends.size(), 1U);
  EXPECT_THAT(successor.ends.front().tags, ::testing::ElementsAre(7));
}

TEST_P(SlowCommands, LinksThatFailToOpenBackOffAlsoAtTheCapOnLinks) {
  const PoolAgent to(rig.Start("target"), std::string(64, '.'));
  internal::SimHardware two_rails;
  two_rails.rails = 2;
  Engine& engine = rig.Start("initiator", {.faults = "port-down at=0s for=1s"}, two_rails);
  PoolAgent from(engine, Pattern(64, 1), {.max_links = 1});
  const transfer::Segment pool = from.agent.Open(to.address, "pool").value();
  EXPECT_EQ(Finish(rig, Move(from, pool, {{0, 0, 64}})).status.message(), "");
  EXPECT_LT(engine.counters().at("fences_by_drain") + engine.counters().at("fences_by_device"),
            100U);
}

INSTANTIATE_TEST_SUITE_P(Device, SlowCommands, ::testing::ValuesIn(SimDevices()), ParameterName);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(SlowCommands);

}  // namespace
}  // namespace fenceline::test
