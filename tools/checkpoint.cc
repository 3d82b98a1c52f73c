#include "tools/checkpoint.h"

#include <algorithm>
#include <csignal>

#include "checkpoint/receive.h"
#include "checkpoint/send.h"
#include "open.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::tools {
namespace {

using checkpoint::Extras;
using checkpoint::Links;
using checkpoint::Progress;

class TerminalMonitor final : public checkpoint::Monitor {
 public:
  // An error's message must not follow the progress on its line.
  ~TerminalMonitor() { ShowProgress({}); }

  bool interrupted() const override { return Interrupted(); }

  void Warn(std::string_view warning) override {
    ShowProgress({});
    fmt::print(stderr, "warning: {}\n", warning);
  }

  void Show(const Progress& progress, uint64_t total_bytes) override {
    constexpr size_t kWidth = 30;
    const auto bytes = static_cast<double>(progress.bytes);
    const std::string counts =
        fmt::format("{:.1f} MB, {} files", bytes / 1e6, progress.files.load());
    if (total_bytes == 0) return ShowProgress(counts);
    const double share = std::min(bytes / static_cast<double>(total_bytes), 1.0);
    const std::string bar(static_cast<size_t>(share * kWidth), '#');
    ShowProgress(fmt::format("[{:<{}}] {:3.0f}%  {}", bar, kWidth, share * 100, counts));
  }

 private:
  const InterruptScope interrupts_;
};

void PrintResult(const Progress& progress, const char* verb, bool json) {
  const uint64_t files = progress.files;
  const uint64_t bytes = progress.bytes;
  const uint64_t bytes_sent = progress.bytes_sent;
  ShowProgress({});
  if (json) {
    PrintJson(Fields{{"files", files}, {"bytes", bytes}, {"bytes_sent", bytes_sent}});
  } else {
    fmt::print("{} {} file{}, {} bytes, of which {} crossed the network\n", verb, files,
               files == 1 ? "" : "s", bytes, bytes_sent);
  }
}

Duration ParseDeadline(const CheckpointFlags& flags) {
  const Duration deadline = Flag("--deadline", internal::ParseDuration(flags.deadline));
  if (deadline > Duration::zero() && deadline <= kLongestRun) return deadline;
  UsageError("--deadline: give a time above 0 and under a year, such as 30s");
}

Engine OpenForCheckpoint(const CheckpointFlags& flags) {
  const internal::DeviceName device = internal::ParseDeviceName(flags.peer.device).value();
  NoteChoice(device);
  if (device.simulated()) {
    UsageError("the simulator reaches no other process; use --device tcp");
  }
  EngineOptions options = flags.peer.ToOptions();
  // The processors are better spent on the files.
  options.spin = {};
  // Ctrl-C should not wait for a slow disk on the other side.
  options.linger = std::chrono::seconds(1);
  return Open(flags.peer.device, options).value();
}

}  // namespace

int RunSend(const CheckpointFlags& flags) {
  TerminalMonitor monitor;
  const Duration deadline = ParseDeadline(flags);
  const Links unless_followed = flags.keep_links ? Links::kKeep : Links::kInside;
  const checkpoint::SendOptions options{
      .address = flags.address,
      .roots = checkpoint::FindRoots(flags.paths, flags.name),
      .links = flags.follow_links ? Links::kFollow : unless_followed,
      .deadline = deadline};
  checkpoint::RefuseEarly(options, monitor);
  Progress progress;
  Engine engine = OpenForCheckpoint(flags);
  checkpoint::Send(engine, options, progress, monitor);
  PrintResult(progress, "sent", flags.json);
  return kExitFine;
}

int RunReceive(const CheckpointFlags& flags) {
  TerminalMonitor monitor;
  // A limit on the size of files then gives an error, as a full disk does.
  static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
  const Duration deadline = ParseDeadline(flags);
  Progress progress;
  Engine engine = OpenForCheckpoint(flags);
  const std::string address = engine.Listen(flags.address).value();
  const Extras unless_merged = flags.delete_extras ? Extras::kDelete : Extras::kRefuse;
  const checkpoint::ReceiveOptions options{.folder = flags.paths.front(),
                                           .extras = flags.merge ? Extras::kKeep : unless_merged,
                                           .deadline = deadline,
                                           .on_ready = [&] {
                                             fmt::print(stderr, "listening on {} over {}\n",
                                                        address, engine.device());
                                           }};
  checkpoint::Receive(engine, options, progress, monitor);
  PrintResult(progress, "received", flags.json);
  return kExitFine;
}

}  // namespace fenceline::tools
