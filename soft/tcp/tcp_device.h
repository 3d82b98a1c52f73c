#pragma once

#include <memory>

#include "transport/device.h"

namespace fenceline::internal {

// A TCP connection for each link. It has no port of its own: see Device::AdoptSocket().
Result<std::unique_ptr<Device>> OpenTcpDevice();

}  // namespace fenceline::internal
