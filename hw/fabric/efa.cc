#include "hw/fabric/efa.h"

#include <array>

#include "hw/device_settings.h"

namespace fenceline::internal {

Result<FabricProfile> EfaProfile(std::string_view detail) {
  static constexpr auto kFabrics = std::to_array<std::string_view>({"efa", "efa-direct"});
  // The NIC takes about 22 million pages under one key.
  constexpr uint64_t kMaxRegionBytes = uint64_t{64} << 30;
  std::optional<uint64_t> fabric;
  std::optional<uint64_t> max_region;
  const auto specs = std::to_array<SettingSpec>({
      {.key = "fabric", .value = &fabric, .words = kFabrics},
      {"max-region", &max_region, uint64_t{1} << 20, uint64_t{1} << 62, true},
  });
  const Result<std::string> nic = ParseDeviceSettings(detail, specs);
  if (!nic.ok()) return nic.status();
  const bool direct = fabric == 1;
  return FabricProfile{
      .model = FabricProfile::Model::kShared,
      .providers = {"efa"},
      // The plain fabric chooses its protocols, and may emulate them, only while both ends poll.
      .manual_progress = !direct,
      .sleep =
          direct ? FabricProfile::Sleep::kOnDescriptor : FabricProfile::Sleep::kAfterBlockingRead,
      // It numbers each peer's messages, and would start again from zero after a removal.
      .lifetime_addresses = direct ? 0 : size_t{65536},
      .remedy = "this machine has no such EFA NIC, or its libfabric was built without EFA; ",
      // Left open, it would be efa-direct wherever the hints allow that.
      .nic = FabricProfile::Nic{.fabric = std::string(kFabrics[fabric.value_or(0)]),
                                .name = *nic,
                                .domain_suffix = "-rdm",
                                .max_region_bytes = max_region.value_or(kMaxRegionBytes)}};
}

}  // namespace fenceline::internal
