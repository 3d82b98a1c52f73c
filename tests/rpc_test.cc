// Slot RPC as its users see it, on every device.
#include <algorithm>
#include <thread>

#include "tests/support/rig.h"

namespace fenceline::test {
namespace {

using rpc::Outcome;
constexpr uint32_t kHold = EchoServer::kHold;

class Rpc : public ::testing::TestWithParam<std::string> {
 protected:
  rpc::Client Connect(rpc::ClientOptions options = {}) {
    options.shards = {echo.address};
    return ReadyClient(rig, engine, options);
  }

  Tracked Call(rpc::Client& client, rpc::Call call) {
    call.timeout = kPatience;
    return Finish(rig, Track(client, call));
  }

  // Starts a call and takes its request from the server.
  std::pair<std::shared_ptr<Tracked>, rpc::Request> Held(rpc::Client& client,
                                                         Duration timeout = kPatience) {
    auto call = Track(client, {.method = kHold, .request = "held", .timeout = timeout});
    EXPECT_TRUE(rig.RunUntil([&] { return !echo.held.empty(); }));
    rpc::Request request = std::move(echo.held.front());
    echo.held.pop_front();
    return {call, std::move(request)};
  }

  bool Reaches(Engine& of, const std::string& counter, uint64_t value) {
    return rig.RunUntil([&] { return of.counters().at(counter) == value; });
  }

