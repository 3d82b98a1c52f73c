#pragma once

#include <memory>

#include "soft/sim/profile.h"
#include "soft/sim/world.h"
#include "transport/device.h"

namespace fenceline::internal {

// A device on a simulated card of `process`. It fences with the same code as the real adapters.
std::unique_ptr<Device> MakeSimDevice(const std::shared_ptr<World>& world, Process& process,
                                      const SimProfile& profile, const SimHardware& hardware);

}  // namespace fenceline::internal
