// The libfabric providers that need no hardware.
#pragma once

#include "hw/fabric/fabric_device.h"

namespace fenceline::internal {

Result<FabricProfile> TcpProfile();
// The code path of EFA, over TCP.
Result<FabricProfile> TcpRdmProfile();
FabricProfile ShmProfile();

}  // namespace fenceline::internal
