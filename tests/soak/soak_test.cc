// Real processes run errands of all five transports for FENCELINE_SOAK_SECONDS. Some are killed and
// stopped at random, and the others are only kept busy. Those lose nothing, and leak nothing.
// There are about 600 strikes however long it runs, so a short run is a storm.
#include <fmt/core.h>

#include <csignal>
#include <filesystem>
#include <sstream>
#include <thread>

#include "tests/support/process.h"
#include "tests/support/rig.h"
#include "transport/base/random.h"

namespace fenceline::test {
namespace {

using Clock = std::chrono::steady_clock;
constexpr const char* kPeer = "tests/soak/peer";

struct Figures {
  uint64_t succeeded = 0;
  uint64_t lanes = 0;
  uint64_t registered_bytes = 0;
  uint64_t quarantined_bytes = 0;
  uint64_t displaced = 0;
  uint64_t allocated_bytes = 0;
};

Figures LastFigures(const Process& process) {
  Figures last;
  std::istringstream lines(process.out());
  for (std::string line; std::getline(lines, line);) {
    Figures next;
    std::istringstream(line) >> next.succeeded >> next.lanes >> next.registered_bytes >>
        next.quarantined_bytes >> next.displaced >> next.allocated_bytes;
    if (std::ranges::count(line, ' ') == 5) last = next;
  }
  return last;
}

bool Eventually(const std::function<bool()>& holds) {
  const auto limit = Clock::now() + 3min;
  while (!holds() && Clock::now() < limit) std::this_thread::sleep_for(500ms);
  return holds();
}

class Soak : public ::testing::TestWithParam<std::string> {
 protected:
  // Peers inherit it, so one that is struck before it has its handler does not die.
  static void SetUpTestSuite() { static_cast<void>(std::signal(SIGUSR1, SIG_IGN)); }

  // Each steady client has 2^24 numbers, and the frail ones share the upper half.
  std::string NextNumber() { return std::to_string((1U << 26) + (++starts_ << 15)); }

  void Restart(size_t victim) {
    std::optional<Process>& process = frail_[victim];
    if (process) {
      EXPECT_THAT(
          process->err(),
          ::testing::Not(::testing::ContainsRegex("internal error|Sanitizer|runtime error")));
    }
    process.reset();
    if (victim == 0) {
      process.emplace(std::vector<std::string>{kPeer, "serve", GetParam(), other_});
      if (other_.ends_with(":0")) other_ = process->FirstLine();
    } else {
      process.emplace(
          std::vector<std::string>{kPeer, "frail", GetParam(), NextNumber(), address_},
          std::vector<std::string>{victim == 1 ? "FENCELINE_FAULTS=completion-error rate=0.01"
                                               : "FENCELINE_FAULTS="});
    }
  }

  // Returns how often it has struck.
  int Harass(Duration length) {
    constexpr int kStrikes = 30;
    int strikes = 0;
    for (const auto end = Clock::now() + length; Clock::now() < end; ++strikes) {
      std::this_thread::sleep_for(Duration(random_.Below(2 * length.count() / kStrikes)));
      const size_t victim = random_.Below(frail_.size());
      const uint64_t pick = random_.Below(20);
      if (pick == 0) (random_.Chance(0.5) ? server_ : steady_.front()).Signal(SIGUSR1);
      if (pick == 1) frail_[victim]->Signal(SIGUSR1);
      if (pick >= 2 && pick < 14) frail_[victim]->Signal(pick < 7 ? SIGSTOP : SIGCONT);
      if (pick >= 14) Restart(victim);
    }
    return strikes;
  }

  internal::Random random_{Seed()};
  uint32_t starts_ = 0;
  Process server_{{kPeer, "serve", GetParam(), "127.0.0.1:0"}};
  const std::string address_ = server_.FirstLine();
  std::string other_ = "127.0.0.1:0";
  std::deque<Process> steady_;
  std::array<std::optional<Process>, 4> frail_;  // The first is a server.
};

TEST_P(Soak, HealthyPairsLoseNothingAndNothingLeaks) {
  const char* seconds = secure_getenv("FENCELINE_SOAK_SECONDS");
  const Duration length = 1s * std::stoi(seconds != nullptr ? seconds : "600");
  ASSERT_TRUE(Eventually([&] { return LastFigures(server_).registered_bytes > 0; }))
      << server_.err();
  const Figures at_first = LastFigures(server_);
  const size_t descriptors = OpenDescriptors(server_.pid());
  for (size_t victim = 0; victim < frail_.size(); ++victim) Restart(victim);
  for (const uint32_t number : {0U, 1U << 24}) {
    steady_.emplace_back(std::vector<std::string>{kPeer, "steady", GetParam(),
                                                  std::to_string(number), address_, other_});
  }
  const auto heap_kib = [&] { return StatusField(server_.pid(), "RssAnon"); };
  int strikes = 0;
  std::array<uint64_t, 2> least_heap_kib{UINT64_MAX,
                                         UINT64_MAX};  // In the second and last quarters.
  for (int part = 0; part < 20; ++part) {
    strikes += Harass(length / 20);
    if (part / 5 % 2 == 1)
      least_heap_kib[part / 10] = std::min(least_heap_kib[part / 10], heap_kib());
  }

  for (std::optional<Process>& process : frail_) process.reset();
  uint64_t succeeded = 0;
  for (Process& client : steady_) {
    client.Signal(SIGTERM);
    const Process::Ended ended = client.Wait();
    EXPECT_EQ(ended.status, 0);
    EXPECT_EQ(ended.err, "");
    EXPECT_GT(LastFigures(client).succeeded, 100U);
    succeeded += LastFigures(client).succeeded;
  }
  // What the dead have left goes when its timeouts have passed.
  EXPECT_TRUE(Eventually([&] {
    const Figures now = LastFigures(server_);
    return now.lanes <= 1 && now.quarantined_bytes == 0 &&
           now.registered_bytes == at_first.registered_bytes;
  })) << server_.out().substr(server_.out().size() - 100);
  // A device keeps its first endpoints.
  EXPECT_LE(OpenDescriptors(server_.pid()), descriptors + 32);
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // They keep what is freed.
  EXPECT_LT(least_heap_kib[1], least_heap_kib[0] * 3 / 2 + 16384);
#endif
  // The server remembers each call, to see that none runs twice.
  EXPECT_LT(LastFigures(server_).allocated_bytes,
            at_first.allocated_bytes + (4 << 20) + succeeded * 32);
  fmt::print(
      "{}: {} errands succeeded through {} strikes; the server displaced {} lanes, was resident "
      "with {} and then {} KiB, and has allocated {} KiB where it began with {}\n",
      GetParam(), succeeded, strikes, LastFigures(server_).displaced, least_heap_kib[0],
      least_heap_kib[1], LastFigures(server_).allocated_bytes >> 10,
      at_first.allocated_bytes >> 10);
  const std::string files = fmt::format("fenceline-{}-", server_.pid());
  server_.Signal(SIGTERM);
  const Process::Ended ended = server_.Wait();
  EXPECT_EQ(ended.status, 0);
  EXPECT_EQ(ended.err, "");
  for (const auto& entry : std::filesystem::directory_iterator("/dev/shm")) {
    EXPECT_THAT(entry.path().string(), ::testing::Not(HasSubstr(files)));
  }
}

INSTANTIATE_TEST_SUITE_P(Device, Soak, ::testing::ValuesIn(RealDevices()), ParameterName);

}  // namespace
}  // namespace fenceline::test
