// What Send(), Publish() or Reply() accepted reaches a healthy peer, however its sender ends.
#include <thread>

#include "tests/support/messaging_pair.h"

namespace fenceline::test {
namespace {

using ::testing::Contains;
using ::testing::IsEmpty;

class Closing : public ::testing::TestWithParam<std::string> {
 protected:
  Engine& StartLeaver(Duration linger = kPatience) {
    const auto on_log = [this](LogLevel /*level*/, std::string_view text) {
      warnings.emplace_back(text);
    };
    return rig.Start("leaver",
                     {.log_level = LogLevel::kWarning, .on_log = on_log, .linger = linger});
  }

  // As if in a process of its own: the other engines go on meanwhile.
  void Apart(Engine& engine, const std::function<void()>& blocking) {
    if (rig.cluster() != nullptr) return blocking();
    rig.Pause(engine);
    std::atomic<bool> done = false;
    const std::jthread thread([&] { blocking(), done = true; });
    EXPECT_TRUE(rig.RunUntil([&] { return done.load(); }));
    rig.Resume(engine);
  }

  void Dial(Engine& engine, Heard& end) {
    end.connection =
        messaging::Connection::Connect(engine, stayer.address, end.Handlers(), options).value();
  }

  Heard& Establish(Engine& engine, Heard& end) {
    Dial(engine, end);
    EXPECT_TRUE(rig.RunUntil([&] { return end.established == 1; }));
    return stayer.ends.back();
  }

  static void SendSome(Heard& end, uint64_t count) {
    for (uint64_t tag = 0; tag < count; ++tag) {
      const std::string text = Pattern(tag * 3000, tag);
      const messaging::Message message{.tag = tag, .data = text};
      ASSERT_TRUE(
          (tag % 2 == 0 ? end.connection.Send(message) : end.connection.Coalesce(message)).ok());
    }
  }

  Heard& AwaitTheEnd() {
    EXPECT_TRUE(rig.RunUntil([&] { return !stayer.ends.empty() && stayer.ends.back().closed; }));
    return stayer.ends.at(stayer.ends.size() - 1);
  }

  // Returns the calls, which the server holds.
  std::vector<std::shared_ptr<Tracked>> Hold(EchoServer& echo, size_t count) {
    client = ReadyClient(rig, stayer.engine,
                         {.shards = {echo.address}, .lanes = 1, .response_bytes = kLargeReply});
    std::vector<std::shared_ptr<Tracked>> calls(count);
    for (auto& call : calls) {
      call = Track(client, {.method = EchoServer::kHold, .request = "held", .timeout = kPatience});
    }
    EXPECT_TRUE(rig.RunUntil([&] { return echo.held.size() == count; }));
    return calls;
  }

