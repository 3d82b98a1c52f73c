// A process of the soak test. Each prints a line of figures every second.
//   peer serve DEVICE ADDRESS          first prints its address
//   peer steady DEVICE NUMBER SERVER OTHER   every errand must succeed; it also calls OTHER
//   peer frail DEVICE NUMBER SERVER    its errands are doomed
// SIGUSR1 keeps its application busy for longer than the peer timeout. SIGTERM ends it in good
// order.
#include <fmt/core.h>
#include <malloc.h>

#include <csignal>
#include <cstdio>
#include <thread>

#include "chaos/errands.h"
#include "transport/base/random.h"

namespace fenceline::internal {
namespace {

using namespace std::chrono_literals;

volatile std::sig_atomic_t is_ending = 0;
volatile std::sig_atomic_t is_busy = 0;

ErrandOptions Options() {
  return {
      .most_bytes = size_t{512} << 10,
      .piece_bytes = size_t{64} << 10,
      .timeout = 60s,
      .slow_time = 1500ms,
      .doomed_time = 2ms,
      .on_violation = [](const std::string& what) { fmt::print(stderr, "FAILED: {}\n", what); }};
}

void Run(Engine& engine, const std::function<bool()>& step, const uint64_t& succeeded) {
  for (Duration next_line{}; step();) {
    engine.RunFor(10ms);
    if (is_busy != 0) std::this_thread::sleep_for(4s);
    is_busy = 0;
    if (engine.now() < next_line) continue;
    next_line = engine.now() + 1s;
    auto counters = engine.counters();
    const auto heap = mallinfo2();
    fmt::print("{} {} {} {} {} {}\n", succeeded, counters["lanes_open"],
               counters["registered_bytes"], counters["quarantined_bytes"],
               counters["lanes_displaced"], heap.uordblks + heap.hblkhd);
    static_cast<void>(std::fflush(stdout));
  }
}

void Serve(Engine& engine, const std::string& address) {
  fmt::print("{}\n", engine.Listen(address).value());
  ErrandServer server(engine, Options());
  for (size_t kind = 0; kind < Errand::kNames.size(); ++kind) {
    if (const Status status = server.Serve(static_cast<Errand::Kind>(kind)); !status.ok()) {
      throw Error(status);
    }
  }
  Run(engine, [] { return is_ending == 0; }, 0);
}

void RunErrands(Engine& engine, uint32_t number, const std::string& server,
                const std::string& other) {
  const bool is_steady = !other.empty();
  Random random(number);
  uint64_t succeeded = 0;
  size_t unfinished = 0;
  // It gives this process a neighbour too.
  const std::string request(200'000, 'x');
  rpc::Client of_other;
  if (is_steady)
    of_other = rpc::Client::Connect(engine, {.shards = {other}, .service = "echo"}).value();
  ErrandClient client(engine, server, number, Options());
  const auto step = [&] {
    for (int left = 3; left > 0 && unfinished < 8 && is_ending == 0; --left) {
      const Errand errand{
          .kind = static_cast<Errand::Kind>(random.Below(Errand::kNames.size())),
          .bytes = 1 + random.Below(random.Chance(0.1) ? Options().most_bytes : 8000),
          .other_way = random.Chance(0.5),
          .slow = random.Chance(0.005),
          .doomed = !is_steady || random.Chance(0.01)};
      ++unfinished;
      client.Start(errand, [&, errand](const Status& status) {
        --unfinished;
        succeeded += status.ok() ? 1 : 0;
        if (status.ok() || errand.doomed) return;
        fmt::print(stderr, "FAILED: a {}: {}\n",
                   Errand::kNames.at(static_cast<size_t>(errand.kind)), status.message());
      });
    }
    if (is_steady) (void)of_other.Start({.request = request, .timeout = 50ms}, [](auto&) {});
    return is_ending == 0 || unfinished > 0;
  };
  Run(engine, step, succeeded);
}

}  // namespace
}  // namespace fenceline::internal

int main(int argc, char** argv) try {
  using namespace fenceline;
  const std::vector<std::string> words(argv + 1, argv + argc);
  static_cast<void>(std::signal(SIGTERM, [](int) { internal::is_ending = 1; }));
  static_cast<void>(std::signal(SIGUSR1, [](int) { internal::is_busy = 1; }));
  Engine engine = Open(words.at(1), {.log_level = LogLevel::kError}).value();
  if (words.at(0) == "serve") {
    const auto echo = rpc::Server::Start(engine, {.service = "echo"}, [](rpc::Request request) {
      (void)request.Reply(request.data());
    });
    internal::Serve(engine, words.at(2));
  } else {
    internal::RunErrands(engine, std::stoul(words.at(2)), words.at(3),
                         words.at(0) == "steady" ? words.at(4) : "");
  }
} catch (const std::exception& error) {
  fmt::print(stderr, "FAILED: {}\n", error.what());
  return 1;
}
