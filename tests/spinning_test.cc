// When a loop spins, and who moves the network while a Runner leads.
#include <future>
#include <thread>

#include "tests/support/rig.h"
#include "transport/runtime/spinner.h"

namespace fenceline::test {
namespace {

using internal::Spinner;

// How long it has polled, in `waits` waits. Each ends after `needs` in which the peer had a
// processor. The scheduler ignores every yield.
Duration Spun(Spinner& spinner, int waits, Duration needs, bool shares_processor) {
  internal::TimePoint now;
  Duration spun{};
  spinner.Begin(now);
  for (int wait = 0; wait < waits; ++wait) {
    Duration left = needs;
    for (; left > 0s && spinner.OnNoWork(now) != Spinner::Step::kSleep; now += 1us) {
      spun += 1us;
      if (!shares_processor) left -= 1us;
    }
    spinner.OnWork(now += left);
  }
  return spun;
}

TEST(Spinning, StopsWhileItHoldsUpThePeerAndResumesAfterwards) {
  Spinner spinner(50us);
  EXPECT_EQ(Spun(spinner, 1000, 5us, false), 5000us);
  EXPECT_LT(Spun(spinner, 10'000, 5us, true), 3000us);
  Spun(spinner, 300, 5us, false);
  EXPECT_EQ(Spun(spinner, 1000, 5us, false), 5000us);
}

TEST(Spinning, OffersItsProcessorAtOnceAfterATakerAndNotAtAllAfterOneThatKeptIt) {
  Spinner spinner(50us);
  internal::TimePoint now;
  // Returns how long a new wait spins before its first yield, which then takes `takes`.
  const auto first_offer = [&](Duration takes) {
    const internal::TimePoint start = now;
    spinner.Begin(now);
    while (spinner.OnNoWork(now) == Spinner::Step::kSpin) now += 1us;
    const Duration spun = now - start;
    spinner.OnYielded(now, now + takes);
    now += takes;
    return spun;
  };
  EXPECT_EQ(first_offer(5us), 15us);
  EXPECT_EQ(first_offer(500ns), 0us);
  EXPECT_EQ(first_offer(3ms), 15us);
  EXPECT_EQ(first_offer(0us), 50us);
}

TEST(Spinning, IsNotGivenUpBecauseOfIdleTime) {
  Spinner spinner(50us);
  Spun(spinner, 100, 1s, false);
  EXPECT_EQ(Spun(spinner, 10, 5us, false), 50us);
}

TEST(Spinning, ForEverNeverSleepsAndNoneAlwaysDoes) {
  Spinner always(kForever);
  Spinner never(0s);
  for (const Duration idle : {Duration(0s), Duration(1ms), Duration(1h)}) {
    EXPECT_NE(always.OnNoWork(internal::TimePoint(idle)), Spinner::Step::kSleep);
    EXPECT_EQ(never.OnNoWork(internal::TimePoint(idle)), Spinner::Step::kSleep);
  }
}

class BesideARunner : public ::testing::TestWithParam<std::string> {};

// Each engine calls the other from several threads, and serves it meanwhile.
TEST_P(BesideARunner, BlockingCallsLeaveCallbacksToItAndItGoesOnAfterwards) {
  struct Node {
    explicit Node(const std::string& device)
        : engine(Open(device, {.peer_timeout = kPatience}).value()) {}
    Engine engine;
    std::string address = engine.Listen("127.0.0.1:0").value();
    std::promise<std::thread::id> leader;
    std::shared_future<std::thread::id> leaders_id = leader.get_future();
    rpc::Server server = rpc::Server::Start(engine, {}, [this](rpc::Request request) {
                           EXPECT_EQ(std::this_thread::get_id(), leaders_id.get());
                           (void)request.Reply(request.data());
                         }).value();
    Runner runner{engine};
  };
  std::array<Node, 2> nodes{Node(GetParam()), Node(GetParam())};
  for (Node& node : nodes) {
    node.engine.After(0s, [&] { node.leader.set_value(std::this_thread::get_id()); });
    node.leaders_id.wait();
  }
  std::array clients{rpc::Client::Connect(nodes[0].engine, {.shards = {nodes[1].address}}).value(),
                     rpc::Client::Connect(nodes[1].engine, {.shards = {nodes[0].address}}).value()};
  const auto call = [&](size_t from, int count) {
    for (int i = 0; i < count; ++i) {
      const std::string request = Pattern(i % 50 == 0 ? 300'000 : 64, i);
      ASSERT_TRUE(clients[from].Invoke({.request = request, .timeout = kPatience}).text() ==
                  request);
    }
  };
  for (size_t turn = 0; turn < 20; ++turn) call(turn % 2, 10);
  std::vector<std::jthread> callers;
  while (callers.size() < 4) callers.emplace_back(call, callers.size() % 2, 300);
}

INSTANTIATE_TEST_SUITE_P(Device, BesideARunner, ::testing::ValuesIn(RealDevices()), ParameterName);

}  // namespace
}  // namespace fenceline::test
