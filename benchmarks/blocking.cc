// What a program gets with no tuning: blocking 64 B calls to `fenceline bench rpc --listen`.
//
//   blocking DEVICE ADDRESS [runner]
//
// It prints the milliseconds that opening took, and then the calls' mean and p99 in microseconds.
#include <fenceline/fenceline.h>
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  using Clock = std::chrono::steady_clock;
  using Microseconds = std::chrono::duration<double, std::micro>;
  const std::vector<std::string> words(argv + 1, argv + argc);

  const Clock::time_point start = Clock::now();
  fenceline::Engine engine = fenceline::Open(words.at(0)).value();
  const Microseconds opening = Clock::now() - start;

  std::optional<fenceline::Runner> runner;
  if (words.size() > 2) runner.emplace(engine);
  auto client = fenceline::rpc::Client::Connect(engine, {.shards = {words.at(1)}}).value();
  const std::string request(64, 'x');
  fenceline::rpc::Answer answer = client.Invoke({.request = request});

  std::vector<Microseconds> times;
  const Clock::time_point first = Clock::now();
  Clock::time_point last = first;
  while (last - first < std::chrono::seconds(1)) {
    client.Invoke({.request = request}, answer);
    if (!answer.status.ok()) throw fenceline::Error(answer.status);
    const Clock::time_point now = Clock::now();
    times.emplace_back(now - std::exchange(last, now));
  }
  std::ranges::sort(times);
  fmt::print("{} {} {}\n", opening.count() / 1000,
             Microseconds(last - first).count() / static_cast<double>(times.size()),
             times[times.size() * 99 / 100].count());
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
