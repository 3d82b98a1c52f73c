#pragma once

#include <fenceline/engine.h>
#include <fmt/core.h>

#include <deque>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include "transport/core/output.h"

namespace fenceline::internal {

// Log lines and events, on their way to the user.
class Reporter final : public Counted, public Output {
 public:
  struct Line {
    LogLevel level;
    std::string text;
  };

  Reporter(Core& core, Consumer& consumer);

  template <typename... Args>
  void Log(LogLevel level, fmt::format_string<Args...> format, Args&&... args) {
    if (level <= level_) Write(level, fmt::format(format, std::forward<Args>(args)...));
  }

  // Logs the event at `level`, and passes it on.
  void Report(LogLevel level, Event::Kind kind, std::string_view peer, uint64_t incarnation,
              uint64_t generation, std::string_view detail);

  // Whatever the engine's level.
  void Write(LogLevel level, std::string text);

  // It must have one, as it does whenever it was emitted.
  std::variant<Line, Event> Next();

 private:
  void Queue(std::variant<Line, Event> report);

  const LogLevel level_;
  std::deque<std::variant<Line, Event>> reports_;
};

Result<LogLevel> ParseLogLevel(std::string_view text);

}  // namespace fenceline::internal
