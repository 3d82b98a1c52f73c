// The steps of Open(), for tests that need a bare device.
#pragma once

#include <fenceline/engine.h>

#include <memory>

#include "device_name.h"
#include "transport/runtime/entry.h"

namespace fenceline::internal {

// Not for the simulator, whose device needs the rest of its parts.
Result<std::unique_ptr<Device>> OpenDevice(const DeviceName& name);
Result<Parts> OpenParts(const DeviceName& name, const EngineOptions& options);

}  // namespace fenceline::internal
