#include "soft/fabric/profiles.h"

#include "soft/fabric/shm_gate.h"

namespace fenceline::internal {

Result<FabricProfile> TcpProfile() {
  const Result<std::string> version = LibfabricVersion();
  if (!version.ok()) return version.status();
  return FabricProfile{.model = FabricProfile::Model::kConnected,
                       .providers = {"tcp"},
                       .manual_progress = true,
                       // It frees the read's entry twice, in a pool that all connections share.
                       .reads_are_unsafe = *version == "1.17",
                       .sleep = *version == "1.17" ? FabricProfile::Sleep::kOnSockets
                                                   : FabricProfile::Sleep::kOnDescriptor,
                       .joins_writes = true,
                       .acknowledges_runs = *version == "1.17"};
}

Result<FabricProfile> TcpRdmProfile() {
  Result<FabricProfile> profile = TcpProfile();
  if (!profile.ok()) return profile;
  profile->model = FabricProfile::Model::kShared;
  profile->acknowledges_runs = false;
  // 1.17 has the later tcp provider under the name "net". Its own needs rxm on top, whose buffers
  // cost far more memory.
  if (*LibfabricVersion() == "1.17") {
    profile->providers = {"net", "tcp"};
    profile->sleep = FabricProfile::Sleep::kOnWaitSet;
  }
  return profile;
}

FabricProfile ShmProfile() {
  return {.model = FabricProfile::Model::kShared,
          .providers = {"shm"},
          .manual_progress = true,
          .avoid_virtual_addresses = true,
          .inject_is_final = true,
          .release_is_protocol = true,
          // The provider has 256 places, and a peer in our own process may take two. In 1.17 a
          // place that is used again keeps its old peer's number.
          .lifetime_addresses = 128,
          .make_gate = MakeShmGate,
          .remedy = "give /dev/shm more room (in Docker, --shm-size=1g), ",
          .hides_from_children = true};
}

}  // namespace fenceline::internal
