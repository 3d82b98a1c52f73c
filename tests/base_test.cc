// The small parts: what people type, frames, timers, callbacks and worker threads.
#include <sched.h>
#include <sys/wait.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <latch>
#include <thread>

#include "hw/executor.h"
#include "tests/support/rig.h"
#include "transport/base/text.h"
#include "transport/base/workers.h"
#include "transport/control/address.h"
#include "transport/core/frames.h"

namespace fenceline::test {
namespace {

using namespace internal;

TEST(Text, Sizes) {
  for (const auto& [text, bytes] : std::map<std::string, uint64_t>{{"4096", 4096},
                                                                   {"4k", 4096},
                                                                   {"4KiB", 4096},
                                                                   {" 4 K ", 4096},
                                                                   {"1 MB", 1'000'000},
                                                                   {"1m", 1 << 20},
                                                                   {"1.5kib", 1536},
                                                                   {"2G", 2ULL << 30},
                                                                   {"0", 0},
                                                                   {"64B", 64}}) {
    EXPECT_EQ(ParseSize(text).value(), bytes) << text;
    EXPECT_EQ(ParseSize(FormatSize(bytes)).value(), bytes);
  }
  for (const char* text : {"", "k", "-1", "1.5", "4 k b", "1e3", "0x10", "1..2k",
                           "99999999999999999999", "9999999999g"}) {
    EXPECT_THAT(ParseSize(text).status().message(), HasSubstr("such as 4096")) << text;
  }
}

TEST(Text, Times) {
  for (const auto& [text, time] : std::map<std::string, Duration>{{"200ms", 200ms},
                                                                  {"2s", 2s},
                                                                  {"0.1 S", 100ms},
                                                                  {"50us", 50us},
                                                                  {"2min", 120s},
                                                                  {"0", 0s},
                                                                  {".5s", 500ms}}) {
    EXPECT_EQ(ParseDuration(text).value(), time) << text;
    EXPECT_EQ(ParseDuration(FormatDuration(time)).value(), time);
  }
  for (const char* text : {"", "200", "-1s", "s", "1 fortnight", "99999999999h"}) {
    EXPECT_FALSE(ParseDuration(text).ok()) << text;
  }
}

TEST(Text, Addresses) {
  EXPECT_EQ(ParseAddress("[fe80::1%eth0]:80")->host, "fe80::1%eth0");
  EXPECT_EQ(ParseAddress("node-7.example:65535")->port, 65535);
  for (const char* text : {"", "host", ":80", "host:", "host:65536", "host:-1", "::1:80", "[::1]",
                           "a b:1", "tcp://a:1"}) {
    EXPECT_THAT(ParseAddress(text).status().message(), HasSubstr("write host:port")) << text;
  }
}

TEST(Open, NamesTheNearestDeviceAndTheBadOption) {
  EXPECT_THAT(Open("tpc").status().message(), HasSubstr("did you mean 'tcp'"));
  EXPECT_THAT(Open("fabric").status().message(), HasSubstr("fabric:PROVIDER"));
  EXPECT_THAT(Open("fabric:nonesuch").status().message(), HasSubstr("no provider 'nonesuch'"));
  EXPECT_THAT(Open("sim:warp").status().message(), HasSubstr("rc, srd"));
  EXPECT_THAT(Open("sim", {.peer_timeout = 0s}).status().message(), HasSubstr("peer_timeout"));
  EXPECT_THAT(
      Open("sim", {.configuration = {{"key", std::string(40'000, 'x')}}}).status().message(),
      HasSubstr("digest"));
  EXPECT_EQ(Open(" TCP_RDM ")->device(), "tcp-rdm");
  EXPECT_EQ(Open("auto")->device(), "tcp");
}

TEST(Frames, KeepTheirLayoutAndRejectEveryTruncation) {
  std::string bytes;
  EncodeFrame({.type = FrameType::kLaneClose,
               .from = Incarnation{0x0102},
               .to = Incarnation{3},
               .epoch = Epoch{4},
               .ending = Ending::kDisplaced,
               .reason = "bye",
               .lane = Generation{5},
               .drain = Drain::kDirty},
              bytes);
  using namespace std::string_literals;
  EXPECT_EQ(
      bytes,
      "\7\0\25\2\1\0\0\0\0\0\0\3\0\0\0\0\0\0\0\4\0\0\0\0\0\0\0\5\0\0\0\0\0\0\0\2\2\3\0\0\0bye"s);
  EXPECT_EQ(DecodeFrame(bytes).value_or(Frame()).reason, "bye");
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_FALSE(DecodeFrame(bytes.substr(0, size)));
  }
}

TEST(Timers, ExpireByTimeAndThenInTheOrderTheyWereSet) {
  TimerQueue queue;
  Random random(1);
  std::deque<Timer> timers;
  std::vector<std::pair<uint64_t, int>> expected;
  std::vector<std::pair<uint64_t, int>> expired;
  for (int i = 0; i < 500; ++i) {
    const uint64_t when = random.Below(40);
    timers.emplace_back(queue, [&expired, when, i] { expired.emplace_back(when, i); })
        .Set(TimePoint(Duration(when)));
    if (i % 3 != 0) expected.emplace_back(when, i);
  }
  for (int i = 0; i < 500; i += 3) timers[i].Cancel();
  queue.Expire(TimePoint(1s));
  std::ranges::sort(expected);
  EXPECT_EQ(expired, expected);
}

TEST(Callback, OwnsSmallAndLargeCaptures) {
  const auto token = std::make_shared<int>(0);
  {
    Callback<void(int)> small = [token](int step) { *token += step; };
    Callback<void(int)> large = [token, padding = std::array<int, 50>{1}](int step) {
      *token += step * padding[0];
    };
    std::swap(small, large);
    small(1);
    large(2);
    EXPECT_EQ(token.use_count(), 3);
  }
  EXPECT_EQ(*token, 3);
  EXPECT_EQ(token.use_count(), 1);
}

TEST(Workers, RunJobsSideBySideWithSignalsBlockedAndFinishThemAll) {
  std::latch all_begun(3);
  std::atomic<int> finished = 0;
  {
    Workers workers(3, "test");
    for (int job = 0; job < 20; ++job) {
      workers.Run([&, job] {
        if (job < 3) all_begun.arrive_and_wait();
        sigset_t blocked;
        pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
        finished += sigismember(&blocked, SIGINT);
      });
    }
  }
  EXPECT_EQ(finished, 20);
}

TEST(Workers, InheritNeitherAPinNorAPolicy) {
  cpu_set_t process;
  ASSERT_EQ(sched_getaffinity(0, sizeof process, &process), 0);
  cpu_set_t cpus{};
  int policy = -1;
  std::thread([&] {
    cpu_set_t pin{};
    CPU_SET(sched_getcpu(), &pin);
    ASSERT_EQ(sched_setaffinity(0, sizeof pin, &pin), 0);
    // Unlike SCHED_FIFO, it needs no privilege. A sandbox may refuse it all the same.
    const sched_param priority{};
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &priority);
    Workers(1, "test").Run([&] {
      sched_getaffinity(0, sizeof cpus, &cpus);
      policy = sched_getscheduler(0);
    });
  }).join();
  EXPECT_TRUE(CPU_EQUAL(&cpus, &process));
  EXPECT_EQ(policy, SCHED_OTHER);
}

TEST(Workers, AForkedChildDoesNotWaitForThreadsThatItLacks) {
  std::latch child_has_ended(1);
  auto workers = std::make_unique<Workers>(1, "test");
  workers->Run([&] { child_has_ended.wait(); });
  const pid_t child = fork();
  if (child == 0) {
    workers = nullptr;
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  child_has_ended.count_down();
  EXPECT_EQ(status, 0);
}

TEST(Executor, LookUpsTakeAtMost64ThreadsAndHoldUpNoCommand) {
  const std::unique_ptr<Executor> executor = MakeThreadedExecutor().value();
  std::latch peers_answer(1);
  std::atomic<int> begun = 0;
  const auto look_up = [&] {
    ++begun;
    peers_answer.wait();
  };
  for (int job = 0; job < 100; ++job) executor->Start({kLookUpJob, look_up, [] {}});
  bool command_ended = false;
  executor->Start({kCommandJob, [] {}, [&] { command_ended = true; }});
  const TimePoint limit = std::chrono::steady_clock::now() + kPatience;
  while ((!command_ended || begun < 64) && std::chrono::steady_clock::now() < limit) {
    executor->Poll({});
  }
  std::this_thread::sleep_for(20ms);
  EXPECT_TRUE(command_ended);
  EXPECT_EQ(begun, 64);
  peers_answer.count_down();
  executor->Finish();
  EXPECT_EQ(begun, 100);
}

}  // namespace
}  // namespace fenceline::test
