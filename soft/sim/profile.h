#pragma once

#include <fenceline/sim.h>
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
    kTimeout,        // Always that error.
    kReset,          // An error after one round trip.
    kNothing,
  };

  std::string_view name;
  // One endpoint serves all links. Only closing it fences, unless fences_by_key().
  bool shared_endpoint = false;
  // As on EFA: all pools share keys, every key has the same address, and a read or write reaches
  // whichever endpoint has the number now.
  bool shares_keys = false;
  // As on DC: there are public links, read-only pools share keys, and no address recurs.
  bool has_public_links = false;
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

  bool fences_by_key() const { return shares_keys && !key_checked_once; }
  SimProfile On(const sim::Hardware& hardware) const;
};

std::span<const SimProfile> SimProfiles();
Result<SimProfile> FindSimProfile(std::string_view name);

using SimHardware = sim::Hardware;
Status CheckHardware(const SimHardware& hardware);

}  // namespace fenceline::internal
