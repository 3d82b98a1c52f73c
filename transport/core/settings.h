#pragma once

#include <fenceline/engine.h>

#include <string>
#include <string_view>

#include "transport/core/frames.h"

namespace fenceline::internal {

// Where a device cannot tell that bytes move, a limit that was reached is doubled, this often.
inline constexpr uint32_t kMostStallDoublings = 5;
// What has lasted this many of its stretched limits has shown that it does not need them.
inline constexpr int kLimitsUntilTrusted = 16;

inline constexpr int kHeartbeatsPerTimeout = 4;
inline constexpr uint32_t kMostPeerMetrics = 65536;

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
  bool fail_fast = false;
  size_t max_peer_metrics = 0;
  Duration spin{};
  Duration peer_timeout{};
  Duration linger{};
  Duration heartbeat{};
  // The longest pause between two tries at anything. It bounds how long a returned peer waits.
  Duration max_backoff{};
  // How long a peer gets to say that it has drained, before the device fences.
  Duration drain_timeout{};
  // The same, while the owner of some memory is waiting for that fence.
  Duration hurry_timeout{};
  // How long nothing may move on a lane that is connecting, expiring or refusing posts.
  Duration stall_timeout{};
};

// Compares a peer's kHello or kWelcome with ours. The message is worded to be true on both sides.
Status CheckGreeting(const Frame& dialler, const Frame& listener);

}  // namespace fenceline::internal
