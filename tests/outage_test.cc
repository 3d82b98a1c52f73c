// Work that has no lane: what it waits for, what that costs, and how a caller gives up sooner.
#include "tests/support/messaging_pair.h"
#include "tests/support/transfer_pair.h"

namespace fenceline::test {
namespace {

using State = PeerStatus::State;
using ::testing::Each;

// A piece of work of each transport, from one engine to the address of another.
class WorkOfEachKind {
 public:
  WorkOfEachKind(Engine& engine, const std::string& address, Duration timeout)
      : pool_(engine, "x"),
        segment_(pool_.agent.Open(address, "pool").value()),
        client_(rpc::Client::Connect(engine, {.shards = {address}}).value()),
        source_(stream::Source::Connect(engine, address, {.timeout = timeout}).value()),
        writer_(source_.Open("stream").value()) {
    const auto note = [this](const Status& status) { results.push_back(status); };
    const auto started =
        client_.Start({.timeout = timeout}, [=](auto& answer) { note(answer.status); });
    if (!started.ok()) note(started.status());
    const transfer::Block block{.bytes = 1};
    pool_.agent
        .Submit({.memory = &pool_.memory,
                 .segment = &segment_,
                 .blocks = {&block, 1},
                 .timeout = timeout},
                [=](const transfer::Report& report) { note(report.status); })
        .value();
    EXPECT_TRUE(writer_.Close(note).ok());
    connection_ = messaging::Connection::Connect(
                      engine, address, {.on_established = [=] { note({}); }, .on_refused = note},
                      {.connect_timeout = timeout})
                      .value();
  }

  bool done() const { return results.size() == 4; }
  std::vector<Code> codes() const {
    std::vector<Code> codes;
    for (const Status& result : results) codes.push_back(result.code());
    return codes;
  }

  std::vector<Status> results;

 private:
  PoolAgent pool_;
  transfer::Segment segment_;
  rpc::Client client_;
  stream::Source source_;
  stream::Writer writer_;
  messaging::Connection connection_;
};

struct EveryService {
  explicit EveryService(Engine& engine) : server(engine), pool(engine, "y"), acceptor(engine, {}) {
    receiver = stream::Receiver::Start(engine, {}, [](stream::Incoming incoming) {
                 (void)incoming.Consume({.write = [](auto...) { return Status(); }});
               }).value();
  }

