// The verbs adapter: reliable connections, on InfiniBand, RoCE and soft-RoCE. It names no verbs
// type.
#pragma once

#include <fenceline/fenceline.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "hw/verbs/gid.h"
#include "transport/device.h"

namespace fenceline::internal {

// docs/deploying.md explains each.
struct VerbsSettings {
  // From what follows "verbs:" or "dc:".
  static Result<VerbsSettings> Parse(std::string_view detail, bool for_dc = false);
  GidOrder gid_order() const { return for_dc ? GidOrder::kCuObject : GidOrder::kOwn; }

  std::string nic;  // Empty means the best.
  std::optional<uint8_t> port;
  std::optional<uint32_t> gid_index;
  uint16_t partition_index = 0;
  uint8_t service_level = 0;
  uint8_t traffic_class = 0;
  std::optional<uint8_t> mtu;  // As ibv_mtu.
  uint8_t timeout = 0;
  uint8_t retries = 0;
  uint8_t rnr_retries = 0;
  size_t max_region_bytes = 0;
  bool ece = true;
  bool for_dc = false;
  size_t initiators = 0;
};

// Loads libibverbs.
Result<std::unique_ptr<Device>> OpenVerbsDevice(const VerbsSettings& settings);

struct TriedPort {
  DeviceInfo info;
  bool is_efa = false;  // It is for the device efa, whatever verbs makes of it.
};

// Opens each port of each NIC, and lists the best first. It fails if there is no NIC.
Result<std::vector<TriedPort>> TryVerbsPorts();

// "verbs", and then each port of each NIC, usable or not.
std::vector<DeviceInfo> ListVerbsDevices();

}  // namespace fenceline::internal
