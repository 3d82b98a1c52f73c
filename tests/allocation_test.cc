// A call allocates nothing, in us or in the provider, on either side.
#include <atomic>

#include "tests/support/transfer_pair.h"

namespace {
std::atomic<size_t> allocations = 0;
}

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define COUNTS_ALLOCATIONS
// NOLINTBEGIN: these are glibc's names.
extern "C" {
void* __libc_malloc(size_t size);
void* __libc_calloc(size_t count, size_t size);
void* malloc(size_t size) noexcept { return ++allocations, __libc_malloc(size); }
void* calloc(size_t count, size_t size) noexcept {
  return ++allocations, __libc_calloc(count, size);
}
}
// NOLINTEND
#endif

namespace fenceline::test {
namespace {

class Allocation : public ::testing::TestWithParam<std::string> {};

TEST_P(Allocation, NonePerCall) {
#ifndef COUNTS_ALLOCATIONS
  GTEST_SKIP() << "a sanitizer owns malloc";
#endif
  Rig rig(GetParam());
  const EchoServer echo(rig.Start("server"));
  Engine& engine = rig.Start("client");
  rpc::Client client = ReadyClient(rig, engine, {.shards = {echo.address}, .slots_per_lane = 2});
  const Runner runner(echo.engine);
  std::string bytes = Pattern(20'000, 1);
  const Memory memory = engine.Register(bytes.data(), bytes.size()).value();
  EXPECT_GT(allocations, 0U);

  rpc::Answer answer;
  size_t succeeded = 0;
  const auto work = [&](int rounds) {
    for (int round = 0; round < rounds; ++round) {
      // More than there are slots, so some wait in the queue.
      for (size_t i = 0; i < 8; ++i) {
        const rpc::Call call{.request = Bytes(bytes.data(), i % 2 == 0 ? 64 : bytes.size()),
                             .timeout = kPatience,
                             .memory = i == 3 ? &memory : nullptr};
        client
            .Start(
                call,
                [&](const rpc::Response& response) { succeeded += response.status.ok() ? 1 : 0; })
            .value();
      }
      const size_t target = succeeded + 8;
      client.Invoke({.request = bytes, .timeout = kPatience}, answer);
      engine.RunUntil([&] { return succeeded >= target; }, kPatience);
    }
  };
  work(300);
  const size_t before = allocations;
  work(1000);
  // A pool may still reach a new peak, more often on a busy machine. One a call would make 9,000.
  EXPECT_LT(allocations - before, 200U);
  EXPECT_EQ(succeeded, 1300U * 8);
}

TEST_P(Allocation, NonePerBlock) {
#ifndef COUNTS_ALLOCATIONS
  GTEST_SKIP() << "a sanitizer owns malloc";
#endif
  Rig rig(GetParam());
  PoolAgent to(rig.Start("target"), std::string(1 << 20, '.'));
  PoolAgent from(rig.Start("initiator"), Pattern(1 << 20, 1));
  const transfer::Segment pool = from.agent.Open(to.address, "pool").value();
  std::vector<transfer::Block> blocks;
  for (uint64_t at = 0; at < 1 << 20; at += 1024) blocks.push_back({at, at, 512});
  const auto work = [&](int rounds) {
    for (int round = 0; round < rounds; ++round) {
      const transfer::Op op = round % 2 == 0 ? transfer::Op::kWrite : transfer::Op::kRead;
      EXPECT_TRUE(Finish(rig, Move(from, pool, blocks, {.op = op})).status.ok());
    }
  };
  work(10);
  const size_t before = allocations;
  work(20);
  // The test itself makes a few for each batch. One for each block would make 20,000.
  EXPECT_LT(allocations - before, 300U);
}

TEST_P(Allocation, NonePerMessage) {
#ifndef COUNTS_ALLOCATIONS
  GTEST_SKIP() << "a sanitizer owns malloc";
#endif
  Rig rig(GetParam());
  Engine& host = rig.Start("receiver");
  uint64_t received = 0;
  messaging::Connection far;
  const messaging::Listener listener =
      messaging::Listener::Start(host, {}, [&](messaging::Request request) {
        far = request.Accept({.on_message = [&](const auto& /*message*/) { ++received; }}).value();
      }).value();
  messaging::Connection near =
      messaging::Connection::Connect(rig.Start("sender"), host.Listen("127.0.0.1:0").value(), {})
          .value();
  const std::string payload = Pattern(64, 1);
  const auto work = [&](uint64_t count) {
    EXPECT_TRUE(rig.RunUntil([&, end = received + count] {
      while (count > 0 && near.Coalesce({.data = payload}).ok()) --count;
      return received == end;
    }));
  };
  work(300'000);
  const size_t before = allocations;
  work(300'000);
  EXPECT_LT(allocations - before, 300U);
}

INSTANTIATE_TEST_SUITE_P(Device, Allocation, ::testing::ValuesIn(RealDevices()), ParameterName);

}  // namespace
}  // namespace fenceline::test
