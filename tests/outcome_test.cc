// Every operation ends alike: with done, not started or unknown, and blocking calls wait for room.
#include "tests/support/messaging_pair.h"
#include "tests/support/transfer_pair.h"

namespace fenceline::test {
namespace {

using enum Status::Outcome;

class Outcomes : public ::testing::TestWithParam<std::string> {
 protected:
  // From now on nothing passes between the two.
  void Cut() { rig.cluster()->Cut("near", "far"); }

  Rig rig{GetParam()};
  Engine& near = rig.Start("near");
  Engine& far = rig.Start("far");
  const std::string address = far.Listen("far:1").value();
  std::string bytes = Pattern(100'000, 1);
  const Memory memory = near.Register(bytes.data(), bytes.size()).value();
};

TEST_P(Outcomes, OfAStream) {
  std::vector<stream::Incoming> held;
  const stream::Receiver receiver =
      stream::Receiver::Start(far, {}, [&](stream::Incoming incoming) {
        if (incoming.name() == "held") return held.push_back(std::move(incoming));
        (void)incoming.Consume({.write = [](uint64_t, Bytes) {
          return Status(Code::kUnavailable, "the disk is full");
        }});
      }).value();
  const auto send = [&](const std::string& to, std::string_view name) {
    stream::Source source = stream::Source::Connect(near, to, {.timeout = 100ms}).value();
    stream::Writer writer = source.Open(name).value();
    EXPECT_TRUE(writer.Append(bytes).ok());
    Status status = writer.Close();
    EXPECT_EQ(writer.Close().outcome(), status.outcome());
    return status;
  };

  const Status refused = send(address, "refused");
  EXPECT_THAT(refused.message(), HasSubstr("the disk is full"));
  EXPECT_EQ(refused.outcome(), kDone);
  const Status unanswered = send(address, "held");
  EXPECT_EQ(unanswered.code(), Code::kTimeout);
  EXPECT_EQ(unanswered.outcome(), kUnknown);
  const Status unsent = send("nowhere:1", "unsent");
  EXPECT_EQ(unsent.code(), Code::kTimeout);
  EXPECT_EQ(unsent.outcome(), kNotStarted);
}

TEST_P(Outcomes, OfATokenRequest) {
  token::Agent client = token::Agent::Start(far).value();
  token::Agent server = token::Agent::Start(near).value();
  const token::Buffer buffer = client.Allocate(bytes.size()).value();
  const token::Token token = client.Issue(buffer.memory(), token::Access::kReadWrite).value();
  token::Request request{.token = token.text(), .memory = &memory, .bytes = bytes.size()};

  request.timeout = 0s;
  const Status late = server.Run(request);
  EXPECT_EQ(late.code(), Code::kTimeout);
  EXPECT_EQ(late.outcome(), kNotStarted);
  rig.RunFor(1s);
  EXPECT_EQ(Bytes(buffer.bytes()).text(), std::string(bytes.size(), '\0'));

  request.timeout = 20ms;
  EXPECT_EQ(server.Run(request).outcome(), kDone);

  // Its first bytes have left by then, and its last have not.
  near.After(6us, [&] { Cut(); });
  const Status cut = server.Run(request);
  EXPECT_FALSE(cut.ok());
  EXPECT_EQ(cut.outcome(), kUnknown);
}

TEST_P(Outcomes, OfAZeroCopyMessage) {
  const Acceptor listener(rig.Start("listener"), {});
  std::vector<Status::Outcome> outcomes;
  const auto connect = [&](const std::string& to) {
    return messaging::Connection::Connect(
               near, to,
               {.on_sent = [&](uint64_t,
                               const Status& status) { outcomes.push_back(status.outcome()); }},
               {.send_timeout = 100ms})
        .value();
  };
  const auto send = [&](messaging::Connection& connection) {
    const std::array<Bytes, 1> pieces{bytes};
    const size_t count = outcomes.size();
    EXPECT_TRUE(connection.SendZeroCopy({.memory = &memory, .pieces = pieces}, 0).ok());
    EXPECT_TRUE(rig.RunUntil([&] { return outcomes.size() > count; }));
  };

  messaging::Connection connection = connect(listener.address);
  send(connection);
  rig.cluster()->Cut("near", "listener");
  send(connection);
  messaging::Connection unheard = connect("nowhere:1");
  send(unheard);
  EXPECT_THAT(outcomes, ::testing::ElementsAre(kDone, kUnknown, kNotStarted));
}

TEST_P(Outcomes, AZeroCopyMessageThatThePeerCutsShortIsReleasedOnlyWhenNothingReadsIt) {
  internal::SimHardware slow;
  slow.bytes_per_second = 1e6;
  slow.mtu_bytes = 1024;
  Engine& sender = rig.Start("sender", {.faults = ""}, slow);
  Acceptor listener(rig.Start("listener", {}, slow), {});
  const Memory lent = sender.Register(bytes.data(), bytes.size()).value();
  std::optional<Status> sent;
  const auto on_sent = [&](uint64_t, const Status& status) {
    sent = status;
    rig.cluster()->oracle().Forbid(Bytes(bytes));
  };
  messaging::Connection connection =
      messaging::Connection::Connect(sender, listener.address, {.on_sent = on_sent}).value();
  const std::array<Bytes, 1> pieces{bytes};
  ASSERT_TRUE(connection.SendZeroCopy({.memory = &lent, .pieces = pieces}, 0).ok());
  rig.RunFor(50ms);
  listener.ends.at(0).connection = {};
  rig.RunFor(1s);
  EXPECT_EQ(sent.value().outcome(), kUnknown);
  EXPECT_THAT(rig.cluster()->oracle().violations(), ::testing::IsEmpty());
}

TEST_P(Outcomes, AZeroCopyMessageIsAnsweredAtItsDeadlineHoweverLongItsFenceTakes) {
  internal::SimHardware slow;
  slow.bytes_per_second = 1e4;
  slow.mtu_bytes = 1024;
  slow.command_time = 50ms;
  Engine& sender = rig.Start("sender", {}, slow);
  const Acceptor listener(rig.Start("listener", {}, slow), {});
  const Memory lent = sender.Register(bytes.data(), bytes.size()).value();
  std::vector<Duration> times;
  const auto note = [&](uint64_t, const Status& status) {
    EXPECT_EQ(status.outcome(), kUnknown);
    times.push_back(sender.now());
  };
  std::optional<Status> closed;
  const messaging::Handlers handlers{.on_sent = note,
                                     .on_closed = [&](const Status& status) { closed = status; },
                                     .on_failure = note};
  messaging::Connection connection =
      messaging::Connection::Connect(sender, listener.address, handlers, {.send_timeout = 2s})
          .value();
  const std::array<Bytes, 1> pieces{bytes};
  const Duration deadline = sender.now() + 2s;
  ASSERT_TRUE(connection.SendZeroCopy({.memory = &lent, .pieces = pieces}, 0).ok());
  ASSERT_TRUE(rig.RunUntil([&] { return closed.has_value(); }));
  EXPECT_THAT(times, ::testing::ElementsAre(deadline, ::testing::Gt(deadline + 50ms)));
  EXPECT_EQ(closed->outcome(), kUnknown);
}

TEST_P(Outcomes, ABatchWhoseNotificationThrewIsDone) {
  PoolAgent to(rig.Start("target"), std::string(64, '.'));
  to.on_notification = [] { throw std::runtime_error("no"); };
  PoolAgent from(rig.Start("initiator"), Pattern(64, 1));
  const transfer::Segment pool = from.agent.Open(to.address, "pool").value();
  const Status status = Finish(rig, Move(from, pool, {{0, 0, 64}}, {.notify = "ready"})).status;
  EXPECT_EQ(status.code(), Code::kHandlerFailed);
  EXPECT_EQ(status.outcome(), kDone);
}

TEST_P(Outcomes, ABlockingBatchWaitsForRoomUntilItsTimeout) {
  const PoolAgent to(rig.Start("target"), std::string(64, '.'));
  PoolAgent from(rig.Start("initiator"), Pattern(64, 1), {.max_batches = 1});
  const transfer::Segment pool = from.agent.Open(to.address, "pool").value();
  const transfer::Segment absent = from.agent.Open("nowhere:1", "pool").value();
  const auto stuck = Move(from, absent, {{0, 0, 64}}, {.timeout = 1s});
  const std::vector<transfer::Block> blocks{{0, 0, 64}};
  transfer::Batch batch{
      .memory = &from.memory, .segment = &pool, .blocks = blocks, .timeout = 300ms};

  const Duration began = from.engine.now();
  const Status busy = from.agent.Run(batch).status;
  EXPECT_EQ(busy.code(), Code::kBusy);
  EXPECT_EQ(busy.outcome(), kNotStarted);
  EXPECT_GE(from.engine.now() - began, 300ms);

  batch.timeout = 5s;
  EXPECT_EQ(from.agent.Run(batch).status.message(), "");
  EXPECT_EQ(Finish(rig, stuck).status.outcome(), kNotStarted);
  EXPECT_EQ(to.bytes, from.bytes);
}

TEST_P(Outcomes, ABlockingTokenRequestWaitsForRoom) {
  token::Agent client = token::Agent::Start(far).value();
  token::Agent server = token::Agent::Start(near).value();
  const token::Buffer buffer = client.Allocate(64).value();
  const token::Token token = client.Issue(buffer.memory(), token::Access::kWrite).value();
  const token::Request request{.token = token.text(), .memory = &memory, .bytes = 64};
  const auto ignore = [](const Status&) {};
  for (size_t i = 0; i < token::kMaxRequests; ++i) ASSERT_TRUE(server.Submit(request, ignore).ok());
  EXPECT_EQ(server.Submit(request, ignore).code(), Code::kBusy);
  EXPECT_EQ(server.Run(request).message(), "");
}

INSTANTIATE_TEST_SUITE_P(Device, Outcomes, ::testing::ValuesIn(SimDevices()), ParameterName);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Outcomes);

}  // namespace
}  // namespace fenceline::test
