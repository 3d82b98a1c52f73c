#include "soft/fabric/profiles.h"

#include "soft/fabric/shm_gate.h"

namespace fenceline::internal {

FabricProfile TcpProfile() {
  return {.model = FabricProfile::Model::kConnected, .providers = {"tcp"}, .manual_progress = true};
}

Result<FabricProfile> TcpRdmProfile() {
  const Result<std::string> version = LibfabricVersion();
  if (!version.ok()) return version.status();
  // 1.17 has the later tcp provider under the name "net". Its own needs rxm on top, whose buffers
  // cost far more memory.
  return FabricProfile{.model = FabricProfile::Model::kShared,
                       .providers = *version == "1.17" ? std::vector<std::string>{"net", "tcp"}
                                                       : std::vector<std::string>{"tcp"},
                       .manual_progress = true};
}

FabricProfile ShmProfile() {
  return {.model = FabricProfile::Model::kShared,
          .providers = {"shm"},
          .manual_progress = true,
          .avoid_virtual_addresses = true,
          .inject_is_final = true,
          .release_is_protocol = true,
          // The provider has 256 places. In 1.17 a place that is used again keeps its old peer's
          // number.
          .lifetime_addresses = 256,
          .make_gate = MakeShmGate,
          .remedy = "give /dev/shm more room (in Docker, --shm-size=1g), "};
}

}  // namespace fenceline::internal
