#pragma once

#include <string_view>

#include "hw/fabric/fabric_device.h"

namespace fenceline::internal {

// Amazon's EFA, from what follows "efa:": a NIC's name, and "fabric=efa" or "fabric=efa-direct".
Result<FabricProfile> EfaProfile(std::string_view detail);

}  // namespace fenceline::internal
