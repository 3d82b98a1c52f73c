// Fans a detector's readout out to three processes. The recorder must have every fragment, so it
// pushes back. The monitor is slow, and counts what is dropped. The display is killed and
// restarted.
//
//   readout [DEVICE]
#include <fenceline/fenceline.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <iostream>
#include <string>
#include <thread>

namespace {

namespace messaging = fenceline::messaging;
using namespace std::chrono_literals;

constexpr uint64_t kLink = 42;
constexpr uint8_t kEndOfRun = 1;
constexpr uint64_t kFragments = 200'000;

int Subscribe(const std::string& role, const std::string& device, const std::string& address) {
  fenceline::Engine engine = fenceline::Open(device).value();
  uint64_t fragments = 0;
  uint64_t dropped = 0;
  uint64_t next = 0;
  bool in_order = true;
  bool ended = false;
  const auto on_message = [&](const messaging::Message& message) {
    ended = ended || message.status == kEndOfRun;
    if (ended) return;
    uint64_t number = 0;
    std::memcpy(&number, message.data.data(), sizeof number);
    in_order = in_order && number >= next;
    next = number + 1;
    if (++fragments % 100 == 0 && role == "monitor") std::this_thread::sleep_for(1ms);
  };
  const auto overflow =
      role == "recorder" ? messaging::Overflow::kPushBack : messaging::Overflow::kDrop;
  messaging::Subscriber subscriber =
      messaging::Subscriber::Connect(
          engine, address,
          {.on_message = on_message,
           .on_dropped = [&](uint64_t count) { dropped += ended ? 0 : count; }},
          overflow)
          .value();
  if (const auto status = subscriber.Subscribe(kLink); !status.ok()) throw fenceline::Error(status);
  engine.RunUntil([&] { return ended; });
  std::cout << role + ": " + std::to_string(fragments) + " fragments, " + std::to_string(dropped) +
                   " dropped\n";
  return in_order && (role != "recorder" || fragments == kFragments) ? 0 : 1;
}

pid_t Spawn(const char* role, const std::string& device, const std::string& address) {
  const pid_t child = fork();
  if (child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  execl("/proc/self/exe", "readout", device.c_str(), role, address.c_str(), nullptr);
  _exit(127);
}

int Publish(const std::string& device) {
  fenceline::Engine engine = fenceline::Open(device).value();
  const std::string address = engine.Listen("127.0.0.1:0").value();
  size_t joined = 0;
  size_t subscribers = 0;
  bool writable = true;
  const auto on_subscription = [&](uint64_t /*tag*/, size_t count) {
    joined += count > subscribers ? 1 : 0;
    subscribers = count;
  };
  messaging::Publisher publisher =
      messaging::Publisher::Start(
          engine, {}, {.on_writable = [&] { writable = true; }, .on_subscription = on_subscription})
          .value();
  Spawn("recorder", device, address);
  Spawn("monitor", device, address);
  const pid_t display = Spawn("display", device, address);
  engine.RunUntil([&] { return joined == 3; }, 1min);

  std::array<uint64_t, 32> fragment{};
  for (uint64_t& number = fragment[0]; number < kFragments; ++number) {
    if (number == kFragments / 2) {
      kill(display, SIGKILL);
      waitpid(display, nullptr, 0);
      Spawn("display", device, address);
      engine.RunUntil([&] { return joined == 4; }, 1min);
    }
    // A publish that fails has reached nobody, so it is safe to repeat.
    while (!publisher.Coalesce({.tag = kLink, .data = fragment}).ok()) {
      writable = false;
      engine.RunUntil([&] { return writable; });
    }
  }
  // Those that drop may miss the end too, so it is repeated until all have left.
  int failures = 0;
  for (int left = 3; left > 0; engine.RunFor(10ms)) {
    static_cast<void>(publisher.Publish({.tag = kLink, .status = kEndOfRun}));
    int status = 0;
    left -= waitpid(-1, &status, WNOHANG) > 0 ? 1 : 0;
    failures += status != 0 ? 1 : 0;
  }
  return failures == 0 ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string device = argc > 1 ? argv[1] : "";
  return argc == 4 ? Subscribe(argv[2], device, argv[3]) : Publish(device);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
