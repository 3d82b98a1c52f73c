// Who may connect, what the others are told, and how lanes come back.
#include "fault/control_decorator.h"
#include "tests/support/rig.h"
#include "transport/core/frames.h"
#include "transport/core/lane_keeper.h"

namespace fenceline::test {
namespace {

using Kind = Event::Kind;

class Handshake : public ::testing::TestWithParam<std::string> {
 protected:
  // What a call from `engine` is told. It must be a refusal, and come long before the deadline.
  std::string Refusal(Engine& engine, const rpc::ClientOptions& options) {
    rpc::Client client = rpc::Client::Connect(engine, options).value();
    const Tracked call = Finish(rig, Track(client, {.timeout = kForever}));
    EXPECT_EQ(call.status.code(), Code::kRefused);
    EXPECT_EQ(call.outcome, rpc::Outcome::kNotRun);
    return call.status.message();
  }

  std::string Refusal(const EngineOptions& client, const EngineOptions& server) {
    const EchoServer echo(rig.Start("server", server));
    std::string message = Refusal(rig.Start("client", client), {.shards = {echo.address}});
    EXPECT_EQ(echo.engine.counters().at("registered_bytes"), 0U);
    return message;
  }

  std::string Echo(rpc::Client& client, const char* text) {
    const Tracked call = Finish(rig, Track(client, {.request = text, .timeout = kPatience}));
    return call.status.ok() ? call.data : call.status.message();
  }

