// The steps of Open(), for tests that need a bare device.
#pragma once

#include <fenceline/engine.h>

#include <memory>
#include <string>
#include <string_view>

#include "transport/core/loop.h"

namespace fenceline::internal {

// "family" or "family:detail".
struct DeviceName {
  std::string family;
  std::string detail;

  std::string ToString() const;
};

// Applies the default, and turns "auto" into its choice.
Result<DeviceName> ParseDeviceName(std::string_view typed);

// Not for the simulator, whose device needs the rest of its parts.
Result<std::unique_ptr<Device>> OpenDevice(const DeviceName& name);
Result<Parts> OpenParts(const DeviceName& name, const EngineOptions& options);

}  // namespace fenceline::internal
