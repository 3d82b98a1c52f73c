#pragma once

#include <fenceline/engine.h>

#include <string>
#include <string_view>

#include "transport/core/frames.h"

namespace fenceline::internal {

// EngineOptions, checked, and the times that follow from them.
struct Settings {
  static Result<Settings> From(const EngineOptions& options);

  std::string deployment;
  std::string configuration;  // Encoded: key, value, key, value.
  Epoch first_epoch{};
  LogLevel log_level = LogLevel::kWarning;
  bool wants_log_lines = false;  // Otherwise they go to standard error.
  bool wants_events = false;

  bool bundle_calls = true;
  Duration spin{};
  Duration peer_timeout{};
  Duration linger{};
  Duration heartbeat{};
  // The longest pause between two tries at anything. It bounds how long a returned peer waits.
  Duration max_backoff{};
  // How long a peer gets to say that it has drained, before the device fences.
  Duration drain_timeout{};
  // How long a lane may take to connect, to finish its work before it expires, or to accept a post.
  Duration stall_timeout{};
};

// Compares a peer's kHello or kWelcome with ours. The message is worded to be true on both sides.
Status CheckGreeting(const Frame& dialler, const Frame& listener);

}  // namespace fenceline::internal
