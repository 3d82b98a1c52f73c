// The steps of Open(), for tests that need a bare device.
#pragma once

#include <fenceline/engine.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "transport/runtime/entry.h"

namespace fenceline::internal {

// "family" or "family:detail".
struct RailName {
  std::string family;
  std::string detail;

  bool operator==(const RailName&) const = default;
};

struct DeviceName {
  std::vector<RailName> rails;
  std::string choice;  // Of "auto", with the reason.
  // One for each NIC that "auto" could not use. Whoever opens the device tells the user.
  std::vector<std::string> warnings;

  bool simulated() const { return rails.front().family == "sim"; }
  std::string ToString() const;
};

// Applies the default, and turns "auto" into its choice.
Result<DeviceName> ParseDeviceName(std::string_view typed);

// Not for the simulator, whose device needs the rest of its parts.
Result<std::unique_ptr<Device>> OpenDevice(const DeviceName& name);
Result<Parts> OpenParts(const DeviceName& name, const EngineOptions& options);

}  // namespace fenceline::internal
