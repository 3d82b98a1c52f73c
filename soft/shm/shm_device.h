#pragma once

#include <memory>
#include <string>

#include "transport/device.h"

namespace fenceline::internal {

// Links between processes of one machine, through memory that they share. `folder` is for the
// sockets by which they find each other. It may be empty if they have one network namespace.
Result<std::unique_ptr<Device>> OpenShmDevice(const std::string& folder);

}  // namespace fenceline::internal