  static constexpr size_t kLargeReply = 4 << 20;
  std::vector<std::string> warnings;
  Rig rig{GetParam()};
  const messaging::Options options{.connect_timeout = kPatience, .send_timeout = kPatience};
  Acceptor stayer{rig.Start("stayer"), options};
  Heard near;
  rpc::Client client;
};

TEST_P(Closing, MessagesOutliveAConnectionThatWasNotEvenEstablished) {
  for (const bool closes : {true, false}) {
    stayer.ends.clear();
    Heard end;
    Dial(StartLeaver(), end);
    SendSome(end, 10);
    if (closes) end.connection.Close();
    end.connection = {};
    EXPECT_EQ(end.refused->code(), Code::kCancelled);
    const Heard& far = AwaitTheEnd();
    EXPECT_EQ(far.tags, Counting(10));
    EXPECT_EQ(far.closed->ok(), closes);
  }
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_P(Closing, ClosingTheEngineWaitsForMessagesAcrossARebuild) {
  Engine& engine = rig.Start("leaver", {.faults = "completion-error after=3", .linger = kPatience});
  Dial(engine, near);
  SendSome(near, 10);
  Apart(engine, [&] { engine.Close(); });
  EXPECT_EQ(AwaitTheEnd().tags, Counting(10));
  EXPECT_GT(engine.counters().at("faults_injected"), 0U);
}

TEST_P(Closing, AZeroCopyMessageOutlivesItsMemoryAndItsConnection) {
  Engine& engine = StartLeaver();
  Heard& far = Establish(engine, near);
  far.connection.Pause();
  // Each needs memory of its own at the peer, so only the first can leave while that is paused.
  std::array<std::string, 3> texts{Pattern(300'000, 0), Pattern(300'000, 1), Pattern(300'000, 2)};
  std::array<Memory, 3> memories;
  for (uint64_t key = 0; key < texts.size(); ++key) {
    memories[key] = engine.Register(texts[key].data(), texts[key].size()).value();
    const std::array<Bytes, 2> pieces{Bytes(texts[key]).first(7), Bytes(texts[key]).subspan(7)};
    ASSERT_TRUE(near.connection.SendZeroCopy({key, 0, &memories[key], pieces}, key).ok());
  }
  memories[1] = {};
  memories[2] = {};
  for (const size_t gone : {1, 2}) std::ranges::fill(texts[gone], '!');
  EXPECT_TRUE(near.connection.Send({.tag = 3}).ok()) << "the connection goes on";
  near.connection = {};
  EXPECT_EQ(near.keys.size(), 3U);
  for (std::string& text : texts) std::ranges::fill(text, '!');
  far.connection.Resume();
  ASSERT_EQ(AwaitTheEnd().tags, Counting(4));
  for (uint64_t key = 0; key < 3; ++key)
    EXPECT_TRUE(far.texts[key] == Pattern(300'000, key)) << key;
}

TEST_P(Closing, CloseLetsThePeerFinishWhatItWasSending) {
  Heard& far = Establish(StartLeaver(), near);
  SendSome(far, 10);
  near.connection.Close();
  ASSERT_TRUE(rig.RunUntil([&] { return near.closed && far.closed; }));
  EXPECT_TRUE(near.closed->ok() && far.closed->ok());
  EXPECT_EQ(near.tags, Counting(10));
  EXPECT_TRUE(near.gaps.empty() && far.gaps.empty());
  EXPECT_EQ(far.connection.Send({}).code(), Code::kClosed);
}

TEST_P(Closing, CloseEndsAnIdleConnectionOrOneThatThePeerIsLeaving) {
  for (const bool peer_leaves : {false, true}) {
    Heard end;
    Heard& far = Establish(StartLeaver(), end);
    if (peer_leaves) SendSome(far, 10);
    if (peer_leaves) far.connection = {};
    end.connection.Close();
    ASSERT_TRUE(rig.RunUntil([&] { return end.closed && far.closed; }, kPatience / 2));
    EXPECT_EQ(end.closed->message(), "");
    EXPECT_EQ(end.tags.size(), peer_leaves ? 10U : 0U);
  }
}

TEST_P(Closing, TwoEndsThatAreDestroyedDoNotWaitForEachOther) {
  Engine& engine = StartLeaver(kForever);
  Heard& far = Establish(engine, near);
  for (Heard* end : {&near, &far}) end->connection.Pause();
  for (Heard* end : {&near, &far}) SendSome(*end, 3);
  for (Heard* end : {&near, &far}) end->connection = {};
  EXPECT_TRUE(rig.RunUntil([&] { return engine.counters().at("lanes_open") == 0; }, 5s));
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_P(Closing, LingeringEndsAtItsLimitWithAWarning) {
  Engine& engine = StartLeaver(50ms);
  Establish(engine, near).connection.Pause();
  SendSome(near, 3);
  Apart(engine, [&] { engine.Close(); });
  EXPECT_THAT(warnings, Contains(HasSubstr("3 messages of a connection that was destroyed")));
  EXPECT_FALSE(AwaitTheEnd().closed->ok());
}

TEST_P(Closing, APublishersQueueOutlivesItAndASuccessorMayHaveItsName) {
  Engine& engine = StartLeaver();
  messaging::Publisher publisher = messaging::Publisher::Start(engine).value();
  bool subscribed = false;
  size_t messages = 0;
  messaging::Subscriber subscriber =
      messaging::Subscriber::Connect(
          stayer.engine, engine.Listen("127.0.0.1:0").value(),
          {.on_message = [&](const auto& /*message*/) { ++messages; },
           .on_subscription = [&](uint64_t /*tag*/, bool on) { subscribed = on; }})
          .value();
  ASSERT_TRUE(subscriber.Subscribe(0).ok() && rig.RunUntil([&] { return subscribed; }));
  for (int i = 0; i < 10; ++i) ASSERT_EQ(publisher.Coalesce({.data = "news"}).value().queued, 1U);
  publisher = {};
  EXPECT_EQ(messaging::Publisher::Start(engine).status().message(), "");
  EXPECT_TRUE(rig.RunUntil([&] { return messages == 10; }));
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_P(Closing, RepliesOutliveTheServerAndItsEngine) {
  for (const bool engine_too : {false, true}) {
    EchoServer echo(StartLeaver());
    const auto calls = Hold(echo, 4);
    const std::string large = Pattern(kLargeReply, 1);
    ASSERT_TRUE(echo.held[0].Reply(large).ok() && echo.held[1].Reply("small").ok() &&
                echo.held[2].Reply(large).ok());
    if (engine_too) Apart(echo.engine, [&] { echo.engine.Close(); });
    echo.server = {};
    EXPECT_EQ(echo.held[3].Reply("late").code(), Code::kInterrupted);
    std::vector<std::string> replies;
    for (const auto& call : calls) {
      if (Finish(rig, call).status.ok()) {
        replies.push_back(call->data);
      } else {
        EXPECT_EQ(call->outcome, rpc::Outcome::kUnknown);
      }
    }
    EXPECT_EQ(std::ranges::count(replies, large), 2);
    EXPECT_EQ(std::ranges::count(replies, "small"), 1);
    EXPECT_EQ(echo.held[3].data().size(), 0U);
  }
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_P(Closing, ARequestThatTheHandlerNeverHadIsAnsweredAsNotRun) {
  EchoServer echo(StartLeaver());
  const auto held = Hold(echo, 1);
  const auto late = Track(client, {.request = "late", .timeout = kPatience});
  echo.server = {};
  EXPECT_EQ(Finish(rig, late).outcome, rpc::Outcome::kNotRun);
  EXPECT_EQ(Finish(rig, held[0]).outcome, rpc::Outcome::kUnknown);
  EXPECT_EQ(echo.held[0].data().text(), "held");
  EXPECT_EQ(echo.served, 1U);
}

TEST_P(Closing, ADrainFinishesEveryCallAndASuccessorTakesTheNext) {
  EchoServer echo(StartLeaver());
  std::vector<std::shared_ptr<Tracked>> calls = Hold(echo, 2);
  calls.push_back(Track(client, {.request = "on its way", .timeout = kPatience}));
  const Status early = echo.server.Drain(0s);
  EXPECT_EQ(early.code(), Code::kTimeout);
  EXPECT_THAT(early.message(), HasSubstr("answer the requests that you hold"));
  for (rpc::Request& request : echo.held) EXPECT_TRUE(request.Reply("done").ok());
  Apart(echo.engine, [&] { EXPECT_EQ(echo.server.Drain(kPatience).message(), ""); });
  for (const auto& call : calls) EXPECT_EQ(Finish(rig, call).status.message(), "");

  const auto next = Track(client, {.request = "next", .timeout = kPatience});
  const EchoServer successor(echo.engine);
  echo.server = {};
  EXPECT_EQ(Finish(rig, next).data, "next");
  EXPECT_EQ(std::pair(echo.served, successor.served), std::pair(size_t{3}, size_t{1}));
  EchoServer last(StartLeaver());
  last.engine.Close();
  EXPECT_EQ(last.server.Drain(0s).code(), Code::kClosed);
}

INSTANTIATE_TEST_SUITE_P(Device, Closing, ::testing::ValuesIn(AllDevices()), ParameterName);

// In virtual time, so the limits can be checked.
TEST(Lingering, ALostPeerEndsItEarlyAndASlowOneAtTheLimit) {
  for (const bool crashes : {true, false}) {
    Rig rig("sim:rc");
    Acceptor far(rig.Start("far"), {});
    Engine& engine = rig.Start("near");
    Heard near;
    near.connection = messaging::Connection::Connect(engine, far.address, near.Handlers()).value();
    ASSERT_TRUE(rig.RunUntil([&] { return near.established == 1; }));
    crashes ? rig.cluster()->Crash(far.engine) : far.ends.back().connection.Pause();
    ASSERT_TRUE(near.connection.Send({}).ok());
    const Duration start = engine.now();
    engine.Close();
    const Duration expected = crashes ? EngineOptions().peer_timeout : EngineOptions().linger;
    EXPECT_GE(engine.now() - start, expected);
    EXPECT_LT(engine.now() - start, expected + 500ms);
  }
}

TEST(Lingering, AConnectionThatWasNeverDrivenStillGetsItsChance) {
  Rig rig("sim:rc");
  Acceptor far(rig.Start("far"), {});
  Engine& engine = rig.Start("near");
  rig.Pause(engine);
  auto connection = messaging::Connection::Connect(engine, far.address, {}).value();
  ASSERT_TRUE(connection.Send({}).ok());
  rig.RunFor(5s);
  engine.Close();
  EXPECT_TRUE(far.ends.size() == 1 && far.ends[0].tags.size() == 1);
}

TEST(Lingering, AListenerThatStartsLateGetsTheMessages) {
  Rig rig("sim:rc");
  Engine& engine = rig.Start("near");
  ASSERT_TRUE(messaging::Connection::Connect(engine, "far:1", {}).value().Send({}).ok());
  rig.RunFor(8s);
  const Acceptor far(rig.Start("far"), {}, "far:1");
  EXPECT_TRUE(rig.RunUntil([&] { return !far.ends.empty() && far.ends[0].tags.size() == 1; }));
}

TEST(Lingering, AReplyThatCannotLeaveIsGivenUpWithAWarning) {
  Rig rig("sim:tcp");
  std::vector<std::string> warnings;
  const auto on_log = [&](LogLevel /*level*/, std::string_view text) {
    warnings.emplace_back(text);
  };
  EchoServer echo(
      rig.Start("server", {.log_level = LogLevel::kWarning, .on_log = on_log, .linger = 1s}));
  Engine& engine = rig.Start("client");
  rpc::Client client = ReadyClient(rig, engine, {.shards = {echo.address}});
  Track(client, {.method = EchoServer::kHold});
  ASSERT_TRUE(rig.RunUntil([&] { return !echo.held.empty(); }));
  rig.Pause(engine);
  ASSERT_TRUE(echo.held[0].Reply(Pattern(100'000, 1)).ok());
  const Duration start = echo.engine.now();
  echo.engine.Close();
  EXPECT_LT(echo.engine.now() - start, 1500ms);
  EXPECT_THAT(warnings, Contains(HasSubstr("1 responses of a server that has ended may be lost")));
}

}  // namespace
}  // namespace fenceline::test
