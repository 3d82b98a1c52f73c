// crossing CPU CPU: prints the nanoseconds that a cache line takes from one processor to the other
// and back. Everything on shm depends on it, and a hypervisor may change it at any moment.
#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr int kSamples = 21;
constexpr int kTrips = 500;

void Pin(const std::string& cpu) {
  cpu_set_t only;
  CPU_ZERO(&only);
  CPU_SET(std::stoul(cpu), &only);
  sched_setaffinity(0, sizeof only, &only);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  alignas(128) std::atomic<int> ball = 0;
  const auto await = [&](int value) {
    while (ball.load(std::memory_order_acquire) != value) {
    }
  };
  Pin(words.at(1));
  const std::jthread other([&] {
    for (int trip = 0; trip < kSamples * kTrips; ++trip) {
      await(2 * trip + 1);
      ball.store(2 * trip + 2, std::memory_order_release);
    }
  });
  Pin(words.at(0));
  std::vector<std::chrono::nanoseconds> samples;
  for (int trip = 0; trip < kSamples * kTrips;) {
    const auto start = std::chrono::steady_clock::now();
    for (const int end = trip + kTrips; trip < end; ++trip) {
      ball.store(2 * trip + 1, std::memory_order_release);
      await(2 * trip + 2);
    }
    samples.push_back((std::chrono::steady_clock::now() - start) / kTrips);
  }
  std::ranges::sort(samples);
  fmt::print("{}\n", samples[kSamples / 2].count());
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
