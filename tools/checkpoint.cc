#include "tools/checkpoint.h"

#include <fnmatch.h>
#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <ctime>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "checkpoint/catalog.h"
#include "checkpoint/send.h"
#include "open.h"
#include "tools/exporter.h"
#include "tools/meter.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::tools {
namespace {

using namespace std::chrono_literals;
namespace inner = internal::checkpoint;
using checkpoint::Change;
using checkpoint::Extras;
using checkpoint::Links;
using checkpoint::Progress;
using Json = nlohmann::ordered_json;

class StandardInput final : public inner::Input {
 public:
  std::vector<std::byte> Next(const inner::Task& task) override {
    std::vector<std::byte> block(inner::kBlockBytes);
    size_t filled = 0;
    for (ssize_t count = 1; count != 0 && filled < block.size();) {
      task.CheckNotStopped();
      pollfd input{.fd = STDIN_FILENO, .events = POLLIN, .revents = 0};
      if (poll(&input, 1, 50) == 0) continue;
      count = read(STDIN_FILENO, &block[filled], block.size() - filled);
      if (count < 0 && errno != EINTR && errno != EAGAIN)
        inner::FileError("read", "standard input");
      filled += std::max<ssize_t>(count, 0);
    }
    block.resize(filled);
    return block;
  }
};

std::string Shown(std::string_view path) { return internal::Printable(path, inner::kMaxPathBytes); }

std::string Files(uint64_t files, uint64_t bytes) {
  return fmt::format("{} file{}, {} bytes", files, files == 1 ? "" : "s", bytes);
}

// What a command prints on standard output. One thread at a time calls it.
class Printout {
 public:
  explicit Printout(const CheckpointFlags& flags) : flags_(flags) {}

  std::function<void(const Change&)> OnChange() {
    if (!flags_.dry_run) return {};
    return [this](const Change& change) {
      if (flags_.json) {
        change.is_deletion ? deleted_.push_back(change.path)
                           : changed_.push_back({{"path", change.path}, {"bytes", change.bytes}});
      } else if (change.is_deletion) {
        fmt::print("delete  {}\n", Shown(change.path));
      } else {
        fmt::print("{:>7} {}\n", RoundBytes(static_cast<double>(change.bytes)), Shown(change.path));
      }
    };
  }

  void Print(const Progress& progress, const char* verb) const {
    ShowProgress({});
    if (flags_.json) {
      Json json{{"files", progress.files},
                {"bytes", progress.bytes},
                {"bytes_sent", progress.bytes_sent}};
      if (!progress.name.empty()) json["checkpoint"] = progress.name;
      if (flags_.dry_run) json.update(Json{{"changed", changed_}, {"deleted", deleted_}});
      PrintJsonObject(json);
    } else {
      fmt::print("{} {}{}, of which {} {} the network\n", flags_.dry_run ? "dry run:" : verb,
                 progress.name.empty() ? "" : "'" + Shown(progress.name) + "': ",
                 Files(progress.files, progress.bytes), progress.bytes_sent,
                 flags_.dry_run ? "would cross" : "crossed");
    }
    std::fflush(stdout);
  }