  EchoServer server;
  PoolAgent pool;
  Acceptor acceptor;
  stream::Receiver receiver;
};

TEST(Epochs, WorkWaitsForAPeerThatIsAheadOrBehind) {
  for (const bool client_is_ahead : {false, true}) {
    Rig rig("sim:rc");
    const EveryService far(rig.Start("far", {.epoch = client_is_ahead ? 1U : 2U}));
    Engine& near = rig.Start("near", {.epoch = client_is_ahead ? 2U : 1U});
    const WorkOfEachKind work(near, far.server.address, 1min);
    rig.RunFor(25s);
    EXPECT_THAT(work.results, ::testing::IsEmpty());
    EXPECT_EQ(near.peer(far.server.address).state, State::kRefused);
    ASSERT_TRUE((client_is_ahead ? far.server.engine : near).AdvanceEpoch(2).ok());
    EXPECT_TRUE(rig.RunUntil([&] { return work.done(); }, 5ms));
    EXPECT_THAT(work.codes(), Each(Code::kOk));
  }
}

TEST(Epochs, WorkOfAnOldEpochIsRefusedAtItsDeadline) {
  Rig rig("sim:rc");
  const EveryService far(rig.Start("far", {.epoch = 2}));
  const WorkOfEachKind work(rig.Start("near"), far.server.address, 1s);
  ASSERT_TRUE(rig.RunUntil([&] { return work.done(); }));
  EXPECT_THAT(work.codes(), Each(Code::kRefused));
  for (const Status& result : work.results) EXPECT_THAT(result.message(), HasSubstr("epoch 1"));
}

TEST(Epochs, AConnectionOutlastsAWaitThatIsLongerThanItsConnectTimeout) {
  for (const bool dialler_is_first : {false, true}) {
    Rig rig("sim:rc");
    Acceptor far(rig.Start("far"), {});
    Engine& near = rig.Start("near");
    Heard heard;
    heard.connection = messaging::Connection::Connect(near, far.address, heard.Handlers()).value();
    rig.RunFor(1s);
    ASSERT_TRUE((dialler_is_first ? near : far.engine).AdvanceEpoch(2).ok());
    ASSERT_TRUE(heard.connection.Send({.data = "late"}).ok());
    rig.RunFor(25s);
    ASSERT_TRUE((dialler_is_first ? far.engine : near).AdvanceEpoch(2).ok());
    rig.RunFor(1s);
    EXPECT_THAT(far.ends.at(0).texts, ::testing::ElementsAre("late"));
    EXPECT_TRUE(heard.gaps.empty() && !heard.closed && !far.ends.at(0).closed);

    // A peer that never follows was superseded.
    ASSERT_TRUE((dialler_is_first ? near : far.engine).AdvanceEpoch(3).ok());
    ASSERT_TRUE(rig.RunUntil([&] { return heard.closed && far.ends.at(0).closed; }, 41s));
    EXPECT_EQ(heard.closed.value().code(), Code::kRefused);
    EXPECT_THAT(heard.connection.Send({}).message(), HasSubstr("epoch 3"));
  }
}

TEST(FailFast, AWriteThatIsInFlightDoesNotWaitForTheFenceOfADeadPeer) {
  Rig rig("sim:tcp");
  const PoolAgent far(rig.Start("far"), "y");
  PoolAgent near(rig.Start("near", {.fail_fast = true}), "x");
  const transfer::Segment segment = near.agent.Open(far.address, "pool").value();
  ASSERT_TRUE(Finish(rig, Move(near, segment, {{.bytes = 1}})).status.ok());
  rig.Pause(far.engine);
  const auto write = Move(near, segment, {{.bytes = 1}}, {.timeout = 1min});
  rig.RunFor(100ms);
  rig.cluster()->Crash(far.engine);
  const auto start = rig.cluster()->now();
  const transfer::Report report = Finish(rig, write);
  EXPECT_LT(rig.cluster()->now() - start, 1s);
  EXPECT_EQ(report.status.code(), Code::kUnavailable);
  EXPECT_FALSE(report.peer_is_quiet);
}

TEST(Restart, AServerThatIsBackAnswersWithin50Milliseconds) {
  Rig rig("sim:tcp");
  std::optional<EchoServer> echo(rig.Start("server"));
  const std::string address = echo->address;
  rpc::Client client = ReadyClient(rig, rig.Start("client"), {.shards = {address}});
  for (const Duration away : {130ms, 777ms, 2001ms, 60'100ms}) {
    rig.cluster()->Crash(echo->engine);
    rig.RunFor(away);
    const auto back = rig.cluster()->now();
    echo.emplace(rig.Start("server"), address);
    EXPECT_EQ(Finish(rig, Track(client, {.timeout = 1s})).status.message(), "");
    EXPECT_LT(rig.cluster()->now() - back, 50ms);
  }
}

TEST(Errors, WorkThatWaitsForABusyPeerSaysSo) {
  Rig rig("sim:rc");
  const EveryService far(rig.Start("far"));
  Engine& near = rig.Start("near");
  const rpc::Client client = ReadyClient(rig, near, {.shards = {far.server.address}});
  rig.KeepBusy(far.server.engine, 1min);
  const WorkOfEachKind work(near, far.server.address, 5s);
  ASSERT_TRUE(rig.RunUntil([&] { return work.done(); }));
  for (const Status& result : work.results) EXPECT_THAT(result.message(), HasSubstr("not driving"));
  EXPECT_THAT(near.peer(far.server.address).detail, HasSubstr("not driving"));
}

TEST(FailFast, WorkFailsAtOnceForAPeerThatIsDeadStoppedOrInAnotherEpoch) {
  for (const std::string_view fate : {"crashed", "stopped", "superseding"}) {
    Rig rig("sim:rc");
    const EveryService far(rig.Start("far"));
    const std::string& address = far.server.address;
    Engine& near = rig.Start("near", {.fail_fast = true});
    EXPECT_EQ(near.peer(address).state, State::kUnknown);
    const rpc::Client client = ReadyClient(rig, near, {.shards = {address}});
    EXPECT_EQ(near.peer(address).state, State::kUp);
    if (fate == "crashed") rig.cluster()->Crash(far.server.engine);
    if (fate == "stopped") rig.Pause(far.server.engine);
    if (fate == "superseding") (void)far.server.engine.AdvanceEpoch(2);
    const bool refuses = fate == "superseding";
    EXPECT_TRUE(rig.RunUntil(
        [&] { return near.peer(address).state == (refuses ? State::kRefused : State::kDown); },
        fate == "stopped" ? 3001ms : 5ms));
    EXPECT_NE(near.peer(address).detail, "");

    const WorkOfEachKind work(near, address, 1min);
    EXPECT_TRUE(rig.RunUntil([&] { return work.done(); }, 10us)) << fate;
    EXPECT_THAT(work.codes(), Each(refuses ? Code::kRefused : Code::kUnavailable));
    for (const Status& result : work.results) {
      EXPECT_EQ(result.outcome(), Status::Outcome::kNotStarted);
    }
  }
}

TEST(FailFast, APeerThatComesBackIsUsedAgain) {
  Rig rig("sim:rc");
  Engine& near = rig.Start("near", {.fail_fast = true});
  rpc::Client client = rpc::Client::Connect(near, {.shards = {"far:1"}}).value();
  EXPECT_EQ(client.Invoke({}).status.code(), Code::kUnavailable);
  const EchoServer server(rig.Start("far"), "far:1");
  rig.RunFor(251ms);
  EXPECT_TRUE(client.Invoke({}).status.ok());
}

TEST(UnequalRails, WorkFindsThePairOfRailsThatIsLeft) {
  for (const auto& [rails, own_down, peers_down] :
       {std::tuple(1U, 0, 1), std::tuple(1U, 0, 2), std::tuple(2U, 1, 2), std::tuple(2U, 2, 1)}) {
    const auto down = [](int rail) {
      return rail == 0 ? "" : "port-down at=1s for=1h rail=" + std::to_string(rail);
    };
    Rig rig("sim:rc");
    const EveryService far(rig.Start("far", {.faults = down(peers_down)}, {.rails = 2}));
    Engine& near = rig.Start("near", {.faults = down(own_down)}, {.rails = rails});
    // The fault waits for a link on each rail.
    PoolAgent own(near, "x", {.service = "own"});
    PoolAgent other(far.server.engine, "y", {.service = "own"});
    transfer::Segment segment = own.agent.Open(other.address, "pool").value();
    ASSERT_TRUE(segment.WaitUntilReady(1s).ok());
    rig.RunFor(2s);
    EXPECT_TRUE(Finish(rig, Move(own, segment, {{.bytes = 1}})).status.ok());
    const WorkOfEachKind work(near, far.server.address, 5s);
    ASSERT_TRUE(rig.RunUntil([&] { return work.done(); }));
    EXPECT_THAT(work.codes(), Each(Code::kOk)) << rails << own_down << peers_down;
  }
}

TEST(CostOfTrouble, LanesThatCarryNothingBackOff) {
  for (const bool on_server : {false, true}) {
    const EngineOptions faulty{.faults = on_server ? "completion-error every=1 when=after"
                                                   : "completion-error every=2 when=before"};
    Rig rig("sim:tcp");
    const Acceptor far(rig.Start("far", on_server ? faulty : EngineOptions()), {});
    Engine& near = rig.Start("near", on_server ? EngineOptions() : faulty);
    auto connection = messaging::Connection::Connect(near, far.address, {}).value();
    ASSERT_TRUE(connection.Send({.data = std::string(10'000, 'x')}).ok());
    rig.RunFor(3s);
    EXPECT_THAT(near.counters()["lanes_given_up"],
                ::testing::AllOf(::testing::Gt(10U), ::testing::Lt(30U)));
  }
}

TEST(CostOfTrouble, AServerWith200IdleClientsWakesAFewTimesASecond) {
  Rig rig("sim:tcp");
  const EchoServer server(rig.Start("server"));
  std::vector<rpc::Client> clients;
  clients.reserve(200);
  for (int count = 0; count < 200; ++count) {
    clients.push_back(
        ReadyClient(rig, rig.Start(std::to_string(count)), {.shards = {server.address}}));
    rig.RunFor(1ms);
  }
  rig.RunFor(3s);
  const uint64_t before = rig.cluster()->Turns(server.engine);
  rig.RunFor(9s);
  EXPECT_LT(rig.cluster()->Turns(server.engine) - before, 50U);
}

TEST(Errors, TimesAreRounded) {
  Rig rig("sim:rc");
  rpc::Client client = rpc::Client::Connect(rig.Start("near"), {.shards = {"far:1"}}).value();
  for (const auto& [timeout, text] : {std::pair<Duration, const char*>(2'987'654'321ns, "2.99s"),
                                      {999'999'999ns, "1s"},
                                      {12'345'678ns, "12.3ms"},
                                      {0ns, "0s"}}) {
    EXPECT_THAT(client.Invoke({.timeout = timeout}).status.message(),
                HasSubstr(std::string("within ") + text + ";"));
  }
}

}  // namespace
}  // namespace fenceline::test
