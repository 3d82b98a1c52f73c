// Work that is large, stuck or hopeless leaves room for the rest.
#include <future>

#include "tests/support/transfer_pair.h"

namespace fenceline::test {
namespace {

stream::Sink Discard() {
  return {.write = [](uint64_t /*offset*/, Bytes /*bytes*/) { return Status(); }};
}

TEST(Fairness, ASmallBatchDoesNotWaitForAllOfALargeOne) {
  constexpr size_t kMegabyte = 1 << 20;
  Rig rig("sim:tcp");
  PoolAgent far(rig.Start("far"), std::string(kMegabyte, 'x'));
  PoolAgent near(rig.Start("near"), Pattern(kMegabyte, 1));
  const transfer::Segment pool = near.agent.Open(far.address, "pool").value();
  for (const size_t block_bytes : {kMegabyte, size_t{64}}) {
    const size_t count = block_bytes == 64 ? 100'000 : 128;
    const Duration began = near.engine.now();
    const auto large =
        Move(near, pool, std::vector<transfer::Block>(count, {.bytes = block_bytes}));
    EXPECT_TRUE(Finish(rig, Move(near, pool, {{.bytes = 4096}})).status.ok());
    const Duration small_time = near.engine.now() - began;
    EXPECT_TRUE(Finish(rig, large).status.ok());
    EXPECT_LT(small_time * 4, near.engine.now() - began);
  }
}

TEST(Fairness, LanesTakeTurnsAtADeviceWhoseQueueIsFull) {
  constexpr size_t kBytes = 1 << 20;
  Rig rig("sim:srd");
  PoolAgent first(rig.Start("first"), std::string(kBytes, 'x'));
  PoolAgent second(rig.Start("second"), std::string(kBytes, 'x'));
  PoolAgent near(rig.Start("near", {}, {.queue_depth = 4}), Pattern(kBytes, 1));
  const transfer::Segment one = near.agent.Open(first.address, "pool").value();
  const transfer::Segment two = near.agent.Open(second.address, "pool").value();
  const auto large = Move(near, one, std::vector<transfer::Block>(20'000, {.bytes = 4096}));
  rig.RunFor(1ms);
  EXPECT_TRUE(Finish(rig, Move(near, two, {{.bytes = 4096}})).status.ok());
  EXPECT_EQ(large->answers, 0);
}

TEST(Fairness, StreamsThatAreNotAnsweredStarveNoneThatIs) {
  Rig rig("sim:rc");
  Engine& far = rig.Start("far");
  std::vector<stream::Incoming> put_off;
  const auto receiver = stream::Receiver::Start(far, {}, [&](stream::Incoming incoming) {
    incoming.name() == "wanted" ? (void)incoming.Consume(Discard())
                                : put_off.push_back(std::move(incoming));
  });
  auto source = stream::Source::Connect(rig.Start("near"), far.Listen("far:1").value(),
                                        {.chunks = 4, .chunk_bytes = 1024})
                    .value();
  const std::string bytes(100'000, 'x');
  std::vector<stream::Writer> others;
  for (int count = 0; count < 20; ++count) {
    others.push_back(source.Open("later").value());
    rig.RunFor(1ms);
    EXPECT_TRUE(others.back().TryWriteAt(0, bytes).ok());
  }
  stream::Writer wanted = source.Open("wanted").value();
  EXPECT_TRUE(wanted.Append(bytes).ok());
  EXPECT_TRUE(wanted.Close().ok());
}

TEST(Fairness, ASinkThatIsStuckHoldsUpNoOtherStream) {
  Engine near = Open("sim").value();
  Engine far = Open("sim").value();
  const std::array<Runner, 2> runners{Runner(near), Runner(far)};
  std::promise<void> go_on;
  const std::shared_future<void> gate = go_on.get_future();
  std::atomic<int> stuck = 0;
  const auto receiver = stream::Receiver::Start(far, {.chunks = 4}, [&](stream::Incoming incoming) {
    stream::Sink sink = Discard();
    if (incoming.name() == "stuck") {
      sink.write = [&](uint64_t /*offset*/, Bytes /*bytes*/) {
        ++stuck;
        gate.wait();
        return Status();
      };
    }
    EXPECT_TRUE(incoming.Consume(sink).ok());
  });
  auto source =
      stream::Source::Connect(near, far.Listen("far:0").value(), {.chunks = 4, .chunk_bytes = 1024})
          .value();
  // It has both threads, and every chunk of both ends.
  stream::Writer first = source.Open("stuck").value();
  EXPECT_TRUE(first.Append(std::string(8 * size_t{1024}, 'x')).ok());
  while (stuck < 2) std::this_thread::yield();
  stream::Writer second = source.Open("free").value();
  EXPECT_TRUE(second.Append(std::string(100'000, 'y')).ok());
  EXPECT_TRUE(second.Close().ok());
  go_on.set_value();
  EXPECT_TRUE(first.Close().ok());
}

TEST(Fairness, AShardThatIsDownLeavesTheOthersTheirShareOfTheQueue) {
  Rig rig("sim:rc");
  const EchoServer server(rig.Start("server"), "server:1", {.shard = 1, .shards = 2});
  rpc::Client client =
      rpc::Client::Connect(rig.Start("client"),
                           {.shards = {"nobody:1", server.address}, .max_queued_bytes = 10'000})
          .value();
  const std::string request(1000, 'x');
  while (client.Start({.request = request}, [](auto& /*response*/) {}).ok()) {
  }
  EXPECT_TRUE(Finish(rig, Track(client, {.shard = 1, .request = request})).status.ok());
}

TEST(Fairness, AMillionCallsThatExpireTogetherAreEachAnsweredOnTime) {
  constexpr uint32_t kCalls = 1'000'000;
  Rig rig("sim:rc");
  Engine& engine = rig.Start("client");
  rpc::Client client =
      rpc::Client::Connect(engine, {.shards = {"nobody:1"}, .max_queued_calls = kCalls}).value();
  const Duration deadline = engine.now() + 1s;
  uint32_t on_time = 0;
  const auto on_response = [&](const rpc::Response& response) {
    const bool is_due = engine.now() >= deadline && engine.now() < deadline + 1ms;
    on_time += response.status.code() == Code::kTimeout && is_due ? 1 : 0;
  };
  for (uint32_t call = 0; call < kCalls; ++call) client.Start({.timeout = 1s}, on_response).value();
  rig.RunFor(2s);
  EXPECT_EQ(on_time, kCalls);
}

TEST(Fairness, CallsThatExpireTogetherDoNotHoldUpTheLoop) {
  constexpr uint32_t kCalls = 20'000;
  Rig rig("sim:rc");
  Engine& engine = rig.Start("client");
  rpc::Client client =
      rpc::Client::Connect(engine, {.shards = {"nobody:1"}, .max_queued_calls = kCalls}).value();
  std::map<uint64_t, uint32_t> answers_in_turn;
  const auto on_response = [&](auto&) { ++answers_in_turn[rig.cluster()->Turns(engine)]; };
  for (uint32_t call = 0; call < kCalls; ++call) client.Start({.timeout = 1s}, on_response).value();
  rig.RunFor(2s);
  EXPECT_GT(answers_in_turn.size(), 10U);
}

}  // namespace
}  // namespace fenceline::test