  Rig rig{GetParam()};
};

TEST_P(Handshake, AMismatchNamesTheField) {
  EXPECT_THAT(Refusal({.deployment = "blue"}, {.deployment = "green"}),
              HasSubstr("deployment differs: the client has 'blue' and the server has 'green'"));
  EXPECT_THAT(
      Refusal({.configuration = {{"a", "1"}, {"dim", "64"}}},
              {.configuration = {{"a", "1"}, {"dim", "128"}}}),
      HasSubstr("configuration key 'dim' differs: the client has '64' and the server has '128'"));
  EXPECT_THAT(Refusal({}, {.configuration = {{"dim", "128"}}}),
              HasSubstr("'dim' differs: the client has none"));
  EXPECT_THAT(Refusal({.secret = "sixteen bytes or more"}, {.secret = "sixteen other bytes"}),
              HasSubstr("secret differs"));
}

TEST_P(Handshake, AMismatchOfShardsOrSlotsNamesTheField) {
  const EchoServer echo(rig.Start("server"), "127.0.0.1:0",
                        {.max_request_bytes = 1000, .max_slot_memory_bytes = 1 << 20});
  Engine& engine = rig.Start("client");
  EXPECT_THAT(Refusal(engine, {.shards = {echo.address, echo.address}}),
              HasSubstr("shard 0 of 2, and it is shard 0 of 1"));
  EXPECT_THAT(Refusal(engine, {.shards = {echo.address}}), HasSubstr("max_request_bytes"));
  EXPECT_THAT(Refusal(engine, {.shards = {echo.address}, .request_bytes = 8}),
              HasSubstr("max_slot_memory_bytes"));
}

TEST_P(Handshake, AnOlderEpochIsRefusedAndToldSo) {
  const EchoServer echo(rig.Start("server", {.epoch = 5}));
  Engine& older = rig.Start("older", {.epoch = 4, .peer_timeout = 100ms});
  EXPECT_THAT(Refusal(older, {.shards = {echo.address}}),
              HasSubstr("client's epoch 4 is older than the server's epoch 5"));
  EXPECT_EQ(rig.Count(older, Kind::kSuperseded), 1U);
  EXPECT_EQ(rig.Count(echo.engine, Kind::kSuperseded), 0U);

  Engine& newer = rig.Start("newer", {.epoch = 6, .peer_timeout = 100ms});
  EXPECT_THAT(Refusal(newer, {.shards = {echo.address}}), HasSubstr("server's epoch 5 is older"));
  EXPECT_EQ(rig.Count(echo.engine, Kind::kSuperseded), 1U);
  EXPECT_EQ(rig.Count(newer, Kind::kSuperseded), 0U);
}

TEST_P(Handshake, ANewEpochFencesTheOldTermUntilItFollows) {
  EchoServer echo(rig.Start("server"));
  Engine& engine = rig.Start("client");
  rpc::Client client = ReadyClient(rig, engine, {.shards = {echo.address}});
  const auto call = Track(client, {.method = EchoServer::kHold, .timeout = kPatience});
  ASSERT_TRUE(rig.RunUntil([&] { return !echo.held.empty(); }));

  ASSERT_TRUE(echo.engine.AdvanceEpoch(2).ok());
  EXPECT_TRUE(echo.held.front().Reply("asked in the old term").ok());
  ASSERT_TRUE(rig.RunUntil([&] { return rig.Count(engine, Kind::kSuperseded) > 0; }));
  EXPECT_EQ(Finish(rig, Track(client, {.timeout = 100ms})).status.code(), Code::kRefused);
  EXPECT_EQ(call->answers, 0);

  ASSERT_TRUE(engine.AdvanceEpoch(2).ok());
  EXPECT_EQ(Finish(rig, call).data, "asked in the old term");
  EXPECT_EQ(Echo(client, "new term"), "new term");
  EXPECT_THAT(engine.AdvanceEpoch(1).message(), HasSubstr("epochs only rise"));
}

TEST_P(Handshake, TheFirstCallToAProcessThatCameBackAtTheSameAddressSucceeds) {
  std::optional<EchoServer> echo(std::in_place, rig.Start("server"));
  const std::string address = echo->address;
  Engine& engine = rig.Start("client");
  rpc::Client client = ReadyClient(rig, engine, {.shards = {address}});
  EXPECT_EQ(Echo(client, "before"), "before");
  if (rig.cluster() != nullptr) rig.cluster()->Crash(echo->engine);
  echo->engine.Close();
  ASSERT_TRUE(rig.RunUntil([&] { return rig.Count(engine, Kind::kPeerLost) == 1; }));

  echo.emplace(rig.Start("server"), address);
  EXPECT_EQ(Echo(client, "after"), "after");
  const std::vector<Event>& events = rig.events(engine);
  const auto back = std::ranges::find(events, Kind::kPeerBack, &Event::kind);
  ASSERT_NE(back, events.end());
  EXPECT_NE(back->incarnation, events.front().incarnation);
}

TEST_P(Handshake, ASilentPeerIsLostAndComesBackAsItself) {
  const EchoServer echo(rig.Start("server"));
  Engine& engine = rig.Start("client", {.peer_timeout = 1s});
  rpc::Client client = ReadyClient(rig, engine, {.shards = {echo.address}});
  rig.Pause(echo.engine);
  const Tracked call = Finish(rig, Track(client, {.timeout = kForever}));
  EXPECT_EQ(call.status.code(), Code::kInterrupted);
  ASSERT_TRUE(rig.RunUntil([&] { return rig.Count(engine, Kind::kPeerLost) == 1; }));
  rig.Resume(echo.engine);
  EXPECT_EQ(Echo(client, "again"), "again");
  EXPECT_EQ(rig.Count(engine, Kind::kPeerBack), 1U);
  EXPECT_TRUE(rig.RunUntil([&] { return rig.Count(echo.engine, Kind::kPeerBack) == 1; }));
}

TEST_P(Handshake, AClientThatDidNotDriveItsLoopLosesNoCall) {
  const EchoServer echo(rig.Start("server", {.peer_timeout = 1s}));
  Engine& engine = rig.Start("client", {.peer_timeout = 1s});
  rpc::Client client = ReadyClient(rig, engine, {.shards = {echo.address}});
  rig.Pause(engine);
  ASSERT_TRUE(rig.RunUntil([&] { return rig.Count(echo.engine, Kind::kPeerLost) == 1; }));
  rig.RunFor(10ms);
  rig.Resume(engine);
  EXPECT_EQ(Echo(client, "after a long think"), "after a long think");
}

INSTANTIATE_TEST_SUITE_P(Device, Handshake, ::testing::ValuesIn(AllDevices()), ParameterName);

// Passes each frame that an engine sends to `tamper`, which sends what it likes and when.
class Tamperer final : public internal::ControlDecorator {
 public:
  using Tamper =
      std::function<void(const std::string& frame, const std::function<void(std::string)>& send)>;

  static internal::ClusterDriver::Wrap With(const Tamper& tamper) {
    return [tamper](internal::Parts& parts, const internal::Decorators&) {
      parts.control = std::make_unique<Tamperer>(std::move(parts.control), tamper);
    };
  }

  Tamperer(std::unique_ptr<ControlPlane> inner, Tamper tamper)
      : ControlDecorator(std::move(inner)), tamper_(std::move(tamper)) {}

  void Send(internal::ChannelId channel, std::string_view frame) override {
    tamper_(std::string(frame),
            [this, alive = std::weak_ptr(alive_), channel](const std::string& bytes) {
              if (!alive.expired()) ControlDecorator::Send(channel, bytes);
            });
  }

