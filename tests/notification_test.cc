// A batch reports its notification as done only if the peer has handled it, with all bytes in
// sight.
#include "tests/support/transfer_pair.h"

namespace fenceline::test {
namespace {

class Notifying : public ::testing::TestWithParam<std::string> {
 protected:
  std::shared_ptr<Moved> Notify() { return Move(from, pool, {{0, 0, 4096}}, {.notify = "ready"}); }

  // Its agent keeps each receipt.
  transfer::Agent StartDeferring() {
    const auto on_notification = [this](const transfer::Notification& news) {
      receipts.push_back(news.Defer());
      news.Defer().Confirm();  // A second receipt is empty.
      EXPECT_EQ(news.payload.text(), "ready");
    };
    return transfer::Agent::Start(far, {.on_notification = on_notification}).value();
  }

  Rig rig{GetParam()};
  Engine& far = rig.Start("target");
  std::string bytes = std::string(4096, '.');
  const Memory memory = far.Register(bytes.data(), bytes.size()).value();
  std::deque<transfer::Receipt> receipts;
  transfer::Agent agent = StartDeferring();
  transfer::Exposure exposure = agent.Expose("pool", memory).value();
  PoolAgent from{rig.Start("initiator"), Pattern(4096, 1)};
  transfer::Segment pool = from.agent.Open(far.Listen("127.0.0.1:0").value(), "pool").value();
};

TEST_P(Notifying, ABatchWaitsForItsReceiptAcrossARebuild) {
  const auto batch = Notify();
  ASSERT_TRUE(rig.RunUntil([&] { return receipts.size() == 1; }));
  ASSERT_TRUE(far.AdvanceEpoch(2).ok() && from.engine.AdvanceEpoch(2).ok());
  ASSERT_TRUE(
      rig.RunUntil([&] { return far.counters().at("transfer_notifications_repeated") > 0; }));
  rig.RunFor(20ms);
  EXPECT_EQ(batch->answers, 0);
  receipts[0].Confirm();
  EXPECT_EQ(Finish(rig, batch).notification, transfer::Fate::kDone);
  EXPECT_EQ(receipts.size(), 1U);
}

TEST_P(Notifying, AnAgentMayLeaveAsSoonAsItHasConfirmed) {
  const auto batch = Notify();
  ASSERT_TRUE(rig.RunUntil([&] { return receipts.size() == 1; }));
  receipts[0].Confirm();
  agent = {};
  EXPECT_EQ(Finish(rig, batch).status.message(), "");
}

TEST_P(Notifying, ADroppedReceiptFailsTheBatch) {
  const auto batch = Notify();
  ASSERT_TRUE(rig.RunUntil([&] { return receipts.size() == 1; }));
  receipts.clear();
  const transfer::Report report = Finish(rig, batch);
  EXPECT_EQ(report.status.code(), Code::kHandlerFailed);
  EXPECT_NE(report.notification, transfer::Fate::kDone);
}

TEST_P(Notifying, ACallbackThatThrowsFailsTheBatch) {
  from.on_notification = [] { throw std::runtime_error("cannot"); };
  pool = from.agent.Open(from.address, "pool").value();
  EXPECT_EQ(Finish(rig, Move(from, pool, {}, {.notify = ""})).status.code(), Code::kHandlerFailed);
}

TEST_P(Notifying, AnEmptyPartIsRefusedAndExposesNothing) {
  for (const Bytes part : {Bytes(), Bytes(bytes.data() + 16, 0)}) {
    const Status status = agent.Expose("part", memory, transfer::Access::kWrite, part).status();
    EXPECT_EQ(status.code(), Code::kInvalidArgument);
    EXPECT_THAT(status.message(), HasSubstr("`part` is empty"));
  }
}

INSTANTIATE_TEST_SUITE_P(Device, Notifying, ::testing::ValuesIn(AllDevices()), ParameterName);

TEST(Notification, ReceiptsMayBeHeldForLongAndConfirmedInAnyOrder) {
  Rig rig("sim:rc");
  Engine& far = rig.Start("target", {}, {.rails = 2});
  std::vector<transfer::Receipt> receipts;
  transfer::Agent agent =
      transfer::Agent::Start(
          far, {.on_notification = [&](const auto& news) { receipts.push_back(news.Defer()); }})
          .value();
  std::string bytes(1 << 20, '.');
  const Memory memory = far.Register(bytes.data(), bytes.size()).value();
  transfer::Exposure exposure = agent.Expose("pool", memory).value();
  PoolAgent from(rig.Start("initiator", {}, {.rails = 2}), Pattern(bytes.size(), 1));
  transfer::Segment pool = from.agent.Open(far.Listen("127.0.0.1:0").value(), "pool").value();
  ASSERT_TRUE(pool.WaitUntilReady(1s).ok());
  std::vector<std::shared_ptr<Moved>> batches;
  while (batches.size() < 3) {
    batches.push_back(Move(from, pool, {{0, 0, bytes.size()}}, {.notify = ""}));
    ASSERT_TRUE(rig.RunUntil([&] { return receipts.size() == batches.size(); }, 100ms));
  }
  exposure = {};
  rig.RunFor(10s);
  for (size_t i = batches.size(); i-- > 0;) {
    receipts[i].Confirm();
    EXPECT_EQ(Finish(rig, batches[i]).status.message(), "");
  }
  EXPECT_EQ(from.engine.counters().at("lanes_broken"), 0U);
}

// The lane is rebuilt while the target is in another callback, and the sender asks again.
TEST(Notification, ThatWasRepeatedAndThenDroppedIsNotDone) {
  Rig rig("sim:rc");
  PoolAgent to(rig.Start("target"), std::string(4096, '.'));
  PoolAgent from(rig.Start("initiator"), Pattern(4096, 1));
  transfer::Segment pool = from.agent.Open(to.address, "pool").value();
  ASSERT_TRUE(pool.WaitUntilReady(1s).ok());
  std::shared_ptr<Moved> batch;
  to.engine.After(0s, [&] {
    batch = Move(from, pool, {{0, 0, 4096}}, {.notify = "ready"});
    to.engine.RunFor(1s);
    EXPECT_TRUE(to.engine.AdvanceEpoch(2).ok());
    to.engine.RunFor(1s);
    to.exposure = {};
  });
  from.engine.After(1s, [&] { EXPECT_TRUE(from.engine.AdvanceEpoch(2).ok()); });
  ASSERT_TRUE(rig.RunUntil([&] { return batch != nullptr && batch->answers > 0; }));
  EXPECT_GT(to.engine.counters().at("transfer_notifications_repeated"), 0U);
  EXPECT_EQ(to.notifications.size(), 0U);
  EXPECT_EQ(batch->report.status.code(), Code::kStale);
  EXPECT_NE(batch->report.notification, transfer::Fate::kDone);
}

// The second rail dies at the sender at each moment in turn. The target hears nothing of that until
// it is asked, as its control frames are late.
TEST(Notification, WaitsForTheWritesOfARailThatHasDied) {
  uint64_t broken = 0;
  for (Duration when = 0us; when < 40us; when += 1us) {
    Rig rig("sim:rc");
    const sim::Hardware hardware{.rails = 2, .write_delay = 1h};
    PoolAgent to(rig.Start("target", {}, hardware), std::string(256 << 10, '.'));
    const std::string plan =
        "port-down rail=2 for=1h at=" + std::to_string((10ms + when).count()) + "ns";
    PoolAgent from(rig.Start("initiator", {.faults = plan}, hardware), Pattern(256 << 10, 1),
                   {.slice_bytes = 32 << 10});
    transfer::Segment pool = from.agent.Open(to.address, "pool").value();
    ASSERT_TRUE(pool.WaitUntilReady(1s).ok());
    rig.RunFor(10ms - from.engine.now());
    to.on_notification = [&] { EXPECT_TRUE(to.bytes == from.bytes) << plan; };
    const auto batch = Move(from, pool, {{0, 0, to.bytes.size()}}, {.notify = "ready"});
    EXPECT_EQ(Finish(rig, batch).status.message(), "");
    broken += from.engine.counters().at("lanes_broken");
  }
  EXPECT_GT(broken, 0U);
}

TEST(Notification, NoneComesAfterAnEarlierOneHasClosedTheEngine) {
  Rig rig("sim:rc");
  PoolAgent to(rig.Start("target"), ".");
  PoolAgent from(rig.Start("initiator"), "a");
  transfer::Segment pool = from.agent.Open(to.address, "pool").value();
  ASSERT_TRUE(pool.WaitUntilReady(1s).ok());
  bool closed = false;
  to.on_notification = [&] {
    EXPECT_FALSE(closed);
    if (to.notifications.size() > 1) return;
    to.engine.Close();
    closed = true;
  };
  for (int i = 0; i < 3; ++i) Move(from, pool, {}, {.notify = ""});
  EXPECT_TRUE(rig.RunUntil([&] { return closed; }));
}

TEST(WriteDelay, HidesAWriteUntilAnArrivalOrItsTimeIsUp) {
  Rig rig("sim:rc");
  PoolAgent to(rig.Start("target", {}, {.write_delay = 1s}), "..");
  PoolAgent from(rig.Start("initiator"), "ab");
  transfer::Segment pool = from.agent.Open(to.address, "pool").value();
  ASSERT_TRUE(Finish(rig, Move(from, pool, {{0, 0, 1}})).status.ok());
  EXPECT_EQ(to.bytes, "..");
  rig.RunFor(1s);
  EXPECT_EQ(to.bytes, "a.");
  ASSERT_TRUE(Finish(rig, Move(from, pool, {{1, 1, 1}}, {.notify = ""})).status.ok());
  EXPECT_EQ(to.bytes, "ab");
}

}  // namespace
}  // namespace fenceline::test
