// Futures and bundled sends get on, although the application does not drive the loop.
#include <thread>

#include "tests/support/transfer_pair.h"

namespace fenceline::test {
namespace {

class Futures : public ::testing::TestWithParam<std::string> {
 protected:
  rpc::Client Connect() { return rpc::Client::Connect(engine, {.shards = {echo.address}}).value(); }

  Rig rig{GetParam()};
  EchoServer echo{rig.Start("server")};
  Engine& engine = rig.Start("client");
  const Runner serving{echo.engine};
};

TEST_P(Futures, AreAnsweredThoughNothingDrivesTheLoop) {
  rpc::Client client = Connect();
  std::string large = Pattern(100'000, 1);
  const Memory memory = engine.Register(large.data(), large.size()).value();
  // More than there are slots.
  std::vector<rpc::Future> futures(40);
  for (rpc::Future& future : futures) {
    future = client.Submit({.request = large, .timeout = kPatience, .memory = &memory});
  }
  for (rpc::Future& future : futures) EXPECT_TRUE(future.get().text() == large);
  const rpc::Answer late = client.Submit({.method = EchoServer::kHold, .timeout = 20ms}).get();
  EXPECT_EQ(late.status.code(), Code::kTimeout);
}

TEST_P(Futures, AreAnsweredInsideACallback) {
  rpc::Client client = Connect();
  std::string answer;
  engine.After(0s, [&] {
    answer = client.Submit({.request = "nested", .timeout = kPatience}).get().text();
  });
  ASSERT_TRUE(engine.RunUntil([&] { return !answer.empty(); }, kPatience));
  EXPECT_EQ(answer, "nested");
}

// The receiver's destructor waits for the sink, and the sink for the future.
TEST_P(Futures, AreAnsweredWhileACallbackWaitsInADestructor) {
  if (rig.cluster() != nullptr) GTEST_SKIP() << "a simulated cluster belongs to one thread";
  rpc::Client client = Connect();
  stream::Receiver receiver;
  std::string answer;
  bool destroyed = false;
  const auto write = [&](uint64_t /*offset*/, Bytes /*bytes*/) {
    std::promise<void> in_callback;
    engine.After(0s, [&] { in_callback.set_value(), receiver = {}, destroyed = true; });
    in_callback.get_future().wait();
    answer = client.Submit({.request = "from a sink", .timeout = kPatience}).get().text();
    return Status();
  };
  receiver = stream::Receiver::Start(engine, {}, [&](stream::Incoming incoming) {
               EXPECT_TRUE(incoming.Consume({.write = write}).ok());
             }).value();
  auto source = stream::Source::Connect(echo.engine, engine.Listen("127.0.0.1:0").value()).value();
  stream::Writer writer = source.Open("name").value();
  ASSERT_TRUE(writer.Append("bytes").ok());
  ASSERT_TRUE(engine.RunUntil([&] { return destroyed; }, kPatience));
  EXPECT_EQ(answer, "from a sink");
}

TEST_P(Futures, AreReadyOnceTheirClientOrEngineHasGone) {
  for (const bool closes_engine : {false, true}) {
    rpc::Client client = Connect();
    std::future<rpc::Answer> future = client.Submit({.method = EchoServer::kHold, .timeout = 1h});
    closes_engine ? engine.Close() : void(client = {});
    ASSERT_EQ(future.wait_for(0s), std::future_status::ready);
    EXPECT_EQ(future.get().status.code(), Code::kCancelled);
    EXPECT_EQ(client.Submit({}).get().status.code(), Code::kClosed);
  }
}

INSTANTIATE_TEST_SUITE_P(Device, Futures, ::testing::ValuesIn(AllDevices()), ParameterName);

// Runs `first` and then an empty callback in one round, with bundling in force. A real engine
// starts that after many brief callbacks.
void RunBundled(Engine& engine, const std::function<void()>& first) {
  int due = 20'000;
  for (int i = due; i > 0; --i) engine.After(0s, [&] { --due; });
  ASSERT_TRUE(engine.RunUntil([&] { return due == 0; }, kPatience));
  due = 2;
  engine.After(0s, [&] { first(), --due; });
  engine.After(0s, [&] { --due; });
  ASSERT_TRUE(engine.RunUntil([&] { return due == 0; }, 2 * kPatience));
}

TEST(HeldSends, LeaveWhileTheirCallbackWaitsForTheEffect) {
  Rig rig("tcp");
  Engine& serving = rig.Start("server");
  Engine& engine = rig.Start("client");
  std::promise<void> arrived;
  const rpc::Server server = rpc::Server::Start(serving, {}, [&](rpc::Request /*request*/) {
                               arrived.set_value();
                             }).value();
  rpc::Client client =
      ReadyClient(rig, engine, {.shards = {serving.Listen("127.0.0.1:0").value()}});
  const Runner runner(serving);
  RunBundled(engine, [&] {
    Track(client, {.timeout = kPatience});
    EXPECT_EQ(arrived.get_future().wait_for(kPatience), std::future_status::ready);
  });
}

TEST(HeldSends, LeaveIfTheirCallbackHasBeenBlockedForLong) {
  Rig rig("tcp");
  EchoServer echo(rig.Start("server"));
  Engine& engine = rig.Start("client");
  rpc::Client client = ReadyClient(rig, engine, {.shards = {echo.address}});
  RunBundled(engine, [&] {
    std::this_thread::sleep_for(400ms);
    Track(client, {.timeout = kPatience});
    EXPECT_TRUE(echo.engine.RunUntil([&] { return echo.served == 1; }, kPatience));
  });
}

TEST(HeldSends, ABatchLeavesWhileItsCallbackWaitsForTheEffect) {
  Rig rig("tcp");
  const PoolAgent far(rig.Start("far"), "yy");
  PoolAgent near(rig.Start("near"), "x");
  const transfer::Segment segment = near.agent.Open(far.address, "pool").value();
  ASSERT_TRUE(Finish(rig, Move(near, segment, {{.bytes = 1}})).status.ok());
  RunBundled(near.engine, [&] {
    Move(near, segment, {{.local = 0, .remote = 1, .bytes = 1}});
    EXPECT_TRUE(far.engine.RunUntil([&] { return far.bytes[1] == 'x'; }, kPatience));
  });
}

TEST(Waking, EndsASleepOnceAndTheLoopSleepsAgain) {
  Engine engine = Open("tcp").value();
  std::atomic<bool> done = false;
  std::atomic<int> looks = 0;
  const std::jthread waker([&] {
    for (const bool last : {false, true}) {
      std::this_thread::sleep_for(100ms);
      done = last;
      engine.Wake();
    }
  });
  const Duration start = engine.now();
  EXPECT_TRUE(engine.RunUntil([&] { return ++looks, done.load(); }, kPatience));
  EXPECT_LT(engine.now() - start, kPatience);
  EXPECT_LT(looks, 5000);
}

// The engine's clock runs on while its callback is blocked in another engine's call.
TEST(HeldSends, AreNotPostedAfterTheirDeadline) {
  Rig rig("sim:rc");
  EchoServer echo(rig.Start("server"));
  Engine& engine = rig.Start("client");
  rpc::Client client = ReadyClient(rig, engine, {.shards = {echo.address}, .lanes = 1});
  std::shared_ptr<Tracked> hasty;
  std::shared_ptr<Tracked> patient;
  RunBundled(engine, [&] {
    hasty = Track(client, {.timeout = 1ms});
    patient = Track(client, {.timeout = kPatience});
    rig.Pause(engine);
    echo.engine.RunFor(2ms);
    rig.Resume(engine);
  });
  EXPECT_EQ(Finish(rig, hasty).status.code(), Code::kTimeout);
  EXPECT_EQ(hasty->outcome, rpc::Outcome::kNotRun);
  EXPECT_EQ(Finish(rig, patient).status.message(), "");
  EXPECT_EQ(echo.served, 1U);
}

TEST(WaitingWork, IsNotPostedAfterItsDeadline) {
  Rig rig("sim:rc");
  EchoServer echo(rig.Start("server"));
  Engine& engine = rig.Start("client", {}, {.queue_depth = 1});
  rpc::Client client = ReadyClient(rig, engine, {.shards = {echo.address}, .lanes = 1});
  rig.Pause(engine);
  const auto posted = Track(client, {.timeout = kPatience});
  const auto refused_by_the_device = Track(client, {.timeout = 1ms});
  rig.RunFor(2ms);
  rig.Resume(engine);
  EXPECT_EQ(Finish(rig, refused_by_the_device).outcome, rpc::Outcome::kNotRun);
  EXPECT_EQ(Finish(rig, posted).status.message(), "");
  EXPECT_EQ(echo.served, 1U);
}

}  // namespace
}  // namespace fenceline::test
