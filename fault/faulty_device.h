#pragma once

#include <memory>

#include "fault/injector.h"
#include "transport/device.h"

namespace fenceline::internal {

// Injects faults into any device, and still keeps the device contract. The faults are real: an
// error on a connected device closes the connection under it, and a write that is reported as
// failed goes on landing.
std::unique_ptr<Device> MakeFaultyDevice(std::unique_ptr<Device> inner,
                                         std::shared_ptr<Injector> injector);

}  // namespace fenceline::internal