  Rig rig{GetParam()};
  EchoServer echo{rig.Start("server")};
  Engine& engine = rig.Start("client");
};

TEST_P(Rpc, EchoesEverySizeCopiedAndLent) {
  rpc::Client client = Connect();
  for (const size_t size : {0, 1, 64, 4047, 4048, 4049, 8144, 8145, 100'000, 1 << 20}) {
    std::string request = Pattern(size + 1, size);
    const Memory memory = engine.Register(request.data(), request.size()).value();
    for (const Memory* lent : {static_cast<const Memory*>(nullptr), &memory}) {
      const Tracked call = Call(client, {.request = Bytes(request.data(), size), .memory = lent});
      EXPECT_EQ(call.status.message(), "");
      EXPECT_EQ(call.outcome, Outcome::kRan);
      EXPECT_TRUE(call.data == request.substr(0, size)) << size;
    }
  }
}

TEST_P(Rpc, ACallIsOneOperationWhetherSmallOrLarge) {
  rpc::Client client = Connect();
  Call(client, {.request = "small"});
  Call(client, {.request = Pattern(500'000, 1)});
  EXPECT_EQ(engine.counters().at("operations_posted"), 2U);
}

TEST_P(Rpc, ACopiedRequestMayChangeAtOnceEvenIfItWaits) {
  rpc::Client client = rpc::Client::Connect(engine, {.shards = {echo.address}}).value();
  std::string request = "as it was";
  const auto call = Track(client, {.request = request, .timeout = kPatience});
  request.assign(request.size(), '!');
  EXPECT_EQ(call->answers, 0);
  EXPECT_EQ(Finish(rig, call).data, "as it was");
}

TEST_P(Rpc, ManyClientsReachTheRightShards) {
  EchoServer first(rig.Start("first"), "127.0.0.1:0", {.shard = 0, .shards = 2});
  EchoServer second(rig.Start("second"), "127.0.0.1:0", {.shard = 1, .shards = 2});
  std::vector<rpc::Client> clients;
  std::vector<std::shared_ptr<Tracked>> calls;
  for (int i = 0; i < 4; ++i) {
    clients.push_back(
        ReadyClient(rig, rig.Start("client" + std::to_string(i)),
                    {.shards = {first.address, second.address}, .slots_per_lane = 3}));
  }
  const auto payload = [](size_t i) { return Pattern(i % 5 == 0 ? 30'000 : i, i); };
  for (uint32_t i = 0; i < 300; ++i) {
    calls.push_back(
        Track(clients[i % 4],
              {.shard = i % 3 == 0 ? 0U : 1U, .request = payload(i), .timeout = kPatience}));
  }
  for (size_t i = 0; i < calls.size(); ++i) {
    EXPECT_TRUE(Finish(rig, calls[i]).data == payload(i)) << i;
  }
  EXPECT_EQ(first.served, 100U);
  EXPECT_EQ(second.served, 200U);
}

TEST_P(Rpc, PushesBackWhenSlotsAndQueueAreFull) {
  rpc::Client client =
      Connect({.lanes = 1, .slots_per_lane = 1, .max_queued_calls = 2, .max_queued_bytes = 10});
  auto [first, request] = Held(client);
  const auto ignore = [](const rpc::Response&) {
    ADD_FAILURE() << "a call that was refused got an answer";
  };
  const auto second = Track(client, {.request = "12345678", .timeout = kPatience});
  EXPECT_EQ(client.Start({.request = "123"}, ignore).status().code(), Code::kBusy);
  const auto third = Track(client, {.request = "12", .timeout = kPatience});
  const Status full = client.Start({}, ignore).status();
  EXPECT_EQ(full.code(), Code::kBusy);
  EXPECT_THAT(full.message(), HasSubstr("max_queued_calls"));
  (void)request.Reply();
  EXPECT_EQ(Finish(rig, second).data, "12345678");
  EXPECT_EQ(Finish(rig, third).data, "12");
}

TEST_P(Rpc, ADeadlineTellsNotRunFromOutcomeUnknown) {
  rpc::Client client = Connect({.lanes = 1, .slots_per_lane = 1});
  const auto sent = Track(client, {.method = kHold, .timeout = 1s});
  const Tracked waiting = Finish(rig, Track(client, {.timeout = 20ms}));
  EXPECT_EQ(waiting.status.code(), Code::kTimeout);
  EXPECT_EQ(waiting.outcome, Outcome::kNotRun);
  EXPECT_THAT(waiting.status.message(), HasSubstr("every slot was in use"));
  EXPECT_EQ(Finish(rig, sent).status.code(), Code::kTimeout);
  EXPECT_EQ(sent->outcome, Outcome::kUnknown);
  // The slot that the held call took comes back with the next generation.
  EXPECT_EQ(Call(client, {.request = "next"}).data, "next");
  EXPECT_EQ(echo.served, 2U);
}

TEST_P(Rpc, ACallThatIsLateAlreadyHoldsUpNoOther) {
  rpc::Client client = Connect();
  const auto late = Track(client, {.timeout = 0s});
  EXPECT_EQ(Call(client, {.request = "next"}).data, "next");
  EXPECT_EQ(late->outcome, Outcome::kNotRun);
  EXPECT_EQ(echo.served, 1U);
}

TEST_P(Rpc, CancelAnswersOnceAndFromTheLoop) {
  rpc::Client client = Connect({.lanes = 1, .slots_per_lane = 1});
  auto [sent, request] = Held(client);
  const auto waiting = Track(client, {.timeout = kPatience});
  EXPECT_TRUE(client.Cancel(waiting->id));
  EXPECT_TRUE(client.Cancel(sent->id));
  EXPECT_FALSE(client.Cancel(sent->id));
  EXPECT_EQ(sent->answers + waiting->answers, 0);
  (void)request.Reply("too late");
  EXPECT_EQ(Finish(rig, waiting).outcome, Outcome::kNotRun);
  EXPECT_EQ(Finish(rig, sent).outcome, Outcome::kUnknown);
  EXPECT_EQ(sent->status.code(), Code::kCancelled);

  const auto next = Track(client, {.request = "next", .timeout = kPatience});
  EXPECT_FALSE(client.Cancel(sent->id))
      << "an old id must not hit the call that has its record now";
  EXPECT_FALSE(client.Cancel(rpc::CallId{123456}));
  EXPECT_EQ(Finish(rig, next).data, "next");
}

TEST_P(Rpc, AResponseForARebuiltLaneIsRefusedAndCounted) {
  rpc::Client client = Connect({.lanes = 1, .slots_per_lane = 1});
  auto [call, request] = Held(client);
  client.Cancel(call->id);
  ASSERT_TRUE(Reaches(engine, "lanes_rebuilt", 1));
  auto [next, next_request] = Held(client);
  ASSERT_TRUE(Reaches(echo.engine, "lanes_open", 1));

  EXPECT_EQ(request.data().text(), "held");
  EXPECT_EQ(request.Reply("stale").code(), Code::kInterrupted);
  EXPECT_EQ(echo.engine.counters().at("rpc_responses_refused"), 1U);
  (void)next_request.Reply("fresh");
  EXPECT_EQ(Finish(rig, next).data, "fresh");
}

TEST_P(Rpc, RebuildingOneClientsLaneLeavesTheOthersAlone) {
  rpc::Client troubled = Connect({.lanes = 1});
  Engine& other_engine = rig.Start("other");
  rpc::Client other = ReadyClient(rig, other_engine, {.shards = {echo.address}});
  auto [slow, slow_request] = Held(other);
  for (uint64_t rebuilds = 1; rebuilds <= 3; ++rebuilds) {
    auto [call, request] = Held(troubled);
    troubled.Cancel(call->id);
    ASSERT_TRUE(Reaches(engine, "lanes_rebuilt", rebuilds));
    EXPECT_EQ(Call(other, {.request = "fine"}).data, "fine");
  }
  (void)slow_request.Reply("at last");
  EXPECT_EQ(Finish(rig, slow).data, "at last");
  EXPECT_EQ(other_engine.counters().at("lanes_broken"), 0U);
}

TEST_P(Rpc, ATimeoutSparesTheOtherCallsOfItsLane) {
  rpc::Client client = Connect({.lanes = 1});
  auto [slow, slow_request] = Held(client);
  auto [doomed, doomed_request] = Held(client);
  client.Cancel(doomed->id);
  ASSERT_TRUE(Reaches(engine, "lanes_rebuilt", 1));
  (void)slow_request.Reply("at last");
  EXPECT_EQ(Finish(rig, slow).data, "at last");
}

TEST_P(Rpc, HandlersMayAnswerInPlaceFailOrDrop) {
  rpc::Client client = Connect({.response_bytes = 8});
  auto [in_place, first] = Held(client);
  EXPECT_EQ(first.buffer().size(), 8U);
  std::ranges::copy(Bytes("in place"), first.buffer().begin());
  EXPECT_TRUE(first.Reply(first.buffer()).ok());
  EXPECT_EQ(first.Reply("again").code(), Code::kInvalidArgument);
  EXPECT_EQ(Finish(rig, in_place).data, "in place");

  auto [failed, second] = Held(client);
  EXPECT_TRUE(second.Fail("no such row\n\x1b[2J").ok());
  EXPECT_EQ(Finish(rig, failed).status.message(), "no such row\\x0a\\x1b[2J");
  EXPECT_EQ(failed->status.code(), Code::kHandlerFailed);
  EXPECT_EQ(failed->outcome, Outcome::kRan);

  auto [too_large, third] = Held(client);
  EXPECT_EQ(third.Reply("nine byte").code(), Code::kInvalidArgument);
  EXPECT_THAT(Finish(rig, too_large).status.message(), HasSubstr("raise its response_bytes"));

  const auto dropped = Held(client).first;
  EXPECT_THAT(Finish(rig, dropped).status.message(), HasSubstr("dropped"));
}

TEST_P(Rpc, GathersRowsFromRegisteredMemory) {
  std::string table = Pattern(1 << 20, 9);
  const Memory memory = echo.engine.Register(table.data(), table.size()).value();
  rpc::Client client = Connect({.response_bytes = 4 << 20});
  // One message; copied rows; rows straight from the table; and a mixture.
  for (const auto& [rows, short_row, long_row] :
       {std::tuple(3, 100, 100), {500, 512, 512}, {40, 20'000, 30'000}, {41, 7, 70'000}}) {
    auto [call, request] = Held(client);
    std::vector<Bytes> pieces;
    std::string expected;
    for (int row = 0; row < rows; ++row) {
      pieces.emplace_back(&table[row * 7919 % 900'000], row % 2 == 0 ? short_row : long_row);
      expected += pieces.back().text();
    }
    int releases = 0;
    ASSERT_TRUE(request.Gather(memory, pieces, [&] { ++releases; }).ok());
    EXPECT_TRUE(Finish(rig, call).data == expected) << rows;
    ASSERT_TRUE(rig.RunUntil([&] { return releases > 0; }));
    EXPECT_EQ(releases, 1);
  }

  auto [call, request] = Held(client);
  const Bytes outside(&table.back(), 2);
  EXPECT_EQ(request.Gather(memory, {&outside, 1}).code(), Code::kInvalidArgument);
  EXPECT_THAT(Finish(rig, call).status.message(), HasSubstr("outside the registered memory"));
}

TEST_P(Rpc, ALentRequestIsNotReadAfterItIsReleased) {
  rpc::Client client = Connect({.lanes = 1, .slots_per_lane = 1, .request_bytes = 32 << 20});
  Call(client, {});
  std::string request(32 << 20, 'a');
  const Memory memory = engine.Register(request.data(), request.size()).value();
  rig.Pause(echo.engine);
  const Tracked call = Finish(
      rig, Track(client, {.method = kHold, .request = request, .timeout = 1ms, .memory = &memory}));
  EXPECT_EQ(call.status.code(), Code::kTimeout);
  std::ranges::fill(request, 'b');
  rig.Resume(echo.engine);
  rig.RunFor(300ms);
  EXPECT_EQ(Call(client, {.request = "after"}).data, "after");
  for (const rpc::Request& held : echo.held) {
    EXPECT_EQ(held.data().text().find('b'), std::string_view::npos);
  }
}

TEST_P(Rpc, BadCallsAreRefusedWithTheRemedy) {
  rpc::Client client = Connect({.request_bytes = 4});
  const auto refusal = [&](const rpc::Call& call) {
    const rpc::Answer answer = client.Invoke(call);
    EXPECT_EQ(answer.status.code(), Code::kInvalidArgument);
    EXPECT_EQ(answer.outcome, Outcome::kNotRun);
    return answer.status.message();
  };
  std::string bytes = "1234";
  const Memory half = engine.Register(bytes.data(), 2).value();
  const Memory foreign = echo.engine.Register(bytes.data(), 4).value();
  EXPECT_THAT(refusal({.shard = 1}), HasSubstr("no shard 1"));
  EXPECT_THAT(refusal({.request = "12345"}), HasSubstr("raise request_bytes"));
  EXPECT_THAT(refusal({.request = bytes, .memory = &half}), HasSubstr("outside"));
  EXPECT_THAT(refusal({.request = bytes, .memory = &foreign}),
              HasSubstr("not registered with this engine"));

  const auto options_refusal = [&](const rpc::ClientOptions& options) {
    return rpc::Client::Connect(engine, options).status().message();
  };
  EXPECT_THAT(options_refusal({}), HasSubstr("number of shards"));
  EXPECT_THAT(options_refusal({.shards = {"nowhere"}}), HasSubstr("host:port"));
  EXPECT_THAT(options_refusal({.shards = {echo.address}, .slots_per_lane = 4097}),
              HasSubstr("1 to 4096"));
  EXPECT_THAT(rpc::Server::Start(echo.engine, {}, [](rpc::Request) {}).status().message(),
              HasSubstr("already serves"));
}

TEST_P(Rpc, AClientWaitsForAServerThatIsNotUpYet) {
  rpc::Client client =
      rpc::Client::Connect(engine, {.shards = {echo.address}, .service = "later"}).value();
  const auto patient = Track(client, {.request = "waited", .timeout = kPatience});
  ASSERT_TRUE(rig.RunUntil([&] {
    return client.WaitUntilReady(0s).message().find("does not serve 'later'") != std::string::npos;
  }));
  const EchoServer later(echo.engine, "127.0.0.1:0", {.service = "later"});
  EXPECT_EQ(Finish(rig, patient).data, "waited");
}

TEST_P(Rpc, AClientThatLeavesGivesEverythingBack) {
  {
    rpc::Client client = Connect();
    Call(client, {.request = Pattern(100'000, 1)});
  }
  for (Engine* side : {&engine, &echo.engine}) {
    for (const char* gauge :
         {"lanes_open", "registered_bytes", "quarantined_bytes", "peers_connected"}) {
      EXPECT_TRUE(Reaches(*side, gauge, 0)) << gauge;
    }
  }
}

TEST_P(Rpc, AnEngineCanCallItself) {
  rpc::Client client = rpc::Client::Connect(echo.engine, {.shards = {echo.address}}).value();
  const std::string request = Pattern(50'000, 2);
  EXPECT_TRUE(client.Invoke({.request = request, .timeout = kPatience}).text() == request);
}

// In virtual time, where every callback is brief.
TEST(RpcBundles, RepliesShareMessagesUnlessThatIsOffOrAnotherThreadSendsThem) {
  for (const auto& [allowed, from_worker] :
       {std::pair(true, false), {false, false}, {true, true}}) {
    Rig rig("sim:tcp");
    Engine& serving = rig.Start("server", {.bundle_calls = allowed});
    const std::string address = serving.Listen("127.0.0.1:0").value();
    const rpc::Server server = rpc::Server::Start(serving, {}, [&](rpc::Request request) {
                                 const auto reply = [&] { (void)request.Reply(request.data()); };
                                 from_worker ? std::thread(reply).join() : reply();
                               }).value();
    rpc::Client client = ReadyClient(rig, rig.Start("client"), {.shards = {address}, .lanes = 1});
    rig.RunFor(10ms);
    rig.Pause(serving);
    std::vector<std::shared_ptr<Tracked>> calls(8);
    for (size_t i = 0; i < calls.size(); ++i) calls[i] = Track(client, {.request = Pattern(i, i)});
    rig.RunFor(10ms);
    rig.Resume(serving);
    for (size_t i = 0; i < calls.size(); ++i) EXPECT_EQ(Finish(rig, calls[i]).data, Pattern(i, i));
    EXPECT_EQ(serving.counters().at("operations_posted") < calls.size(), allowed && !from_worker);
  }
}

INSTANTIATE_TEST_SUITE_P(Device, Rpc, ::testing::ValuesIn(AllDevices()), ParameterName);

}  // namespace
}  // namespace fenceline::test
