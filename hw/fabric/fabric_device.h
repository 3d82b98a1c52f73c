// The libfabric adapter. It names no libfabric type, so profiles need none of its headers.
#pragma once

#include <fenceline/status.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "hw/fabric/gate.h"
#include "transport/device.h"

namespace fenceline::internal {

// How to use one provider.
struct FabricProfile {
  enum class Model : uint8_t {
    kConnected,  // An endpoint for each link, with a shared receive context.
    kShared,     // One endpoint and an address vector.
  };

  enum class Sleep : uint8_t {
    kOnDescriptor,
    // For the first few links, on the provider's own sockets. Its epoll set would add a fifth to
    // every round trip.
    kOnSockets,
    // For a provider whose fi_trywait leaves the descriptor readable.
    kOnWaitSet,
    // For one that clears its descriptor only in a blocking read, and has timers that wake nobody.
    kAfterBlockingRead,
  };

  // For a provider that drives a NIC. One domain then serves all endpoints, memory is pinned when
  // it is registered and may be a GPU's, commands run on other threads, and the grants of a pool
  // share a key.
  struct Nic {
    std::string fabric;
    std::string name;           // Empty means the first.
    std::string domain_suffix;  // Turns the name into its domain's.
    size_t max_region_bytes = 0;
    size_t max_sends = SIZE_MAX;  // Of an endpoint, in flight.
    // A message that is lost holds up all later ones to that address.
    bool numbers_messages = false;
    // Endpoints open and close on the loop.
    bool endpoints_on_loop = false;
  };

  bool endpoints_on_loop() const { return nic && nic->endpoints_on_loop; }

  Model model = Model::kConnected;
  // The first that exists is used.
  std::vector<std::string> providers;
  // The provider is known to place writes only while we poll, and so to stop when we close.
  // Otherwise its own word on automatic progress is taken.
  bool manual_progress = false;
  // Writes may bypass key checks if virtual addressing is on offer.
  bool avoid_virtual_addresses = false;
  // Injected sends leave the endpoint during the call, so their completions can be made up at once.
  bool inject_is_final = false;
  // Peers must run the same release of libfabric.
  bool release_is_protocol = false;
  // The provider damages its other connections if one breaks during a read.
  bool reads_are_unsafe = false;
  Sleep sleep = Sleep::kOnDescriptor;
  // Not zero: addresses cannot be removed safely, and an endpoint takes only this many in its life.
  size_t lifetime_addresses = 0;
  // Makes a gate for each endpoint. It is told libfabric's major version.
  std::function<Result<std::unique_ptr<Gate>>(unsigned)> make_gate = {};
  // What to try if no provider is found.
  std::string remedy = {};
  std::optional<Nic> nic = {};
  // Neighbouring writes may go as one operation, which saves a system call and an acknowledgement
  // for each.
  bool joins_writes = false;
  // A connection places its writes in order and never says "try again", so in a run of them only
  // the last needs an acknowledgement.
  bool acknowledges_runs = false;
  // A forked child takes the endpoints that its parent had for its own, and would reach for their
  // memory, which it has not inherited. So those take no new links.
  bool hides_from_children = false;
};

// Loads libfabric. Endpoints are opened with the first link.
Result<std::unique_ptr<Device>> OpenFabricDevice(FabricProfile profile);

// Such as "1.17". Loads libfabric.
Result<std::string> LibfabricVersion();

}  // namespace fenceline::internal