 private:
  Tamper tamper_;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>(true);
};

class SimHandshake : public Handshake {};

TEST_P(SimHandshake, AnotherProtocolVersionIsNamed) {
  for (const char version : {3, 9}) {
    const auto other = Tamperer::With([version](std::string frame, const auto& send) {
      frame[0] = version;
      send(frame + "with more fields");
    });
    const std::string number = std::to_string(version);
    const EchoServer echo(rig.Start("server"));
    EXPECT_THAT(
        Refusal(rig.Start("client", {}, {}, other), {.shards = {echo.address}}),
        HasSubstr("protocol version differs: the client has " + number + " and the server has 7"));
    const EchoServer other_echo(rig.Start("other", {}, {}, other));
    EXPECT_THAT(Refusal(rig.Start("ours"), {.shards = {other_echo.address}}),
                HasSubstr("the client has 7 and the server has " + number));
  }
}

TEST_P(SimHandshake, AFrameThatOnlyTheOtherSideMaySendEndsTheConnection) {
  const auto confused = Tamperer::With([](std::string frame, const auto& send) {
    internal::EncodeFrame({.type = internal::FrameType::kLaneRetire}, frame);
    send(frame);
  });
  const EchoServer echo(rig.Start("server"));
  const auto client =
      rpc::Client::Connect(rig.Start("client", {}, {}, confused), {.shards = {echo.address}});
  EXPECT_TRUE(
      rig.RunUntil([&] { return echo.engine.counters().at("control_frames_bad") > 0; }, 1s));
}

TEST_P(SimHandshake, ADrainServesALaneThatIsReadyOnlyAtTheClient) {
  EchoServer echo(rig.Start("server"));
  rpc::Client client =
      ReadyClient(rig, rig.Start("client"), {.shards = {echo.address}, .lanes = 1});
  const auto call = Track(client, {.request = "first", .timeout = kPatience});
  EXPECT_EQ(echo.server.Drain(1s).message(), "");
  EXPECT_EQ(Finish(rig, call).data, "first");
}

TEST_P(SimHandshake, AnIdleLaneFallsSilentThoughItsLastFrameWasLost) {
  using internal::FrameType;
  int readies = 0;
  int accepts = 0;
  const auto lossy = Tamperer::With([&](const std::string& frame, const auto& send) {
    accepts += frame[2] == static_cast<char>(FrameType::kLaneAccept);
    if (frame[2] != static_cast<char>(FrameType::kLaneReady) || ++readies > 1) send(frame);
  });
  const EchoServer echo(rig.Start("server", {}, {}, lossy));
  Engine& engine = rig.Start("client", {}, {}, lossy);
  rpc::Client client = ReadyClient(rig, engine, {.shards = {echo.address}, .lanes = 1});
  rig.RunFor(5s);
  EXPECT_EQ(accepts, 2);
  for (Engine* side : {&engine, &echo.engine}) side->Close();
}

TEST_P(SimHandshake, BothSidesDialAtOnceWhileEachFrameInTurnIsDroppedDelayedOrRepeated) {
  for (int harm = 0; harm < 3; ++harm) {
    for (int victim = 0; victim < 12; ++victim) {
      SCOPED_TRACE(::testing::Message() << "harm " << harm << " to frame " << victim);
      Rig pair(GetParam());
      internal::World& world = pair.cluster()->world();
      const auto sent = std::make_shared<int>(0);
      const auto tamperer = Tamperer::With([=, &world](const std::string& frame, const auto& send) {
        if ((*sent)++ != victim || harm == 2) send(frame);
        if (*sent == victim + 1 && harm > 0) world.At(world.now() + 50ms, [=] { send(frame); });
      });
      EchoServer left(pair.Start("left", {}, {}, tamperer));
      EchoServer right(pair.Start("right", {}, {}, tamperer));
      rpc::Client to_right =
          rpc::Client::Connect(left.engine, {.shards = {right.address}, .lanes = 1}).value();
      rpc::Client to_left =
          rpc::Client::Connect(right.engine, {.shards = {left.address}, .lanes = 1}).value();
      for (int round = 0; round < 2; ++round) {
        const auto one = Track(to_right, {.request = "right"});
        EXPECT_EQ(Finish(pair, Track(to_left, {.request = "left"})).data, "left");
        EXPECT_EQ(Finish(pair, one).data, "right");
        pair.RunFor(1s);
      }
      for (const Engine* engine : {&left.engine, &right.engine}) {
        EXPECT_EQ(engine->counters().at("lanes_open"), 2U);
        EXPECT_EQ(engine->counters().at("lanes_rebuilt") + engine->counters().at("lanes_broken"),
                  0U);
      }
    }
  }
}

// Sends one message as soon as its lane exists, which RPC's accepting side never does.
class Eager final : public internal::Session {
 public:
  using Session::Session;

