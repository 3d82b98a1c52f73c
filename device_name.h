// Device names as users type them, and the rails that they stand for on this machine.
#pragma once

#include <fenceline/status.h>

#include <string>
#include <string_view>
#include <vector>

namespace fenceline::internal {

// Starts the detail of "shm".
inline constexpr std::string_view kShmFolder = "dir=";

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

// Applies the default, and turns "auto" and "FAMILY:all" into their rails.
Result<DeviceName> ParseDeviceName(std::string_view typed);

// Trimmed, and empty if it is not set.
std::string Environment(const char* name);

}  // namespace fenceline::internal
