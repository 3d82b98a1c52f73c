#include "transport/core/reporter.h"

#include <algorithm>
#include <array>
#include <cstdio>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/core/loop.h"

namespace fenceline {

std::string_view ToString(Event::Kind kind) {
  switch (kind) {
    case Event::Kind::kPeerConnected: return "peer connected";
    case Event::Kind::kPeerLost: return "peer lost";
    case Event::Kind::kPeerBack: return "peer back";
    case Event::Kind::kRefused: return "refused";
    case Event::Kind::kSuperseded: return "superseded";
    case Event::Kind::kLaneBroken: return "lane broken";
    case Event::Kind::kLaneFenced: return "lane fenced";
    case Event::Kind::kLaneRebuilt: return "lane rebuilt";
  }
  return "unknown";
}

namespace internal {
namespace {

constexpr size_t kMaxNotices = 65536;
constexpr auto kLevelNames =
    std::to_array<std::string_view>({"off", "error", "warning", "info", "debug"});

}  // namespace

Reporter::Reporter(const EngineOptions& options, LogLevel level, TaskQueue& tasks, TaskGroup& group,
                   Counters& counters)
    : Task(group),
      level_(level),
      on_log_(options.on_log),
      on_event_(options.on_event),
      tasks_(tasks),
      group_(group),
      counters_(counters) {}

void Reporter::Report(LogLevel level, Event::Kind kind, std::string_view peer, uint64_t incarnation,
                      uint64_t generation, std::string_view detail) {
  if (level <= level_) {
    std::string text = fmt::format("{}: {}", peer, ToString(kind));
    if (generation != 0) text += fmt::format(" (generation {})", generation);
    if (!detail.empty()) text += fmt::format(": {}", detail);
    Write(level, std::move(text));
  }
  if (on_event_) {
    Queue(Event{kind, std::string(peer), incarnation, generation, std::string(detail)});
  }
}

void Reporter::Write(LogLevel level, std::string text) {
  if (on_log_) {
    Queue(Line{level, std::move(text)});
    return;
  }
  const std::string line =
      fmt::format("fenceline {}: {}\n", kLevelNames.at(static_cast<size_t>(level)), text);
  std::fwrite(line.data(), 1, line.size(), stderr);
}

void Reporter::Queue(std::variant<Line, Event> notice) {
  if (notices_.size() >= kMaxNotices) {
    ++counters_.notices_dropped;
    return;
  }
  notices_.push_back(std::move(notice));
  tasks_.Push(*this);
}

void Reporter::Run(Loop& loop) {
  for (size_t left = notices_.size(); left > 0 && !notices_.empty(); --left) {
    const std::variant<Line, Event> notice = std::move(notices_.front());
    notices_.pop_front();
    // If the callback closes the engine, that must find the rest queued.
    if (!notices_.empty()) loop.core().tasks().Push(*this);
    loop.CallUser(group_, [&] {
      if (const Event* event = std::get_if<Event>(&notice)) {
        on_event_(*event);
        return;
      }
      try {
        on_log_(std::get<Line>(notice).level, std::get<Line>(notice).text);
      } catch (...) {
        // Logging this in the usual way would call the same sink again, without end.
        std::fputs("fenceline error: on_log threw an exception\n", stderr);
      }
    });
  }
}

Result<LogLevel> ParseLogLevel(std::string_view text) {
  const std::string name = Lowercase(Trim(text));
  const auto* found = std::ranges::find(kLevelNames, name == "warn" ? "warning" : name);
  if (found != kLevelNames.end()) return static_cast<LogLevel>(found - kLevelNames.begin());
  return Failure(Code::kInvalidArgument,
                 "'{}' is not a log level; use off, error, warning, info or debug",
                 Printable(text, 64));
}

}  // namespace internal
}  // namespace fenceline