 private:
  const CheckpointFlags& flags_;
  Json changed_ = Json::array();
  Json deleted_ = Json::array();
};

// Shows its progress until it has ended, and cancels it at Ctrl-C.
Status Watch(checkpoint::Background& work, const CheckpointFlags& flags) {
  const bool prints_lines = flags.progress && isatty(STDERR_FILENO) == 0;
  Meter meter;
  std::string printed;
  internal::TimePoint print_at = inner::Now() + 1s;
  for (bool has_ended = false; !has_ended;) {
    has_ended = work.WaitFor(100ms);
    if (Interrupted()) work.Cancel();
    const Progress progress = work.progress();
    const std::string line = meter.Line(progress, inner::Now());
    const bool is_idle = progress.bytes == progress.total_bytes && progress.waiting_for.empty();
    if (!flags.dry_run) ShowProgress(is_idle && flags.keep_listening ? "" : line);
    if (!prints_lines || line == printed || (!has_ended && inner::Now() < print_at)) continue;
    fmt::print(stderr, "{}\n", printed = line);
    print_at = inner::Now() + 1s;
  }
  ShowProgress({});
  return work.Wait();
}

// For a sender or a fetcher. A scrape may come before it has started.
template <typename Work, typename Start>
int Move(const CheckpointFlags& flags, Engine& engine, const Printout& report, const char* verb,
         const Start& start) {
  std::mutex mutex;
  Work work;
  const auto progress = [&] {
    const std::scoped_lock lock(mutex);
    return work.progress();
  };
  const Exporter exporter(flags.metrics, engine, {.metrics = {}, .progress = progress});
  exporter.Announce();
  {
    Work started = start().value();
    const std::scoped_lock lock(mutex);
    work = std::move(started);
  }
  inner::Must(Watch(work, flags));
  report.Print(work.progress(), verb);
  return kExitFine;
}

Duration DeadlineOf(const CheckpointFlags& flags, Duration otherwise) {
  if (!flags.deadline) return otherwise;
  const Duration deadline = Flag("--deadline", internal::ParseDuration(*flags.deadline));
  if (deadline > Duration::zero() && deadline <= kLongestRun) return deadline;
  UsageError("--deadline: give a time above 0 and under a year, such as 30s");
}

uint32_t CountOf(const char* flag, const std::string& typed, uint32_t least, uint32_t most) {
  const Result<uint64_t> count = internal::ParseCount(typed);
  if (count.ok() && *count >= least && *count <= most) return static_cast<uint32_t>(*count);
  UsageError(fmt::format("{}: give a number from {} to {}", flag, least, most));
}

std::optional<uint32_t> RankOf(const CheckpointFlags& flags) {
  if (!flags.rank) return std::nullopt;
  return CountOf("--rank", *flags.rank, 0, checkpoint::kMaxSenders - 1);
}

// A variable that was not set must not pass for no name.
std::string NameOf(const CheckpointFlags& flags) {
  if (!flags.checkpoint) return {};
  std::string name = flags.checkpoint->substr(0, flags.checkpoint->find_last_not_of('/') + 1);
  inner::RequirePlainName("--checkpoint", name);
  return name;
}

Extras ExtrasOf(const CheckpointFlags& flags) {
  if (flags.merge) return Extras::kKeep;
  return flags.delete_extras ? Extras::kDelete : Extras::kRefuse;
}

Engine OpenForCheckpoint(const CheckpointFlags& flags) {
  const internal::DeviceName device = internal::ParseDeviceName(flags.peer.device).value();
  NoteChoice(device);
  if (device.simulated()) {
    UsageError("the simulator reaches no other process; use --device tcp");
  }
  // A limit on the size of files then gives an error, as a full disk does.
  static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
  EngineOptions options = flags.peer.ToOptions();
  // Ctrl-C should not wait for a slow disk on the other side.
  options.linger = 1s;
  return Open(flags.peer.device, options).value();
}

std::vector<inner::Item> ItemsOf(const CheckpointFlags& flags) {
  std::vector<inner::Item> items;
  for (const std::string& path : flags.paths) {
    if (path == "-") inner::RequirePlainName("--name", flags.name);
    items.push_back(
        path == "-" ? inner::Item{.path = flags.name, .input = std::make_shared<StandardInput>()}
                    : inner::ItemAt(path));
  }
  return items;
}

void CheckNotInterrupted() {
  if (Interrupted()) throw Error({Code::kCancelled, "interrupted"});
}

// A dry run with no receiver.
Progress ListLocally(const std::vector<inner::Item>& items,
                     const checkpoint::SendOptions& options) {
  Progress all{.name = options.name};
  inner::Inventory(items, options, CheckNotInterrupted, [&](const inner::Found& found) {
    if (found.entry.kind != inner::EntryKind::kFile || found.is_left_out) return;
    const uint64_t bytes = found.item->input ? 0 : found.entry.size;
    options.on_change({.path = found.entry.path, .bytes = bytes});
    ++all.files;
    all.bytes_sent = all.bytes += bytes;
  });
  return all;
}

// What may not be sent is refused also with no receiver. The sender finds all other failures, when
// that is there to hear of them.
void RefuseEarly(const std::vector<inner::Item>& items, const checkpoint::SendOptions& options) {
  const Status status = inner::Caught([&] {
    inner::Inventory(items, options, CheckNotInterrupted, [](const inner::Found& /*found*/) {});
  });
  if (status.code() == Code::kInvalidArgument) throw Error(status);
}

// An empty checkpoint would become the newest, and push a real one out.
void RequireSomething(const std::vector<inner::Item>& items, const CheckpointFlags& flags) {
  const inner::Exclusions excluded(flags.exclude, false);
  // To rsync a PATH that ends in "/" is the top, and here it is a name below that.
  for (const std::string& pattern : flags.exclude) {
    const std::string top(pattern.starts_with('/') ? inner::RootOf(pattern.substr(1)) : "*");
    const auto matches = [&](const inner::Item& item) {
      return fnmatch(top.c_str(), item.path.c_str(), 0) == 0;
    };
    if (std::ranges::any_of(items, matches)) continue;
    fmt::print(
        stderr,
        "warning: --exclude '{}' matches nothing; start it with a PATH's name, as in '/{}{}'\n",
        Shown(pattern), Shown(items.front().path), Shown(pattern));
  }
  for (const inner::Item& item : items) {
    std::error_code ignored;
    if (item.input ||
        !excluded.Matches(item.path, std::filesystem::is_directory(item.source, ignored)))
      return;
  }
  UsageError("--exclude matches every PATH; leave something to send");
}

int PrintCatalog(const std::vector<checkpoint::Stored>& all, bool as_json) {
  Json list = Json::array();
  for (const checkpoint::Stored& each : all) {
    const time_t seconds = std::chrono::system_clock::to_time_t(each.time);
    std::tm utc{};
    std::array<char, 64> time{};
    static_cast<void>(std::strftime(time.data(), time.size(), "%FT%TZ", gmtime_r(&seconds, &utc)));
    list.push_back({{"checkpoint", each.name},
                    {"time", time.data()},
                    {"senders", each.senders},
                    {"files", each.files},
                    {"bytes", each.bytes}});
    if (as_json) continue;
    fmt::print("{}  {}: {}, {} sender{}\n", time.data(), Shown(each.name),
               Files(each.files, each.bytes), each.senders, each.senders == 1 ? "" : "s");
  }
  if (as_json) PrintJsonObject({{"checkpoints", list}});
  return kExitFine;
}

// Or now, if there was none. A receiver that keeps restarting must come to seem late too.
time_t LastArrival(const CheckpointFlags& flags) {
  if (!flags.keep_listening || !flags.metrics) return std::time(nullptr);
  const std::vector<checkpoint::Stored> stored =
      inner::Catalog(inner::Tree(flags.folder), 0, [](const std::string& /*warning*/) {}).List();
  return stored.empty() ? std::time(nullptr)
                        : std::chrono::system_clock::to_time_t(stored.back().time);
}

// Each sender takes about eight.
void RaiseDescriptorLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

int RunSend(const CheckpointFlags& flags) {
  if (!flags.address && !flags.dry_run) UsageError("--to is required; give the receiver's address");
  const InterruptScope interrupts;
  Printout report(flags);
  const Links unless_followed = flags.keep_links ? Links::kKeep : Links::kInside;
  const checkpoint::SendOptions options{
      .name = NameOf(flags),
      .rank = RankOf(flags),
      .links = flags.follow_links ? Links::kFollow : unless_followed,
      .exclude = flags.exclude,
      .timeout = DeadlineOf(flags, 1min),
      .rank_timeout = DeadlineOf(flags, kForever),
      .on_change = report.OnChange()};
  const std::vector<inner::Item> items = ItemsOf(flags);
  RequireSomething(items, flags);
  if (!flags.address) {
    report.Print(ListLocally(items, options), "sent");
    return kExitFine;
  }
  Engine engine = OpenForCheckpoint(flags);
  return Move<checkpoint::Sender>(flags, engine, report, "sent", [&] {
    auto sender = inner::Task::Launch<checkpoint::Sender, inner::Sending>(engine, *flags.address,
                                                                          options, items);
    if (sender.ok()) RefuseEarly(items, options);
    return sender;
  });
}

int RunFetch(const CheckpointFlags& flags) {
  if (flags.list != flags.folder.empty())
    UsageError("give either DIR, the folder to fetch into, or --list");
  Printout report(flags);
  const checkpoint::FetchOptions options{.name = NameOf(flags),
                                         .rank = RankOf(flags),
                                         .paths = flags.paths,
                                         .exclude = flags.exclude,
                                         .extras = ExtrasOf(flags),
                                         .timeout = DeadlineOf(flags, 1min),
                                         .on_change = report.OnChange()};
  Engine engine = OpenForCheckpoint(flags);
  if (flags.list)
    return PrintCatalog(checkpoint::List(engine, *flags.address, options.timeout).value(),
                        flags.json);
  const InterruptScope interrupts;
  return Move<checkpoint::Fetcher>(flags, engine, report, "fetched", [&] {
    return checkpoint::Fetcher::Start(engine, *flags.address, flags.folder, options);
  });
}

int RunReceive(const CheckpointFlags& flags) {
  const InterruptScope interrupts;
  // A log whose reader has gone must not end a switch half way.
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  RaiseDescriptorLimit();
  const Printout report(flags);
  std::atomic<uint64_t> received = 0;
  std::atomic<uint64_t> failed = 0;
  std::atomic<time_t> received_at = LastArrival(flags);
  const checkpoint::ReceiveOptions options{
      .senders = CountOf("--senders", flags.senders, 1, checkpoint::kMaxSenders),
      .extras = ExtrasOf(flags),
      .keep_listening = flags.keep_listening,
      .keep = flags.keep ? CountOf("--keep", *flags.keep, 1, UINT32_MAX) : 0,
      .timeout = DeadlineOf(flags, 10min),
      .on_checkpoint = [&](const Status& status, const Progress& progress) {
        ++(status.ok() ? received : failed);
        if (status.ok()) received_at = std::time(nullptr);
        if (!flags.keep_listening) return;
        if (status.ok()) return report.Print(progress, "received");
        ShowProgress({});
        fmt::print(stderr, "warning: '{}' has failed: {}\n", Shown(progress.name),
                   status.message());
      }};
  Engine engine = OpenForCheckpoint(flags);
  const std::string address = engine.Listen(*flags.address).value();
  checkpoint::Receiver receiver =
      checkpoint::Receiver::Start(engine, flags.folder, options).value();
  const auto add = [&](Metrics& metrics) {
    metrics.counters["checkpoints_received"] = received;
    metrics.counters["checkpoints_failed"] = failed;
    metrics.gauges["checkpoint_last_timestamp_seconds"] = received_at;
  };
  const Exporter exporter(flags.metrics, engine, {add, [&] { return receiver.progress(); }});
  fmt::print(stderr, "listening on {} over {}\n", address, engine.device());
  exporter.Announce();
  const Status status = Watch(receiver, flags);
  if (flags.keep_listening && status.code() == Code::kCancelled) return kExitFine;
  // What a sender got wrong is no wrong usage of this command.
  if (!status.ok()) throw Error({Code::kUnavailable, status.message()});
  report.Print(receiver.progress(), "received");
  return kExitFine;
}

}  // namespace fenceline::tools
