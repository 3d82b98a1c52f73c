#include "bindings/mooncake/native/devices.h"

#include <fenceline/fenceline.h>

#include <algorithm>
#include <sstream>
#include <vector>

#include "bindings/mooncake/native/errors.h"
#include "bindings/mooncake/native/text.h"

namespace fenceline::mooncake {
namespace {

constexpr std::string_view kVerbs = "verbs:";

std::vector<std::string> NamesIn(std::string_view device_name) {
  std::vector<std::string> names;
  std::istringstream list{std::string(device_name)};
  for (std::string name; std::getline(list, name, ',');) {
    if (name = Trimmed(name); !name.empty()) names.push_back(name);
  }
  return names;
}

std::string Rails(std::string_view prefix, const std::vector<std::string>& nics,
                  const std::string& suffix) {
  std::string rails;
  for (const std::string& nic : nics) {
    rails.append(rails.empty() ? "" : ",").append(prefix).append(nic).append(suffix);
  }
  return rails;
}

bool IsAny(const DeviceInfo& /*port*/) { return true; }
bool IsUsable(const DeviceInfo& port) { return port.usable; }

// Each once, though it may have several ports.
std::vector<std::string> Nics(const std::vector<DeviceInfo>& devices,
                              bool (*is_wanted)(const DeviceInfo&)) {
  std::vector<std::string> nics;
  for (const DeviceInfo& device : devices) {
    if (!device.name.starts_with(kVerbs) || !is_wanted(device)) continue;
    const std::string rest = device.name.substr(kVerbs.size());
    const std::string nic = rest.substr(0, rest.find(':'));
    if (std::ranges::count(nics, nic) == 0) nics.push_back(nic);
  }
  return nics;
}

Result<Engine> OpenRdma(const std::vector<std::string>& named, const Settings& settings,
                        const EngineOptions& options) {
  const auto open = [&](const std::vector<std::string>& nics) {
    return Open(Rails(kVerbs, nics, settings.verbs_settings), options);
  };
  // Listing the devices is slow, so names are tried first.
  Result<Engine> engine = named.empty() ? Status() : open(named);
  if (engine.ok()) return engine;
  const std::vector<DeviceInfo> devices = ListDevices();
  if (Nics(devices, IsAny).empty()) {
    Log("warning",
        "no RDMA NIC was found, so protocol 'rdma' uses tcp; `fenceline devices` says why. Pass "
        "'tcp' or set MC_FORCE_TCP=1 if that is meant");
    return Open("tcp", options);
  }
  if (!named.empty()) return engine;
  const std::vector<std::string> usable = Nics(devices, IsUsable);
  // That takes EFA or tcp, and warns of each NIC that it passes over.
  return usable.empty() ? Open("auto", options) : open(usable);
}

}  // namespace

Engine OpenEngine(std::string_view protocol, std::string_view device_name,
                  const Settings& settings) {
  const EngineOptions options{.secret = settings.secret,
                              .allow_unauthenticated = settings.allow_unauthenticated};
  const std::vector<std::string> named = NamesIn(device_name);
  if (settings.has_device) return Open({}, options).value();
  if (settings.forces_tcp || protocol == "tcp") return Open("tcp", options).value();
  if (protocol == "rdma") return OpenRdma(named, settings, options).value();
  if (protocol == "efa") {
    return Open(named.empty() ? "efa:all" : Rails("efa:", named, ""), options).value();
  }
  Refuse("there is no protocol '" + std::string(protocol) +
         "' here; give 'rdma', 'efa' or 'tcp', or name a device in FENCELINE_DEVICE");
}

}  // namespace fenceline::mooncake
