#include <array>

#include "hw/device_settings.h"
#include "hw/verbs/verbs_device.h"
#include "transport/base/errors.h"

namespace fenceline::internal {

Result<VerbsSettings> VerbsSettings::Parse(std::string_view detail, bool for_dc) {
  std::optional<uint64_t> port;
  std::optional<uint64_t> gid;
  std::optional<uint64_t> partition;
  std::optional<uint64_t> level;
  std::optional<uint64_t> traffic_class;
  std::optional<uint64_t> mtu;
  std::optional<uint64_t> timeout;
  std::optional<uint64_t> retries;
  std::optional<uint64_t> rnr_retries;
  std::optional<uint64_t> max_region;
  std::optional<uint64_t> initiators;
  std::optional<uint64_t> ece;
  const auto specs = std::to_array<SettingSpec>({
      {"port", &port, 1, 255},
      {"gid", &gid, 0, 255},
      {"pkey", &partition, 0, 65535},
      {"sl", &level, 0, 15},
      {"tc", &traffic_class, 0, 255},
      {.key = "mtu", .value = &mtu, .words = kMtus},
      {"timeout", &timeout, 1, 31},  // Zero would mean never.
      {"retries", &retries, 0, 7},
      {"rnr-retries", &rnr_retries, 0, 7},
      {"max-region", &max_region, uint64_t{1} << 20, uint64_t{1} << 62, true},
      {"initiators", &initiators, 1, 4096},
      {.key = "ece", .value = &ece, .words = kAnswers},
  });
  Result<std::string> name = ParseDeviceSettings(detail, specs);
  if (!name.ok()) return name.status();
  if (for_dc ? ece.has_value() : initiators.has_value()) {
    return Failure(Code::kInvalidArgument, "{} is only for {}; leave it out",
                   for_dc ? "ece" : "initiators", for_dc ? "verbs" : "dc");
  }
  return VerbsSettings{.nic = std::move(*name),
                       .port = port,
                       .gid_index = gid,
                       .partition_index = static_cast<uint16_t>(partition.value_or(0)),
                       .service_level = static_cast<uint8_t>(level.value_or(0)),
                       .traffic_class = static_cast<uint8_t>(traffic_class.value_or(0)),
                       .mtu = mtu ? std::optional<uint8_t>(*mtu + 1) : std::nullopt,
                       .timeout = static_cast<uint8_t>(timeout.value_or(14)),
                       // Not 7, which soft-RoCE takes for "for ever".
                       .retries = static_cast<uint8_t>(retries.value_or(6)),
                       .rnr_retries = static_cast<uint8_t>(rnr_retries.value_or(7)),
                       .max_region_bytes = max_region.value_or(SIZE_MAX),
                       .ece = ece != 0U,
                       .for_dc = for_dc,
                       .initiators = initiators.value_or(32)};
}

}  // namespace fenceline::internal
