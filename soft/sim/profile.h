#pragma once

#include <fenceline/status.h>

#include <cstddef>
#include <span>
#include <string_view>

#include "transport/base/clock.h"

namespace fenceline::internal {

// How a simulated device behaves. Where real ones differ, a profile takes the less helpful one.
struct SimProfile {
  // What the initiator learns when its packets find no one.
  enum class Silence : uint8_t {
    kRetriesRunOut,  // An error after retry_time, or, as on mlx5, nothing at all.
    kReset,          // An error after one round trip.
    kNothing,
  };

  std::string_view name;
  // One endpoint serves all links, and only closing it fences.
  bool shared_endpoint = false;
  // Otherwise each fragment and each completion takes its own time.
  bool ordered = true;
  // Otherwise nothing lands until the target polls, and a paused one stalls its peers.
  bool passive_target = true;
  // The key is checked when a write begins, so withdrawing it does not stop the rest.
  bool key_checked_once = false;
  // Keys are small numbers that come back at once. Otherwise they are random.
  bool keys_recur = true;
  // Messages for a closed endpoint reach the next one that gets its number.
  bool messages_outlive_endpoint = false;
  // A send succeeds when it leaves, not when it arrives.
  bool send_completes_early = false;
  // The target copies from and to the initiator's memory when it gets round to it.
  bool target_copies = false;
  // An error breaks the link; a remote access error breaks both ends.
  bool error_breaks_link = true;
  // An error also flushes what was posted to other peers.
  bool error_spreads = false;
  // The other end hears when a link closes.
  bool close_is_heard = false;
  Silence silence = Silence::kRetriesRunOut;

  size_t max_send_bytes = 4096;
  size_t max_segments = 4;
};

std::span<const SimProfile> SimProfiles();
Result<SimProfile> FindSimProfile(std::string_view name);

// The hardware that a simulated machine has. Exceeding a limit fails as it would on a real device.
struct SimHardware {
  Duration latency = std::chrono::microseconds(2);
  double bytes_per_second = 12.5e9;
  // A message is one packet, so this also bounds messages. Unequal machines use the smaller one.
  size_t mtu_bytes = 65536;
  Duration retry_time = std::chrono::milliseconds(50);
  size_t queue_depth = 256;          // Of one endpoint.
  size_t completion_entries = 4096;  // Of the device.
  size_t receive_buffers = 256;      // Between two polls.
  size_t max_endpoints = 65536;
  size_t max_transfer_bytes = size_t{1} << 30;
  size_t max_region_bytes = SIZE_MAX;
  size_t max_pinned_bytes = SIZE_MAX;
};

}  // namespace fenceline::internal
