// Runners, futures, worker threads and users' own loops, in real time.
#include <poll.h>

#include <atomic>
#include <list>
#include <thread>

#include "tests/support/rig.h"
#include "tests/support/traffic.h"
#include "transport/base/random.h"

namespace fenceline::test {
namespace {

// A server with a runner. It answers with its name and the request.
struct Served {
  Served(const std::string& device, const std::string& name)
      : engine(Open(device, {.log_level = LogLevel::kOff}).value()),
        address(engine.Listen("127.0.0.1:0").value()) {
    const auto handler = [this, name](rpc::Request request) {
      if (request.method() != EchoServer::kHold) {
        (void)request.Reply(name + std::string(request.data().text()));
        return;
      }
      workers.emplace_back(
          [request = std::move(request)]() mutable { (void)request.Reply(request.data()); });
    };
    server = rpc::Server::Start(engine, {}, handler).value();
  }

  Engine engine;
  std::string address;
  std::list<std::jthread> workers;
  rpc::Server server;
  Runner runner{engine};
};

class Threads : public ::testing::TestWithParam<std::string> {
 protected:
  Served served{GetParam(), ""};
  Engine engine = Open(GetParam(), {.log_level = LogLevel::kOff}).value();
  rpc::Client client = rpc::Client::Connect(engine, {.shards = {served.address}}).value();
};

TEST_P(Threads, ARegistrationEndsWhileTheThreadThatDrivesWaitsForItsCaller) {
  std::atomic<bool> asked = false;
  std::atomic<bool> registered = false;
  const std::jthread driver([&] {
    // The first look comes before it starts to drive.
    const auto done = [&, looks = 0]() mutable {
      if (++looks == 1) return false;
      asked = true;
      asked.notify_all();
      registered.wait(false);
      return true;
    };
    EXPECT_TRUE(engine.RunUntil(done, kPatience));
  });
  asked.wait(false);
  std::string bytes(4096, '.');
  EXPECT_TRUE(engine.Register(bytes.data(), bytes.size()).ok());
  registered = true;
  registered.notify_all();
}

TEST_P(Threads, AConnectionsDestructorWaitsUntilItsHandlersAreDestroyed) {
  const Runner runner(engine);
  std::atomic<bool> destroying = false;
  std::atomic<bool> destroyed = false;
  std::shared_ptr<void> capture(nullptr, [&](void* /*nothing*/) {
    destroying = true;
    destroying.notify_all();
    std::this_thread::sleep_for(50ms);
    destroyed = true;
  });
  messaging::Connection connection =
      messaging::Connection::Connect(engine, served.address,
                                     {.on_refused = [kept = std::move(capture)](const Status&) {}},
                                     {.connect_timeout = 10ms})
          .value();
  destroying.wait(false);
  connection = {};
  EXPECT_TRUE(destroyed);
}

TEST_P(Threads, WorkersAnswerLaterAndFuturesBecomeReady) {
  const Runner runner(engine);
  std::vector<std::future<rpc::Answer>> futures;
  futures.reserve(100);
  for (size_t i = 0; i < 100; ++i) {
    futures.push_back(client.Submit(
        {.method = EchoServer::kHold, .request = Pattern(i * 200, i), .timeout = kPatience}));
  }
  for (size_t i = 0; i < futures.size(); ++i) {
    EXPECT_TRUE(futures[i].get().text() == Pattern(i * 200, i));
  }
}

TEST_P(Threads, BlockingCallsShareAnEngineWithOrWithoutARunnerAndWaitOutBackPressure) {
  client = rpc::Client::Connect(
               engine,
               {.shards = {served.address}, .lanes = 1, .slots_per_lane = 2, .max_queued_calls = 1})
               .value();
  for (const bool with_runner : {false, true}) {
    std::optional<Runner> runner;
    if (with_runner) runner.emplace(engine);
    std::list<std::jthread> callers;
    for (uint64_t caller = 0; caller < 6; ++caller) {
      callers.emplace_back([&, caller] {
        for (uint64_t i = 0; i < 50; ++i) {
          const std::string request = Pattern(i * 150, caller * 1000 + i);
          const rpc::Answer answer = client.Invoke({.request = request, .timeout = kPatience});
          EXPECT_TRUE(answer.text() == request) << answer.status.message();
        }
      });
    }
  }
}

// Addresses are removed and inserted while threads write to two peers on one
// host.
TEST_P(Threads, EachCallReachesItsOwnPeerWhileAddressesComeAndGo) {
  const Served other(GetParam(), "other:");
  const Served passing(GetParam(), "passing:");
  rpc::Client other_client = rpc::Client::Connect(engine, {.shards = {other.address}}).value();
  const Runner runner(engine);
  std::list<std::jthread> writers;
  for (uint64_t writer = 0; writer < 8; ++writer) {
    writers.emplace_back([&, writer](const std::stop_token& stop) {
      const bool to_other = writer % 2 == 1;
      size_t succeeded = 0;
      for (uint64_t i = 0; !stop.stop_requested() || succeeded == 0; ++i) {
        const std::string request = Pattern(6000, writer << 32 | i);
        const rpc::Answer answer =
            (to_other ? other_client : client).Invoke({.request = request, .timeout = kPatience});
        if (answer.status.code() == Code::kInterrupted) continue;
        ASSERT_TRUE(answer.text() == (to_other ? "other:" : "") + request)
            << answer.status.message();
        ++succeeded;
      }
    });
  }
  for (int round = 0; round < 30; ++round) {
    rpc::Client visitor = rpc::Client::Connect(engine, {.shards = {passing.address}}).value();
    const rpc::Answer answer = visitor.Invoke({.request = "x", .timeout = kPatience});
    EXPECT_TRUE(answer.text() == "passing:x" || answer.status.code() == Code::kInterrupted)
        << answer.status.message();
    visitor.Submit({.request = Pattern(6000, 0)});  // In flight when its address goes.
  }
}

// The server's own thread never polls, and the library's does.
TEST_P(Threads, AnApplicationThatSleepsStillServesThroughItsRunner) {
  const std::string request = Pattern(1 << 20, 1);
  EXPECT_TRUE(client.Invoke({.request = request, .timeout = kPatience}).text() == request);
  // With no runner, nothing answers for it, and the deadline does.
  Engine nothing;
  served.runner = Runner(nothing);
  EXPECT_EQ(client.Invoke({.request = request, .timeout = 100ms}).status.code(), Code::kTimeout);
}

TEST_P(Threads, AUsersOwnLoopIsWokenByTheNetworkAndByOtherThreads) {
  std::atomic<int> answers = 0;
  const std::jthread caller([&] {
    for (int i = 0; i < 20; ++i) {
      while (answers < i) std::this_thread::sleep_for(1ms);
      const auto on_response = [&](const rpc::Response& response) {
        EXPECT_TRUE(response.status.ok());
        ++answers;
      };
      client
          .Start({.request = Pattern(static_cast<size_t>(i) * 1000, 1), .timeout = kPatience},
                 on_response)
          .value();
    }
  });
  pollfd polled{.fd = engine.descriptor().value(), .events = POLLIN};
  size_t rounds = 0;
  for (engine.Poll(); answers < 20; engine.Poll(), ++rounds) {
    poll(&polled, 1,
         static_cast<int>(
             std::chrono::ceil<std::chrono::milliseconds>(std::min(engine.Arm(), kPatience))
                 .count()));
  }
  EXPECT_LT(rounds, 5000U) << "the descriptor stays readable, so the loop spins";
}

TEST_P(Threads, ASlowCallbackDoesNotHoldUpABlockingCallElsewhere) {
  const Runner runner(engine);
  std::promise<void> entered;
  std::promise<void> finished;
  engine.After(0s, [&entered, until = finished.get_future()] {
    entered.set_value();
    until.wait();
  });
  entered.get_future().wait();
  EXPECT_EQ(client.Invoke({.request = "through", .timeout = kPatience}).text(), "through");
  finished.set_value();
}

TEST_P(Threads, ACallbackMayMakeABlockingCall) {
  std::string text;
  engine.After(0s,
               [&] { text = client.Invoke({.request = "nested", .timeout = kPatience}).text(); });
  EXPECT_TRUE(engine.RunUntil([&] { return !text.empty(); }, kPatience));
  EXPECT_EQ(text, "nested");
}

TEST_P(Threads, ClosingTheEngineEndsABlockedCall) {
  rpc::Client lost =
      rpc::Client::Connect(engine, {.shards = {served.address}, .service = "absent"}).value();
  auto blocked = std::async(std::launch::async, [&] { return lost.Invoke({.timeout = kForever}); });
  while (engine.counters().at("rpc_calls_started") == 0) std::this_thread::sleep_for(1ms);
  engine.Close();
  EXPECT_EQ(blocked.get().status.code(), Code::kCancelled);
}

// A loop that spins uses a whole processor for as long as we watch, however slow
// the machine is, so this needs no fine threshold.
TEST_P(Threads, ThirtyTwoIdleEnginesAndAStalledCallSleep) {
  const auto processor_time = [] {
    timespec now{};
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return std::chrono::seconds(now.tv_sec) + Duration(now.tv_nsec);
  };
  struct Idler {
    Engine engine;
    rpc::Client client;
    std::optional<Runner> runner;
  };
  std::list<Idler> idlers(32);
  for (Idler& idler : idlers) {
    idler.engine = Open(GetParam(), {.log_level = LogLevel::kOff}).value();
    idler.client = rpc::Client::Connect(idler.engine, {.shards = {served.address}}).value();
    idler.runner.emplace(idler.engine);
    ASSERT_TRUE(idler.client.Invoke({.timeout = kPatience}).status.ok());
  }
  Served stalled(GetParam(), "");
  client = rpc::Client::Connect(engine, {.shards = {stalled.address}}).value();
  ASSERT_TRUE(client.Invoke({.timeout = kPatience}).status.ok());
  Engine nothing;
  stalled.runner = Runner(nothing);

  const Duration before = processor_time();
  EXPECT_EQ(client.Invoke({.request = Pattern(100'000, 1), .timeout = 2s}).status.code(),
            Code::kTimeout);
  EXPECT_LT(processor_time() - before, 800ms);
  for (Idler& idler : idlers) EXPECT_TRUE(idler.client.Invoke({.timeout = kPatience}).status.ok());
}

// Two engines with a runner each, and callbacks that last long enough to be raced.
struct Driven {
  Driven(const std::string& device, const char* transport)
      : near(Open(device, options).value()),
        far(Open(device, options).value()),
        traffic(Traffic::Start(transport, near, far,
                               {.in_callback = [] { std::this_thread::sleep_for(50us); }})) {
    traffic->Submit();
    EXPECT_TRUE(BecomesIdle());
  }
  ~Driven() { EXPECT_THAT(traffic->Finish(), ::testing::IsEmpty()); }

  bool BecomesIdle() const {
    const auto limit = std::chrono::steady_clock::now() + kPatience;
    while (std::chrono::steady_clock::now() < limit) {
      if (traffic->idle()) return true;
      std::this_thread::sleep_for(1ms);
    }
    return false;
  }

  const EngineOptions options{
      .peer_timeout = kPatience, .log_level = LogLevel::kOff, .linger = 50ms};
  Engine near;
  Engine far;
  std::unique_ptr<Traffic> traffic;
  std::array<Runner, 2> runners{Runner(near), Runner(far)};
};

class EveryTransport : public ::testing::TestWithParam<std::string> {
#ifdef __SANITIZE_THREAD__
  void SetUp() override {
    if (GetParam() == "fabric:shm")
      GTEST_SKIP() << "libfabric hands its bounce buffers over by flags that TSan cannot see";
  }
#endif
};

TEST_P(EveryTransport, ServesSeveralThreadsAtOnce) {
  for (const char* transport : kTransports) {
    SCOPED_TRACE(transport);
    const Driven driven(GetParam(), transport);
    const size_t before = driven.traffic->succeeded();
    std::list<std::jthread> users;
    while (users.size() < 4) {
      users.emplace_back([&] {
        for (int i = 0; i < 8; ++i) {
          driven.traffic->Submit();
          EXPECT_EQ(driven.traffic->Exercise().message(), "") << transport;
        }
      });
    }
    users.clear();
    EXPECT_TRUE(driven.BecomesIdle());
    EXPECT_GT(driven.traffic->succeeded(), before);
  }
}

TEST_P(EveryTransport, EndsFromManyThreadsWhileOthersSubmitAndCallbacksRun) {
  for (const char* transport : kTransports) {
    SCOPED_TRACE(transport);
    for (uint64_t seed = 1; seed <= 3; ++seed) {
      const Driven driven(GetParam(), transport);
      Traffic& traffic = *driven.traffic;
      std::list<std::jthread> submitters;
      while (submitters.size() < 2) {
        submitters.emplace_back([&](const std::stop_token& stop) {
          for (; !stop.stop_requested(); std::this_thread::sleep_for(300us)) traffic.Submit();
        });
      }
      internal::Random random(seed);
      std::list<std::jthread> enders;
      for (size_t part = 0; part < traffic.parts(); ++part) {
        enders.emplace_back([&, part, delay = 1us * random.Below(4000)] {
          std::this_thread::sleep_for(delay);
          traffic.End(part);
        });
      }
    }
  }
}

TEST_P(EveryTransport, ClosingItsEnginesEndsItsBlockedCalls) {
  for (const char* transport : kTransports) {
    SCOPED_TRACE(transport);
    Driven driven(GetParam(), transport);
    std::atomic<int> rounds = 0;
    std::atomic<bool> closing = false;
    std::list<std::jthread> users;
    while (users.size() < 3) {
      users.emplace_back([&] {
        while (driven.traffic->Exercise().ok()) ++rounds, std::this_thread::sleep_for(100us);
        EXPECT_TRUE(closing) << transport;
        ++rounds;
      });
    }
    while (rounds < 3) std::this_thread::sleep_for(1ms);
    closing = true;
    const std::jthread closer([&] { driven.far.Close(); });
    driven.near.Close();
  }
}

std::vector<std::string> RealTimeDevices() {
  std::vector<std::string> devices = RealDevices();
  devices.emplace_back("sim");
  return devices;
}

INSTANTIATE_TEST_SUITE_P(Device, Threads, ::testing::ValuesIn(RealTimeDevices()), ParameterName);
INSTANTIATE_TEST_SUITE_P(Device, EveryTransport, ::testing::ValuesIn(RealTimeDevices()),
                         ParameterName);

}  // namespace
}  // namespace fenceline::test