  void Send() {
    segment_ = memory_->Part(memory_->bytes());
    lane().StoreHeader(segment_.data);
    op.work.local = {&segment_, 1};
    lane().Submit(op);
  }

  internal::LaneOp op;
  bool prepared = false;
  int heard = 0;

 private:
  Status Open(std::string_view /*terms*/) override {
    memory_ = lane().Allocate(64).value();
    return {};
  }
  std::string Terms() override {
    prepared = true;
    return {};
  }
  void OnMessage(Bytes /*message*/) override { ++heard; }
  void OnBroken(const Status& /*reason*/) override {}

  internal::Region* memory_ = nullptr;
  internal::Segment segment_;
};

TEST_P(SimHandshake, TheAcceptingSidesWorkWaitsUntilTheDiallerIsReady) {
  struct End final : internal::Service, internal::LaneKeeper::Owner {
    explicit End(internal::Core& core) : user(internal::New<Eager>(core)) {}
    internal::Session& NewSession() override { return *user; }
    void OnNoLane(const internal::Outage& /*reason*/) override {}
    internal::Shared<Eager> user;
  };
  internal::World& world = rig.cluster()->world();
  const auto slow_accept = Tamperer::With([&](const std::string& frame, const auto& send) {
    const bool accepts = internal::DecodeFrame(frame)->type == internal::FrameType::kLaneAccept;
    world.At(world.now() + (accepts ? 100ms : 0ms), [=] { send(frame); });
  });
  Engine& server = rig.Start("server", {}, {}, slow_accept);
  internal::Core& server_core = internal::Access::loop(server)->core();
  internal::Core& client_core = internal::Access::loop(rig.Start("client"))->core();
  End acceptor(server_core);
  End dialler(client_core);
  ASSERT_TRUE(server_core.AddService("eager", acceptor).ok());
  const internal::LaneKeeper keeper(client_core, server.Listen("server:1").value(), "eager",
                                    dialler);

  ASSERT_TRUE(rig.RunUntil([&] { return acceptor.user->prepared; }));
  acceptor.user->Send();
  rig.RunFor(90ms);
  EXPECT_FALSE(acceptor.user->op.posted);
  rig.RunFor(20ms);
  EXPECT_EQ(dialler.user->heard, 1);
  server_core.RemoveService("eager", acceptor);
}

TEST_P(SimHandshake, OneTransientErrorFailsOnlyTheWorkOfItsLane) {
  const EchoServer flaky(rig.Start("flaky"));
  EchoServer sound(rig.Start("sound"));
  Engine& engine = rig.Start("client");
  rpc::Client client = ReadyClient(rig, engine, {.shards = {flaky.address}, .lanes = 1});
  rpc::Client other = ReadyClient(rig, engine, {.shards = {sound.address}});
  const auto bystander = Track(other, {.method = EchoServer::kHold});
  rig.RunFor(1ms);

  rig.cluster()->Cut("client", "flaky");
  const Tracked hit = Finish(rig, Track(client, {.timeout = 200ms}));
  EXPECT_EQ(hit.outcome, rpc::Outcome::kUnknown);
  rig.RunFor(150ms);
  rig.cluster()->Mend("client", "flaky");
  for (int i = 0; i < 20; ++i) EXPECT_EQ(Echo(client, "healthy again"), "healthy again");
  EXPECT_GE(engine.counters().at("lanes_rebuilt"), 1U);
  (void)sound.held.front().Reply("untouched");
  EXPECT_EQ(Finish(rig, bystander).data, "untouched");
}

TEST_P(SimHandshake, TrafficResumesWithinASecondHoweverLongTheServerWasAway) {
  std::optional<EchoServer> echo(std::in_place, rig.Start("server"), "server:1");
  Engine& engine = rig.Start("client");
  rpc::Client client = ReadyClient(rig, engine, {.shards = {"server:1"}});
  for (const Duration away : {10ms, 700ms, 2900ms, 3100ms, 600'000ms}) {
    for (const bool killed : {true, false}) {
      killed ? rig.cluster()->Crash(echo->engine) : rig.Pause(echo->engine);
      const auto lost = Track(client, {.timeout = away / 2});
      rig.RunFor(away);
      EXPECT_EQ(lost->answers, 1);
      if (killed) echo.emplace(rig.Start("server"), "server:1");
      rig.Resume(echo->engine);
      const Duration back = engine.now();
      while (Echo(client, "back") != "back") ASSERT_LT(engine.now() - back, 1s);
      EXPECT_LT(engine.now() - back, 300ms);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Device, SimHandshake, ::testing::ValuesIn(SimDevices()), ParameterName);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(SimHandshake);

}  // namespace
}  // namespace fenceline::test
