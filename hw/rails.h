#pragma once

#include <memory>
#include <vector>

#include "transport/device.h"

namespace fenceline::internal {

// Several devices as one, with the limits of the weakest. A link is on the rail that its options
// name, and memory is registered on all at once, unless it names one.
std::unique_ptr<Device> JoinRails(std::vector<std::unique_ptr<Device>> rails);

}  // namespace fenceline::internal
