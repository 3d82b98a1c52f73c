// Messaging, and publish and subscribe, as their users see them, on every device.
#include <algorithm>
#include <ranges>
#include <set>

#include "tests/support/messaging_pair.h"

namespace fenceline::test {
namespace {

using messaging::Connection;
using messaging::Message;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

class Messaging : public ::testing::TestWithParam<std::string> {
 protected:
  // Returns the listener's end.
  Heard& Connect(Heard& end) {
    const size_t count = server->ends.size();
    end.connection = Connection::Connect(engine, server->address, end.Handlers(), options).value();
    EXPECT_TRUE(rig.RunUntil([&] { return end.established == 1 && server->ends.size() > count; }));
    return server->ends.at(count);
  }

  Heard& Start() {
    if (!server) server.emplace(rig.Start("server"), options);
    return Connect(near);
  }

  void Insist(const std::function<Status()>& send) {
    Status status = send();
    EXPECT_TRUE(
        rig.RunUntil([&] { return status.code() != Code::kBusy || (status = send()).ok(); }));
    EXPECT_EQ(status.message(), "");
  }

  bool Gets(const Heard& end, size_t count) {
    return rig.RunUntil([&] { return end.tags.size() >= count; });
  }

  Rig rig{GetParam()};
  messaging::Options options{.connect_timeout = kPatience, .send_timeout = kPatience};
  std::optional<Acceptor> server;
  Engine& engine = rig.Start("client");
  Heard near;
};

TEST_P(Messaging, EverySizeArrivesWholeAndInOrderWhicheverWayItIsSent) {
  Heard& far = Start();
  std::string bytes = Pattern(700'000, 1);
  const Memory memory = engine.Register(bytes.data(), bytes.size()).value();
  std::vector<std::string> sent;
  for (const size_t size : {0, 1, 3055, 3056, 3057, 100'000, 262'128, 262'129, 700'000}) {
    const Bytes data(bytes.data(), size);
    const std::array<Bytes, 2> pieces{data.subspan(size / 2), data.first(size / 2)};
    Insist([&] { return near.connection.Send({sent.size(), 255, data}); });
    Insist([&] { return near.connection.Coalesce({sent.size() + 1, 0, data}); });
    Insist(
        [&] { return near.connection.SendZeroCopy({sent.size() + 2, 7, &memory, pieces}, size); });
    sent.insert(sent.end(), 2, std::string(data.text()));
    sent.push_back(std::string(pieces[0].text()) + std::string(pieces[1].text()));
  }
  EXPECT_TRUE(far.connection.Send({.tag = UINT64_MAX, .data = "back"}).ok());
  near.connection.Close();
  EXPECT_EQ(near.connection.Send({}).code(), Code::kClosed);
  ASSERT_TRUE(rig.RunUntil([&] { return near.closed && far.closed; }));
  EXPECT_EQ(near.closed->message() + far.closed->message(), "");
  EXPECT_EQ(far.tags, Counting(sent.size()));
  EXPECT_TRUE(far.texts == sent);
  EXPECT_THAT(std::span(far.statuses).first(3), ElementsAre(255, 0, 7));
  EXPECT_THAT(near.tags, ElementsAre(UINT64_MAX));
  EXPECT_EQ(near.keys.size(), 9U);
  EXPECT_EQ(near.keys.back(), std::pair(uint64_t{700'000}, Code::kOk));
  EXPECT_THAT(near.gaps, IsEmpty());
}

TEST_P(Messaging, A64MiBMessageArrivesAndOneBeyondTheLimitIsRefused) {
  Heard& far = Start();
  const std::string large = Pattern(64 << 20, 2);
  EXPECT_EQ(near.connection.Send({.data = large}).message(), "");
  EXPECT_THAT(near.connection.Send({.data = Bytes(large.data(), messaging::kMaxMessageBytes + 1)})
                  .message(),
              HasSubstr("the limit is 256 MiB"));
  ASSERT_TRUE(Gets(far, 1));
  EXPECT_TRUE(far.texts.front() == large);
}

TEST_P(Messaging, ABufferLeavesWhenItIsFullOldOrFlushed) {
  options.buffer_bytes = 160;
  options.flush_after = kForever;
  Heard& far = Start();
  for (uint64_t tag = 0; tag < 3; ++tag)
    EXPECT_TRUE(near.connection.Coalesce({tag, 0, Pattern(64, tag)}).ok());
  ASSERT_TRUE(Gets(far, 2));
  rig.RunFor(50ms);
  EXPECT_EQ(far.tags.size(), 2U);
  near.connection.Flush();
  EXPECT_TRUE(Gets(far, 3));

  options.flush_after = 20ms;
  Heard aging;
  Heard& other = Connect(aging);
  const Duration start = engine.now();
  EXPECT_TRUE(aging.connection.Coalesce(Message{}).ok());
  EXPECT_TRUE(Gets(other, 1));
  EXPECT_GE(engine.now() - start, 20ms);
}

TEST_P(Messaging, ARefusalHasItsReasonAndSilenceItsTimeout) {
  Start();
  Heard unwelcome;
  unwelcome.connection =
      Connection::Connect(engine, server->address, unwelcome.Handlers(), options, "unwelcome")
          .value();
  Heard lost;
  lost.connection = Connection::Connect(engine, server->address, lost.Handlers(),
                                        {.service = "other", .connect_timeout = 500ms})
                        .value();
  EXPECT_TRUE(lost.connection.Send({}).ok());
  ASSERT_TRUE(rig.RunUntil([&] { return unwelcome.refused && lost.refused; }));
  EXPECT_EQ(unwelcome.refused->code(), Code::kRefused);
  EXPECT_EQ(unwelcome.refused->message(), "not today");
  EXPECT_EQ(lost.refused->code(), Code::kTimeout);
  EXPECT_THAT(lost.gaps, ElementsAre(std::tuple(0, 1, 0)));
  EXPECT_FALSE(unwelcome.closed || lost.closed);
}

// The simulated card fails a message for which it has no buffer.
TEST_P(Messaging, APausedReceiverPushesBackAndLosesNothing) {
  server.emplace(rig.Start("server"), options);
  Engine& sender = rig.Start("sender", {}, {.waits_for_receiver = false});
  near.connection = Connection::Connect(sender, server->address, near.Handlers(), options).value();
  ASSERT_TRUE(rig.RunUntil([&] { return near.established == 1; }));
  Heard& far = server->ends.front();
  const uint64_t registered = sender.counters().at("registered_bytes");
  far.connection.Pause();
  rig.Pause(server->engine);
  const std::string payload = Pattern(3000, 1);
  uint64_t taken = 0;
  for (int round = 0; round < 2000; ++round) {
    taken += near.connection.Send({taken, 0, payload}).ok() ? 1 : 0;
    sender.Poll();
  }
  rig.Resume(server->engine);
  rig.RunFor(100ms);
  EXPECT_EQ(near.connection.Send({taken, 0, payload}).code(), Code::kBusy);
  EXPECT_LT(taken * payload.size(), options.buffers * options.buffer_bytes);
  EXPECT_THAT(far.tags, IsEmpty());
  if (rig.cluster() != nullptr) {
    EXPECT_EQ(sender.counters().at("registered_bytes"), registered);
    EXPECT_EQ(sender.counters().at("operations_failed"), 0U);
  }
  far.connection.Resume();
  ASSERT_TRUE(rig.RunUntil([&] { return near.writable > 0; }));
  for (; taken < 1024; ++taken) Insist([&] { return near.connection.Send({taken, 0, payload}); });
  ASSERT_TRUE(Gets(far, 1024));
  EXPECT_EQ(far.tags, Counting(1024));
}

TEST_P(Messaging, PausedConnectionsDoNotStarveOneThatSharesTheirBuffers) {
  Engine& host = rig.Start("server");
  messaging::Options shared = options;
  shared.shared_buffers = messaging::ReceiveBuffers::Create(host, 2, 8192).value();
  server.emplace(host, shared);
  options.buffer_bytes = 8192;
  std::array<Heard, 3> senders;
  for (Heard& sender : senders) {
    Heard& far = Connect(sender);
    if (&sender != &senders.back()) far.connection.Pause();
    for (uint64_t tag = 0; tag < 4; ++tag)
      EXPECT_TRUE(sender.connection.Send({tag, 0, Pattern(5000, tag)}).ok());
    rig.RunFor(20ms);
  }
  for (Heard& far : std::ranges::reverse_view(server->ends)) {
    far.connection.Resume();
    ASSERT_TRUE(Gets(far, 4));
    EXPECT_TRUE(far.texts.back() == Pattern(5000, 3));
  }
}

TEST_P(Messaging, ARebuildLosesAndRepeatsNothing) {
  Heard& far = Start();
  for (uint64_t tag = 0; tag < 60; ++tag) {
    Insist([&] { return near.connection.Send({tag, 0, Pattern(tag * 3000, tag)}); });
    engine.Poll();
    if (tag % 20 != 10) continue;
    EXPECT_TRUE(engine.AdvanceEpoch(tag).ok());
    EXPECT_TRUE(server->engine.AdvanceEpoch(tag).ok());
  }
  ASSERT_TRUE(Gets(far, 60));
  EXPECT_EQ(far.tags, Counting(60));
  EXPECT_TRUE(far.texts[31] == Pattern(93'000, 31));
  EXPECT_GT(engine.counters().at("lanes_rebuilt"), 0U);
  EXPECT_TRUE(near.gaps.empty() && far.gaps.empty());
}

TEST_P(Messaging, BothSidesAreToldOfTheGapWhenThePeerIsANewProcess) {
  if (rig.cluster() == nullptr) GTEST_SKIP() << "only a simulated engine can crash; see bench_test";
  Heard& far = Start();
  EXPECT_TRUE(far.connection.Send({}).ok());
  EXPECT_TRUE(near.connection.Send({.tag = 0}).ok());
  ASSERT_TRUE(Gets(far, 1) && Gets(near, 1));
  far.connection.Pause();
  EXPECT_TRUE(near.connection.Send({.tag = 1}).ok());
  rig.RunFor(1ms);
  rig.cluster()->Crash(server->engine);
  rig.RunFor(5s);
  EXPECT_TRUE(near.connection.Send({.tag = 2}).ok());
  Acceptor next(rig.Start("server"), options, server->address);
  ASSERT_TRUE(rig.RunUntil([&] { return !next.ends.empty() && !next.ends.front().tags.empty(); }));
  EXPECT_THAT(near.gaps, ElementsAre(std::tuple(1, 2, 1)));
  EXPECT_THAT(next.ends.front().gaps, ElementsAre(std::tuple(0, 0, 0)));
  EXPECT_THAT(next.ends.front().tags, ElementsAre(2));
}

TEST_P(Messaging, EndingReturnsEveryKeyBeforeItsLastCallback) {
  std::string bytes(100'000, 'x');
  const Memory memory = engine.Register(bytes.data(), bytes.size()).value();
  const std::array<Bytes, 1> pieces{bytes};
  Heard& far = Start();
  options.send_timeout = 100ms;
  Heard impatient;
  Connect(impatient).connection.Pause();
  far.connection.Pause();
  for (Heard* end : {&near, &impatient}) {
    for (const uint64_t key : {5, 6})
      EXPECT_TRUE(end->connection.SendZeroCopy({0, 0, &memory, pieces}, key).ok());
  }
  ASSERT_TRUE(rig.RunUntil([&] { return impatient.closed.has_value(); }));
  EXPECT_THAT(impatient.keys,
              ElementsAre(std::pair(5, Code::kTimeout), std::pair(6, Code::kTimeout)));
  near.connection = {};
  EXPECT_THAT(near.keys,
              ElementsAre(std::pair(5, Code::kCancelled), std::pair(6, Code::kCancelled)));
  EXPECT_THAT(near.gaps, ElementsAre(std::tuple(0, 2, 0)));
  far.connection.Resume();
  ASSERT_TRUE(rig.RunUntil([&] { return far.closed.has_value(); }));
  EXPECT_THAT(far.closed->message(), HasSubstr("the peer ended the connection"));
}

TEST_P(Messaging, AHandlerMayDestroyItsConnection) {
  Start();
  Connection doomed;
  int messages = 0;
  int closings = 0;
  const messaging::Handlers handlers{.on_message =
                                         [&](const Message& message) {
                                           doomed = {};
                                           messages +=
                                               message.data.text() == "still here" ? 1 : 100;
                                         },
                                     .on_closed = [&](const Status& /*status*/) { ++closings; }};
  doomed = Connection::Connect(engine, server->address, handlers, options).value();
  ASSERT_TRUE(rig.RunUntil([&] { return server->ends.size() == 2; }));
  for (int i = 0; i < 3; ++i)
    EXPECT_TRUE(server->ends.back().connection.Coalesce({.data = "still here"}).ok());
  ASSERT_TRUE(rig.RunUntil([&] { return server->ends.back().closed.has_value(); }));
  EXPECT_EQ(std::pair(messages, closings), std::pair(1, 1));
}

INSTANTIATE_TEST_SUITE_P(Device, Messaging, ::testing::ValuesIn(AllDevices()), ParameterName);

struct Reader {
  Reader(Engine& engine, const std::string& address, messaging::Overflow overflow) {
    messaging::SubscriberHandlers handlers{
        .on_message = [this](const Message& message) { texts.emplace_back(message.data.text()); },
        .on_subscription = [this](uint64_t tag,
                                  bool on) { on ? void(tags.insert(tag)) : void(tags.erase(tag)); },
        .on_dropped = [this](uint64_t count) { dropped += count; },
        .on_gap = [this] { ++gaps, tags.clear(); }};
    subscriber = messaging::Subscriber::Connect(engine, address, handlers, overflow).value();
  }

  std::vector<std::string> texts;
  std::set<uint64_t> tags;
  uint64_t dropped = 0;
  int gaps = 0;
  messaging::Subscriber subscriber;
};

class PubSub : public ::testing::TestWithParam<std::string> {
 protected:
  Reader& Subscribe(uint64_t tag, messaging::Overflow overflow = messaging::Overflow::kPushBack) {
    Reader& reader = readers.emplace_back(engine, address, overflow);
    EXPECT_TRUE(reader.subscriber.Subscribe(tag).ok());
    EXPECT_TRUE(rig.RunUntil([&] { return reader.tags.contains(tag); }));
    return reader;
  }

  bool Drains() {
    return rig.RunUntil([&] { return publisher.backlog() == 0; });
  }

  Rig rig{GetParam()};
  Engine& host = rig.Start("publisher");
  std::string address = host.Listen("127.0.0.1:0").value();
  int writable = 0;
  messaging::Publisher publisher =
      messaging::Publisher::Start(host, {.buffers = 2, .buffer_bytes = 8192},
                                  {.on_writable = [this] { ++writable; }})
          .value();
  Engine& engine = rig.Start("subscribers");
  std::deque<Reader> readers;
};

TEST_P(PubSub, EachTagReachesItsSubscribersUntilTheyUnsubscribe) {
  Reader& first = Subscribe(1);
  Reader& second = Subscribe(1);
  Reader& other = Subscribe(2);
  std::string lent = Pattern(50'000, 1);
  const Memory memory = host.Register(lent.data(), lent.size()).value();
  const std::array<Bytes, 1> pieces{lent};
  int released = 0;
  EXPECT_EQ(publisher.Coalesce({1, 0, "a"})->queued, 2U);
  EXPECT_EQ(publisher.PublishZeroCopy({1, 0, &memory, pieces}, [&] { ++released; })->queued, 2U);
  EXPECT_EQ(publisher.Publish({3, 0, "nobody's"})->queued, 0U);
  ASSERT_TRUE(Drains());
  EXPECT_TRUE(first.subscriber.Unsubscribe(1).ok());
  ASSERT_TRUE(rig.RunUntil([&] { return first.tags.empty() && released > 0; }));
  EXPECT_EQ(publisher.Publish({1, 0, "b"})->queued, 1U);
  ASSERT_TRUE(Drains());
  EXPECT_TRUE(first.texts == std::vector<std::string>({"a", lent}));
  EXPECT_TRUE(second.texts == std::vector<std::string>({"a", lent, "b"}));
  EXPECT_THAT(other.texts, IsEmpty());
  EXPECT_EQ(released, 1);
}

TEST_P(PubSub, APublishThatSucceedsIsReleasedOnceFromTheLoopWhoeverItReached) {
  Subscribe(1, messaging::Overflow::kDrop).subscriber.Pause();
  std::string lent = "lent";
  const Memory memory = host.Register(lent.data(), lent.size()).value();
  const std::array<Bytes, 1> pieces{lent};
  int released = 0;
  const auto publish = [&](uint64_t tag) {
    return publisher.PublishZeroCopy({tag, 0, &memory, pieces}, [&] { ++released; }).value();
  };
  EXPECT_EQ(publish(2).queued, 0U);
  int published = 1;
  do ++published;
  while (publish(1).queued > 0);
  EXPECT_EQ(released, 0);
  ASSERT_TRUE(rig.RunUntil([&] { return released == 2; }));
  EXPECT_EQ(publisher.PublishZeroCopy({2, 0, &memory, pieces}, {}).status().code(),
            Code::kInvalidArgument);
  publish(2);
  readers.clear();
  publisher = {};
  EXPECT_EQ(released, published + 1);
}

TEST_P(PubSub, AHandlerThatThrowsTakesNoOtherCallbackWithIt) {
  int leavings = 0;
  const auto on_subscription = [&](uint64_t /*tag*/, size_t subscribers) {
    if (subscribers == 0) throw std::runtime_error(std::to_string(++leavings));
  };
  publisher = {};
  publisher = messaging::Publisher::Start(
                  host, {.buffers = 1, .buffer_bytes = 64},
                  {.on_writable = [this] { ++writable; }, .on_subscription = on_subscription})
                  .value();
  Reader& reader = Subscribe(1);
  ASSERT_TRUE(reader.subscriber.Subscribe(2).ok() && reader.subscriber.Subscribe(3).ok());
  ASSERT_TRUE(rig.RunUntil([&] { return reader.tags.size() == 3; }) && Drains());
  reader.subscriber.Pause();
  while (publisher.Publish({1, 0, "filling"}).ok()) {
  }
  ASSERT_TRUE(reader.subscriber.Unsubscribe(1).ok());
  EXPECT_TRUE(rig.RunUntil([&] { return writable > 0; }));
  readers.clear();
  EXPECT_TRUE(rig.RunUntil([&] { return leavings == 3; }));
  publisher = {};
}

TEST_P(PubSub, ASlowSubscriberPushesBackOrCountsItsDropsAndARetryRepeatsNothing) {
  Reader& fast = Subscribe(1);
  Reader& slow = Subscribe(1);
  Reader& lossy = Subscribe(1, messaging::Overflow::kDrop);
  slow.subscriber.Pause();
  lossy.subscriber.Pause();
  std::vector<std::string> sent;
  for (int refusals = 0; sent.size() < 50; rig.RunFor(1ms)) {
    const std::string text = Pattern(4000, sent.size());
    if (publisher.Publish({1, 0, text}).ok()) {
      sent.push_back(text);
    } else if (++refusals == 20) {
      EXPECT_LT(sent.size(), 5U);
      slow.subscriber.Resume();
    }
  }
  lossy.subscriber.Resume();
  ASSERT_TRUE(rig.RunUntil([&] { return lossy.texts.size() + lossy.dropped == 50; }) && Drains());
  EXPECT_TRUE(fast.texts == sent && slow.texts == sent);
  EXPECT_GT(lossy.dropped, 40U);
  EXPECT_GT(writable, 0);
}

TEST_P(PubSub, SubscriptionsReturnAfterThePublisherEndsOrCrashes) {
  Reader& reader = Subscribe(1);
  Engine* current = &host;
  for (const int round : {1, 2}) {
    if (round == 2 && rig.cluster() != nullptr) rig.cluster()->Crash(*current);
    current->Close();
    current = &rig.Start("publisher");
    current->Listen(address).value();
    publisher = messaging::Publisher::Start(*current).value();
    ASSERT_TRUE(rig.RunUntil([&] { return reader.gaps == round && reader.tags.contains(1); }));
    EXPECT_EQ(publisher.Publish({1, 0, "again"})->queued, 1U);
    ASSERT_TRUE(Drains());
  }
  EXPECT_THAT(reader.texts, ElementsAre("again", "again"));
}

INSTANTIATE_TEST_SUITE_P(Device, PubSub, ::testing::ValuesIn(AllDevices()), ParameterName);

}  // namespace
}  // namespace fenceline::test
