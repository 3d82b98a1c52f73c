// Destroying things with work in flight.
#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "tests/support/rig.h"
#include "tests/support/traffic.h"
#include "transport/base/random.h"

namespace fenceline::test {
namespace {

// While one engine of a real device closes, nothing drives its peer.
EngineOptions BrieflyLingering() { return {.linger = 200ms}; }

class Lifetime : public ::testing::TestWithParam<std::string> {
 protected:
  Rig rig{GetParam()};
};

TEST_P(Lifetime, EveryOrderOfDestructionAnswersAndReleasesEveryCall) {
  std::array order{0, 1, 2, 3, 4, 5};
  // All 720 orders in virtual time. A real device waits out real timeouts, and takes every 53rd.
  const int stride = rig.cluster() != nullptr ? 1 : 53;
  for (int turn = 0; turn == 0 || std::ranges::next_permutation(order).found; ++turn) {
    if (turn % stride != 0) continue;
    SCOPED_TRACE(::testing::PrintToString(order));
    Rig pair(GetParam(), turn);
    EchoServer echo(pair.Start("server", BrieflyLingering()));
    Engine& engine = pair.Start("client");
    const rpc::ClientOptions options{.shards = {echo.address},
                                     .lanes = 1,
                                     .slots_per_lane = 3,
                                     .request_bytes = 40'000,
                                     .response_bytes = 40'000};
    rpc::Client client = ReadyClient(pair, engine, options);
    auto buffer = std::make_unique<std::array<char, 40'000>>();
    Memory memory = engine.Register(buffer.get(), buffer->size()).value();

    // One on the server, two on the wire, and one that waits for a slot.
    std::vector calls{Track(client, {.method = EchoServer::kHold, .timeout = kForever})};
    ASSERT_TRUE(pair.RunUntil([&] { return !echo.held.empty(); }));
    for (int i = 0; i < 3; ++i) {
      calls.push_back(Track(client, {.method = EchoServer::kHold,
                                     .request = *buffer,
                                     .timeout = kForever,
                                     .memory = &memory}));
    }
    const auto expect_all_finished = [&] {
      for (const auto& call : calls) {
        EXPECT_EQ(call->releases, 1);
        EXPECT_FALSE(call->status.ok());
      }
      if (order[0] <= 1) {
        EXPECT_EQ(calls.back()->status.code(), Code::kCancelled);
      }
    };
    const std::array<std::function<void()>, 6> destroy{
        [&] { engine = {}, expect_all_finished(); },
        [&] { client = {}, expect_all_finished(); },
        [&] { memory = {}, buffer.reset(); },
        [&] { echo.engine.Close(), echo.engine.Close(); },
        [&] { echo.server = {}; },
        [&] { echo.held.clear(); },
    };
    for (const int step : order) destroy.at(step)();
  }
}

// The seed draws the order, how far the work has come at each end, and which parts end inside
// callbacks, among them those that another end runs. Returns whether all promises were kept.
bool EndInSomeOrder(const std::string& device, const char* transport, uint64_t seed) {
  internal::Random random(seed);
  Rig rig(device, seed);
  std::unique_ptr<Traffic> traffic;
  std::vector<size_t> left;
  std::string story = std::string(transport) + ", seed " + std::to_string(seed) + ":";
  const auto end_next = [&](const char* where) {
    const auto next = left.begin() + static_cast<ptrdiff_t>(random.Below(left.size()));
    const size_t part = *next;
    left.erase(next);
    story += where + traffic->name(part);
    traffic->End(part);
    story += ")";
  };
  const double in_callbacks = std::array{0.0, 0.3, 1.0}.at(seed % 3);
  const auto in_callback = [&] {
    if (!left.empty() && random.Chance(in_callbacks)) end_next(" (in a callback: ");
  };
  const EngineOptions options{.linger = 20ms};
  Engine& near = rig.Start("near", options);
  traffic =
      Traffic::Start(transport, near, rig.Start("far", options), {.in_callback = in_callback});
  if (seed % 5 != 0) {
    traffic->Submit();
    EXPECT_TRUE(rig.RunUntil([&] { return traffic->idle(); })) << story;
  }
  left.resize(traffic->parts());
  std::iota(left.begin(), left.end(), 0);
  while (!left.empty()) {
    traffic->Submit();
    if (random.Chance(0.7)) rig.RunFor(1us * random.Below(random.Chance(0.7) ? 12 : 300));
    if (!left.empty() && !random.Chance(in_callbacks * 0.7)) end_next(" (");
  }
  const std::vector<std::string> violations = traffic->Finish();
  EXPECT_THAT(violations, ::testing::IsEmpty()) << story;
  return violations.empty();
}

TEST_P(Lifetime, EveryTransportEndsInAnyOrderAndFromItsCallbacks) {
  // A real device waits out real timeouts, because its peer stands still meanwhile.
  const uint64_t seeds = rig.cluster() != nullptr ? 80 : 1;
  for (const char* transport : kTransports) {
    for (uint64_t i = 0; i < seeds && EndInSomeOrder(GetParam(), transport, Seed() + i);) ++i;
  }
}

TEST_P(Lifetime, GatheredMemoryCanGoWhileItsClientIsStalled) {
  EchoServer echo(rig.Start("server", BrieflyLingering()));
  Engine& engine = rig.Start("client");
  rpc::Client client =
      ReadyClient(rig, engine, {.shards = {echo.address}, .response_bytes = 32 << 20});
  const auto call = Track(client, {.method = EchoServer::kHold, .timeout = kPatience});
  ASSERT_TRUE(rig.RunUntil([&] { return !echo.held.empty(); }));
  rig.Pause(engine);

  std::string table(32 << 20, 'a');
  Memory memory = echo.engine.Register(table.data(), table.size()).value();
  const Bytes all(table);
  bool released = false;
  ASSERT_TRUE(echo.held.front().Gather(memory, {&all, 1}, [&] { released = true; }).ok());
  memory = {};
  std::ranges::fill(table, 'b');
  rig.Resume(engine);
  EXPECT_EQ(Finish(rig, call).data.find('b'), std::string::npos);
  EXPECT_TRUE(rig.RunUntil([&] { return released; }));
}

TEST_P(Lifetime, ACallbackMayDestroyItsOwnClientServerOrEngine) {
  for (const bool whole_engine : {false, true}) {
    Engine& server_engine = rig.Start("server", BrieflyLingering());
    rpc::Server server;
    const auto handler = [&, token = std::make_shared<int>(7)](rpc::Request request) {
      (void)request.Reply("last words");
      whole_engine ? void(server_engine = {}) : void(server = {});
      EXPECT_EQ(*token, 7);
    };
    server = rpc::Server::Start(server_engine, {}, handler).value();
    Engine& engine = rig.Start("client");
    rpc::Client client = ReadyClient(
        rig, engine,
        {.shards = {server_engine.Listen("127.0.0.1:0").value()}, .lanes = 1, .slots_per_lane = 1});

    std::shared_ptr<Tracked> waiting;
    bool released = false;
    const auto on_response = [&](const rpc::Response& response) {
      const std::string before(response.data.text());
      whole_engine ? void(engine = {}) : void(client = {});
      EXPECT_EQ(waiting->releases, 1);
      EXPECT_EQ(response.data.text(), before);
    };
    client.Start({.timeout = kPatience}, on_response, [&] { released = true; }).value();
    waiting = Track(client, {.timeout = kForever});
    EXPECT_TRUE(rig.RunUntil([&] { return released; }));
  }
}

TEST_P(Lifetime, WhatOutlivesItsEngineSaysSo) {
  EchoServer echo(rig.Start("server", BrieflyLingering()));
  Engine& engine = rig.Start("client");
  rpc::Client client = ReadyClient(rig, engine, {.shards = {echo.address}});
  bool alarm_ran = false;
  engine.After(1h, [&] { alarm_ran = true; });
  engine.Close();
  EXPECT_FALSE(alarm_ran);
  EXPECT_EQ(client.Invoke({}).status.code(), Code::kClosed);
  EXPECT_EQ(client.Submit({}).get().status.code(), Code::kClosed);
  EXPECT_EQ(engine.Listen("127.0.0.1:0").status().code(), Code::kClosed);
  EXPECT_FALSE(engine.RunUntil([] { return false; }));
  EXPECT_EQ(rpc::Client().Invoke({}).status.code(), Code::kClosed);
}

TEST_P(Lifetime, AHandlerThatThrowsFailsItsCallAndIsLogged) {
  std::string log;
  Engine& server_engine =
      rig.Start("server", {.log_level = LogLevel::kError,
                           .on_log = [&](LogLevel, std::string_view line) { log += line; }});
  const rpc::Server server = rpc::Server::Start(server_engine, {}, [](rpc::Request) {
                               throw std::runtime_error("out of rows");
                             }).value();
  rpc::Client client = ReadyClient(rig, rig.Start("client"),
                                   {.shards = {server_engine.Listen("127.0.0.1:0").value()}});
  EXPECT_EQ(Finish(rig, Track(client, {.timeout = kPatience})).status.code(), Code::kHandlerFailed);
  ASSERT_TRUE(rig.RunUntil([&] { return !log.empty(); }));
  EXPECT_THAT(log, HasSubstr("out of rows"));
}

INSTANTIATE_TEST_SUITE_P(Device, Lifetime, ::testing::ValuesIn(AllDevices()), ParameterName);

}  // namespace
}  // namespace fenceline::test
