#include "transport/core/reporter.h"

#include <algorithm>
#include <array>
#include <cstdio>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/core/core.h"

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

std::string_view ToString(PeerStatus::State state) {
  using State = PeerStatus::State;
  switch (state) {
    case State::kConnecting: return "connecting";
    case State::kUp: return "up";
    case State::kBusy: return "busy";
    case State::kDown: return "down";
    case State::kRefused: return "refused";
    case State::kUnknown: break;
  }
  return "unknown";
}

namespace internal {
namespace {

constexpr size_t kMaxQueuedReports = 65536;
constexpr auto kLevelNames =
    std::to_array<std::string_view>({"off", "error", "warning", "info", "debug"});

}  // namespace

Reporter::Reporter(Core& core, Consumer& consumer)
    : Counted(core), Output(&consumer, *this), level_(core.settings().log_level) {
  Ref();  // It is a member of the core.
}

void Reporter::Report(LogLevel level, Event::Kind kind, std::string_view peer, uint64_t incarnation,
                      uint64_t generation, std::string_view detail) {
  if (level <= level_) {
    std::string text = fmt::format("{}: {}", peer, ToString(kind));
    if (generation != 0) text += fmt::format(" (generation {})", generation);
    if (!detail.empty()) text += fmt::format(": {}", detail);
    Write(level, std::move(text));
  }
  if (core().settings().wants_events) {
    Queue(Event{kind, std::string(peer), incarnation, generation, std::string(detail)});
  }
}

void Reporter::Write(LogLevel level, std::string text) {
  if (core().settings().wants_log_lines) {
    Queue(Line{level, std::move(text)});
    return;
  }
  const std::string line =
      fmt::format("fenceline {}: {}\n", kLevelNames.at(static_cast<size_t>(level)), text);
  std::fwrite(line.data(), 1, line.size(), stderr);
}

void Reporter::Queue(std::variant<Line, Event> report) {
  if (reports_.size() >= kMaxQueuedReports) {
    ++core().counters().notices_dropped;
    return;
  }
  reports_.push_back(std::move(report));
  Emit();
}

std::variant<Reporter::Line, Event> Reporter::Next() {
  std::variant<Line, Event> report = std::move(reports_.front());
  reports_.pop_front();
  if (!reports_.empty()) Emit();
  return report;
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
