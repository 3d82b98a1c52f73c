// Seeing inside an engine: its state, and the metrics of its peers and rails.
#include <list>

#include "tests/support/command.h"
#include "tests/support/transfer_pair.h"

namespace fenceline::test {
namespace {

std::string Waiting(const Engine& engine) {
  const std::optional<EngineState::Operation> oldest = EngineState::Of(engine).oldest;
  return oldest ? oldest->kind + ": " + oldest->waiting_for : "nothing";
}

TEST(State, ACallSaysWhatItWaitsForAtEachStep) {
  Rig rig("sim:rc");
  Engine& server = rig.Start("server");
  Engine& engine = rig.Start("client");
  const std::string address = "127.0.0.1:7000";
  rpc::Client client =
      rpc::Client::Connect(engine, {.shards = {address}, .lanes = 1, .slots_per_lane = 1}).value();
  EXPECT_EQ(Waiting(engine), "nothing");
  const auto first = Track(client, {.method = EchoServer::kHold, .timeout = 1min});
  rig.RunFor(1s);
  EXPECT_THAT(Waiting(engine), HasSubstr("call: a lane: "));
  EXPECT_EQ(EngineState::Of(engine).peers.at(0).status.state, PeerStatus::State::kDown);
  EXPECT_TRUE(Metrics::Of(engine).peers.at(address).is_down);

  EchoServer echo(server, address);
  const auto second = Track(client, {.timeout = 1min});
  rig.RunFor(2s);
  const EngineState state = EngineState::Of(engine);
  EXPECT_EQ(Waiting(engine), "call: the server's answer");
  EXPECT_EQ(state.oldest->peer, address);
  EXPECT_NEAR(std::chrono::duration<double>(state.oldest->age).count(), 3, 0.01);
  EXPECT_EQ(Waiting(server), "request: the handler's answer");
  EXPECT_FALSE(Metrics::Of(engine).peers.at(address).is_down);
  const EngineState theirs = EngineState::Of(server);
  EXPECT_EQ(state.peers.at(0).status.incarnation, theirs.incarnation);
  for (const EngineState::Lane& lane : {state.lanes.at(0), theirs.lanes.at(0)}) {
    EXPECT_EQ(std::tuple(lane.service, lane.state, lane.generation),
              std::tuple("rpc", "ready", state.lanes.at(0).generation));
  }
  rig.KeepBusy(server, 10s);
  rig.RunFor(5s);
  EXPECT_THAT(Waiting(engine), HasSubstr("loop"));
  rig.RunFor(6s);
  ASSERT_TRUE(echo.held.front().Reply().ok());
  Finish(rig, second);
  EXPECT_EQ(Waiting(engine), "nothing");
  engine.Close();
  EXPECT_TRUE(EngineState::Of(engine).lanes.empty());
}

TEST(State, ALoanAndItsTakeBackAreShownWithTheLaneThatHoldsThem) {
  Rig rig("sim:rc");
  PoolAgent target(rig.Start("target"), std::string(8000, ' '));
  PoolAgent source(rig.Start("source"), Pattern(8000, 1));
  const transfer::Segment missing = source.agent.Open(target.address, "missing").value();
  const auto stuck = Move(source, missing, {{.bytes = 10}}, {.timeout = 2s});
  rig.RunFor(1s);
  EXPECT_THAT(Waiting(source.engine), HasSubstr("batch: the segment: the peer has not exposed"));
  EXPECT_EQ(EngineState::Of(source.engine).leases.at(1).kind, "batch");
  Finish(rig, stuck);

  const transfer::Segment segment = source.agent.Open(target.address, "pool").value();
  ASSERT_TRUE(Finish(rig, Move(source, segment, {{.bytes = 10}})).status.ok());
  EngineState state = EngineState::Of(target.engine);
  EXPECT_EQ(std::tuple(state.leases.at(0).kind, state.leases.at(0).state, state.leases.at(0).lanes),
            std::tuple("exposure", "lent", std::vector{state.lanes.at(0).id}));
  EXPECT_EQ(state.leases.at(0).address, reinterpret_cast<uintptr_t>(target.bytes.data()));
  EXPECT_FALSE(state.oldest);

  rig.Pause(source.engine);
  bool is_safe = false;
  ASSERT_TRUE(target.exposure.TakeBack([&] { is_safe = true; }).ok());
  rig.RunFor(50ms);
  state = EngineState::Of(target.engine);
  EXPECT_EQ(state.leases.at(0).state, "asking");
  EXPECT_THAT(Waiting(target.engine), HasSubstr("take-back: the peer to confirm"));
  EXPECT_LT(state.oldest->age, 60ms);
  EXPECT_EQ(Json::parse(ToJson(state)).at("leases").at(0).at("state"), "asking");
  ASSERT_TRUE(rig.RunUntil([&] { return is_safe; }));
  EXPECT_TRUE(EngineState::Of(target.engine).leases.empty());
  rig.Resume(source.engine);
}

TEST(State, SoDoNotificationsMessagesAndStreams) {
  Rig rig("sim:rc");
  Engine& far = rig.Start("far");
  std::optional<transfer::Receipt> receipt;
  PoolAgent target(far, "  ");
  transfer::Agent deferring =
      transfer::Agent::Start(far,
                             {.service = "defers",
                              .on_notification = [&](const auto& news) { receipt = news.Defer(); }})
          .value();
  const transfer::Exposure exposure = deferring.Expose("pool", target.memory).value();
  PoolAgent source(rig.Start("source"), "xx", {.service = "defers"});
  const transfer::Segment segment = source.agent.Open(target.address, "pool").value();
  Move(source, segment, {{.bytes = 1}}, {.notify = "done"});
  rig.RunFor(100ms);
  EXPECT_EQ(Waiting(source.engine), "batch: the peer's handler of its notification");

  Engine& talker = rig.Start("talker");
  messaging::Connection connection =
      messaging::Connection::Connect(talker, target.address, {}, {}).value();
  ASSERT_TRUE(connection.Send({.data = "hello"}).ok());
  rig.RunFor(100ms);
  EXPECT_THAT(Waiting(talker), HasSubstr("message: a lane: "));

  std::optional<stream::Incoming> unanswered;
  const stream::Receiver receiver =
      stream::Receiver::Start(far, {}, [&](stream::Incoming incoming) {
        unanswered = std::move(incoming);
      }).value();
  Engine& writing = rig.Start("writing");
  stream::Source streams = stream::Source::Connect(writing, target.address).value();
  stream::Writer writer = streams.Open("weights").value();
  ASSERT_TRUE(writer.Append("bytes").ok());
  rig.RunFor(100ms);
  EXPECT_EQ(Waiting(writing), "stream: the receiver to accept 'weights'");
}

TEST(PeerMetrics, TheTargetCountsWhatItsPeersWriteAndRead) {
  for (const std::string& device : Words{"sim:rc", "sim:srd", "tcp"}) {
    SCOPED_TRACE(device);
    Rig rig(device);
    PoolAgent target(rig.Start("target"), std::string(8000, ' '));
    const auto counter = [&](const char* name) { return target.engine.counters().at(name); };
    Engine& engine = rig.Start("source");
    std::optional<PoolAgent> source(std::in_place, engine, Pattern(8000, 1));
    const transfer::Segment segment = source->agent.Open(target.address, "pool").value();
    Finish(rig, Move(*source, segment, {{.bytes = 5000}}, {.notify = "done"}));
    EXPECT_EQ(counter("transfer_target_written_bytes"), 5000U);
    EXPECT_EQ(counter("transfer_target_notifications"), 1U);
    Finish(rig, Move(*source, segment, {{.bytes = 300}}, {.op = transfer::Op::kRead}));
    EXPECT_TRUE(rig.RunUntil([&] { return counter("transfer_target_read_bytes") == 300; }));
    Finish(rig, Move(*source, segment, {{.bytes = 20}}));
    source.reset();
    EXPECT_TRUE(rig.RunUntil([&] { return counter("lanes_open") == 0; }));

    const Metrics theirs = Metrics::Of(target.engine);
    EXPECT_EQ(theirs.counters.at("transfer_target_written_bytes"), 5020U);
    EXPECT_EQ(theirs.counters.at("transfer_target_bindings"), 1U);
    EXPECT_EQ(theirs.gauges.at("transfer_exposures"), 1U);
    const TrafficMetrics ours = Metrics::Of(engine).peers.at(target.address);
    EXPECT_EQ(std::tuple(ours.sent_bytes, ours.received_bytes, ours.errors),
              std::tuple(5020U, 300U, 0U));
    for (const TrafficMetrics& traffic : {theirs.peers.begin()->second, theirs.rails.at(0)})
      EXPECT_EQ(std::pair(traffic.sent_bytes, traffic.received_bytes), std::pair(300UL, 5020UL));
  }
}

TEST(PeerMetrics, ThePeerAndTheRailInTroubleStandOut) {
  Rig rig("sim:rc");
  const internal::SimHardware hardware{.rails = 2, .command_time = 1ms};
  PoolAgent good(rig.Start("good", {}, hardware), std::string(8000, ' '));
  PoolAgent bad(rig.Start("bad", {}, hardware), std::string(8000, ' '));
  PoolAgent source(rig.Start("source", {.faults = "link-down peer=2 rail=2 after=30"}, hardware),
                   Pattern(8000, 1), {.slice_bytes = 500});
  for (const PoolAgent* target : {&good, &bad}) {
    const transfer::Segment segment = source.agent.Open(target->address, "pool").value();
    for (int i = 0; i < 20; ++i) {
      ASSERT_TRUE(Finish(rig, Move(source, segment, {{.bytes = 8000}})).status.ok());
      rig.RunFor(10ms);
    }
  }
  rig.RunFor(1s);
  // Also what the broken lane had moved.
  EXPECT_EQ(bad.engine.counters().at("transfer_target_written_bytes"), 20 * 8000U);
  const Metrics metrics = Metrics::Of(source.engine);
  for (const TrafficMetrics& fine : {metrics.peers.at(good.address), metrics.rails.at(0)})
    EXPECT_EQ(std::tuple(fine.errors, fine.rebuilds, fine.quarantine), std::tuple(0U, 0U, 0s));
  for (const TrafficMetrics& troubled : {metrics.peers.at(bad.address), metrics.rails.at(1)}) {
    EXPECT_EQ(std::pair(troubled.errors, troubled.rebuilds), std::pair(1UL, 1UL));
    EXPECT_GE(troubled.quarantine, 1ms);
    EXPECT_EQ(troubled.lanes_ready, 2U);
  }
  EXPECT_EQ(metrics.rails[0].sent_bytes + metrics.rails[1].sent_bytes, 2 * 20 * 8000U);
}

TEST(PeerMetrics, TheirNumberIsBoundedAndNoByteIsLostToTheRails) {
  Rig rig("sim:rc");
  EchoServer echo(rig.Start("server", {.max_peer_metrics = 3}));
  std::list<rpc::Client> clients;
  const auto call = [&](int number, size_t bytes) {
    clients.push_back(
        ReadyClient(rig, rig.Start("client" + std::to_string(number)), {.shards = {echo.address}}));
    Finish(rig, Track(clients.back(), {.request = Pattern(bytes, 1)}));
  };
  for (int number = 0; number < 5; ++number) call(number, 10);
  Metrics metrics = Metrics::Of(echo.engine);
  EXPECT_EQ(metrics.peers.size(), 4U);
  EXPECT_EQ(metrics.peers.at("other").received_bytes, 20U);

  // The one that has gone makes room.
  clients.pop_front();
  ASSERT_TRUE(rig.RunUntil([&] { return EngineState::Of(echo.engine).peers.size() == 4; }));
  call(5, 777);
  metrics = Metrics::Of(echo.engine);
  EXPECT_EQ(metrics.peers.size(), 4U);
  EXPECT_EQ(std::ranges::count_if(metrics.peers,
                                  [](auto& peer) { return peer.second.sent_bytes == 777; }),
            1);
  EXPECT_EQ(metrics.rails.at(0).received_bytes, 827U);

  metrics.labels["peer"] = "the user's";
  metrics.peers["\"\xff\n"] = {};
  const std::string text = ToPrometheus(metrics).value();
  EXPECT_THAT(text, HasSubstr(R"(_total{fenceline_peer="other",peer="the user's"} 20)"));
  Succeeded(Process({"/bin/sh", "-c", "/usr/bin/promtool check metrics <\"$0\"",
                     TemporaryFile("metrics", text)})
                .Wait());
  EXPECT_THAT(Open("sim", {.max_peer_metrics = 1 << 20}).status().message(), HasSubstr("65536"));
}

}  // namespace
}  // namespace fenceline::test
