#include "transport/core/settings.h"

#include <algorithm>
#include <map>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxDeploymentBytes = 255;
constexpr size_t kMaxConfigurationBytes = size_t{32} << 10;

using Configuration = std::map<std::string_view, std::string_view>;

Configuration DecodeConfiguration(std::string_view bytes) {
  Configuration configuration;
  for (Reader reader(bytes); reader.ok() && !reader.complete();) {
    std::string_view key;
    std::string_view value;
    reader(key, value);
    if (reader.ok()) configuration[key] = value;
  }
  return configuration;
}

Status Mismatch(std::string_view field, std::string_view dialler, std::string_view listener) {
  return Failure(Code::kRefused,
                 "{} differs: the client has {} and the server has {}; give both the same", field,
                 dialler, listener);
}

std::string Quoted(std::string_view text) { return fmt::format("'{}'", Printable(text, 255)); }

Status ConfigurationMismatch(std::string_view dialler_bytes, std::string_view listener_bytes) {
  const Configuration dialler = DecodeConfiguration(dialler_bytes);
  const Configuration listener = DecodeConfiguration(listener_bytes);
  const auto value = [](const Configuration& side, std::string_view key) {
    const auto found = side.find(key);
    return found == side.end() ? std::string("none") : Quoted(found->second);
  };
  const auto [left, right] = std::ranges::mismatch(dialler, listener);
  if (left == dialler.end() && right == listener.end()) {
    return {Code::kRefused, "the peer's configuration is malformed"};
  }
  const bool take_left = right == listener.end() || (left != dialler.end() && *left < *right);
  const std::string_view key = take_left ? left->first : right->first;
  return Mismatch("configuration key " + Quoted(key), value(dialler, key), value(listener, key));
}

}  // namespace

Result<Settings> Settings::From(const EngineOptions& options) {
  if (options.deployment.empty() || options.deployment.size() > kMaxDeploymentBytes) {
    return Failure(Code::kInvalidArgument, "the deployment name has {} bytes; give it 1 to {}",
                   options.deployment.size(), kMaxDeploymentBytes);
  }
  if (options.peer_timeout < 10ms || options.peer_timeout > 24h) {
    return Failure(Code::kInvalidArgument, "peer_timeout is {}; set it between 10ms and 24h",
                   FormatDuration(options.peer_timeout));
  }
  if (options.linger < Duration::zero()) {
    return Status(Code::kInvalidArgument, "linger is negative; give 0 to wait for nothing");
  }
  Settings settings;
  Writer configuration(settings.configuration);
  for (const auto& [key, value] : options.configuration) configuration(key, value);
  if (settings.configuration.size() > kMaxConfigurationBytes) {
    return Failure(Code::kInvalidArgument,
                   "the configuration takes {} bytes and the limit is {}; put a digest in place of "
                   "long values",
                   settings.configuration.size(), kMaxConfigurationBytes);
  }
  settings.deployment = options.deployment;
  settings.first_epoch = Epoch{options.epoch};
  settings.log_level = options.log_level.value_or(LogLevel::kWarning);
  settings.wants_log_lines = options.on_log != nullptr;
  settings.wants_events = options.on_event != nullptr;
  settings.bundle_calls = options.bundle_calls;
  settings.spin = options.spin;
  settings.peer_timeout = options.peer_timeout;
  settings.linger = options.linger;
  if (options.max_peer_metrics > kMostPeerMetrics) {
    return Failure(Code::kInvalidArgument, "max_peer_metrics is {}; give at most {}",
                   options.max_peer_metrics, kMostPeerMetrics);
  }
  settings.max_peer_metrics = options.max_peer_metrics;
  settings.fail_fast = options.fail_fast;
  settings.heartbeat = options.peer_timeout / kHeartbeatsPerTimeout;
  settings.max_backoff = std::min<Duration>(250ms, options.peer_timeout / 12);
  settings.drain_timeout = std::min<Duration>(100ms, options.peer_timeout / 30);
  settings.hurry_timeout = settings.drain_timeout / 20;
  settings.stall_timeout = options.peer_timeout / 3;
  return settings;
}

Status CheckGreeting(const Frame& dialler, const Frame& listener) {
  if (dialler.version != listener.version) {
    return Mismatch("protocol version", std::to_string(dialler.version),
                    std::to_string(listener.version));
  }
  if (dialler.deployment != listener.deployment) {
    return Mismatch("deployment", Quoted(dialler.deployment), Quoted(listener.deployment));
  }
  if (dialler.epoch != listener.epoch) {
    const bool dialler_older = dialler.epoch < listener.epoch;
    const auto [older, newer] = std::minmax(dialler.epoch, listener.epoch);
    return Failure(Code::kRefused,
                   "the {0}'s epoch {2} is older than the {1}'s epoch {3}; unless the {0} is about "
                   "to follow, it was superseded, so stop it or restart it with epoch {3}",
                   dialler_older ? "client" : "server", dialler_older ? "server" : "client",
                   Number(older), Number(newer));
  }
  if (dialler.provider != listener.provider) {
    return Mismatch("device provider", Quoted(dialler.provider), Quoted(listener.provider));
  }
  if (dialler.configuration != listener.configuration) {
    return ConfigurationMismatch(dialler.configuration, listener.configuration);
  }
  return {};
}

}  // namespace fenceline::internal
