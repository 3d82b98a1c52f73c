#include "soft/sim/profile.h"

#include <algorithm>
#include <array>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/device.h"

namespace fenceline::internal {
namespace {

using Silence = SimProfile::Silence;

// The two differ in what they cost, and not in what they promise.
constexpr SimProfile Copying(std::string_view name) {
  return {.name = name,
          .passive_target = false,
          .keys_recur = false,
          .send_completes_early = true,
          .close_is_heard = true,
          .silence = Silence::kReset,
          .max_send_bytes = 8192,
          .max_segments = 64};
}

constexpr auto kProfiles = std::to_array<SimProfile>({
    {.name = "rc", .max_segments = 16},
    {.name = "srd",
     .shared_endpoint = true,
     .shares_keys = true,
     .ordered = false,
     .messages_outlive_endpoint = true,
     .error_breaks_link = false,
     .silence = Silence::kTimeout,
     .max_send_bytes = 8192,
     .max_segments = 1},
    {.name = "dc",
     .has_public_links = true,
     .ordered = false,
     .messages_outlive_endpoint = true,
     .error_spreads = true},
    Copying("tcp"),
    Copying("shm"),
    {.name = "fabric-shm",
     .shared_endpoint = true,
     .passive_target = false,
     .key_checked_once = true,
     .keys_recur = false,
     .send_completes_early = true,
     .target_copies = true,
     .error_breaks_link = false,
     .silence = Silence::kNothing},
});

}  // namespace

SimProfile SimProfile::On(const SimHardware& hardware) const {
  SimProfile profile = *this;
  if (shares_keys && hardware.emulates_writes) {
    profile.key_checked_once = true;
    profile.silence = Silence::kRetriesRunOut;
  }
  return profile;
}

std::span<const SimProfile> SimProfiles() { return kProfiles; }

Status CheckHardware(const SimHardware& hardware) {
  const auto is_time = [](Duration time) {
    return time > Duration::zero() && time <= std::chrono::hours(1);
  };
  const auto is_time_or_zero = [&](Duration time) {
    return time == Duration::zero() || is_time(time);
  };
  for (const auto& [holds, rule] : {
           std::pair(is_time(hardware.latency) && is_time(hardware.retry_time),
                     "latency and retry_time must be above 0, and at most 1h"),
           std::pair(is_time_or_zero(hardware.write_delay) &&
                         is_time_or_zero(hardware.command_time) &&
                         is_time_or_zero(hardware.pin_time_per_gigabyte),
                     "write_delay, command_time and pin_time_per_gigabyte must be from 0 to 1h"),
           std::pair(hardware.bytes_per_second >= 1000, "bytes_per_second must be at least 1000"),
           std::pair(std::min(hardware.mtu_bytes, hardware.max_transfer_bytes) >= 256 &&
                         hardware.max_transfer_bytes <= (size_t{1} << 31),
                     "mtu_bytes and max_transfer_bytes must be at least 256, and the latter at "
                     "most 2 GiB"),
           std::pair(std::min({hardware.queue_depth, hardware.completion_entries,
                               hardware.receive_buffers}) > 0,
                     "queue_depth, completion_entries and receive_buffers must be at least 1"),
           std::pair(hardware.max_region_bytes >= 256, "max_region_bytes must be at least 256"),
           std::pair(hardware.rails >= 1 && hardware.rails <= kMaxRails && hardware.numa_nodes >= 1,
                     "rails must be from 1 to 64, and numa_nodes at least 1"),
       }) {
    if (!holds) {
      return Failure(Code::kInvalidArgument, "the simulated hardware cannot work: {}", rule);
    }
  }
  return {};
}

Result<SimProfile> FindSimProfile(std::string_view name) {
  const auto* found = std::ranges::find(kProfiles, Lowercase(name), &SimProfile::name);
  if (found != kProfiles.end()) return *found;
  return Failure(Code::kInvalidArgument,
                 "'{}' is not a simulator profile; use rc, srd, dc, tcp, shm or fabric-shm",
                 Printable(name, 64));
}

}  // namespace fenceline::internal
