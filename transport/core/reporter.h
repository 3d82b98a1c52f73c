#pragma once

#include <fenceline/engine.h>
#include <fmt/core.h>

#include <deque>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include "transport/core/counters.h"
#include "transport/core/task.h"

namespace fenceline::internal {

// Log lines and events, on their way to the user.
class Reporter final : public Task {
 public:
  Reporter(const EngineOptions& options, LogLevel level, TaskQueue& tasks, TaskGroup& group,
           Counters& counters);

  template <typename... Args>
  void Log(LogLevel level, fmt::format_string<Args...> format, Args&&... args) {
    if (level <= level_) Write(level, fmt::format(format, std::forward<Args>(args)...));
  }

  // Logs the event at `level`, and passes it on.
  void Report(LogLevel level, Event::Kind kind, std::string_view peer, uint64_t incarnation,
              uint64_t generation, std::string_view detail);

  // Whatever the engine's level.
  void Write(LogLevel level, std::string text);

  void Run(Loop& loop) override;

 private:
  struct Line {
    LogLevel level;
    std::string text;
  };

  void Queue(std::variant<Line, Event> notice);

  LogLevel level_;
  std::function<void(LogLevel, std::string_view)> on_log_;
  std::function<void(const Event&)> on_event_;
  TaskQueue& tasks_;
  TaskGroup& group_;
  Counters& counters_;
  std::deque<std::variant<Line, Event>> notices_;
};

Result<LogLevel> ParseLogLevel(std::string_view text);

}  // namespace fenceline::internal
