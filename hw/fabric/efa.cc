#include "hw/fabric/efa.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "hw/device_settings.h"
#include "hw/fabric/domain.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

constexpr auto kFabrics = std::to_array<std::string_view>({"efa", "efa-direct"});
// The NIC takes about 22 million pages.
constexpr uint64_t kMaxRegionBytes = uint64_t{64} << 30;
// The plain fabric clears a 9 KiB packet for each, whenever an endpoint starts.
constexpr size_t kMostPlainSends = 1024;

struct EfaSettings {
  std::string nic;
  std::optional<uint64_t> fabric;
  std::optional<uint64_t> max_region;
};

Result<EfaSettings> Parse(std::string_view detail) {
  EfaSettings settings;
  const auto specs = std::to_array<SettingSpec>({
      {.key = "fabric", .value = &settings.fabric, .words = kFabrics},
      {"max-region", &settings.max_region, uint64_t{1} << 20, uint64_t{1} << 62, true},
  });
  const Result<std::string> nic = ParseDeviceSettings(detail, specs);
  if (!nic.ok()) return nic.status();
  settings.nic = *nic;
  return settings;
}

FabricProfile ProfileOf(const EfaSettings& settings, bool direct, uint32_t version) {
  return {
      .model = FabricProfile::Model::kShared,
      .providers = {"efa"},
      // The plain fabric chooses its protocols, and may emulate them, only while both ends poll.
      .manual_progress = !direct,
      .sleep =
          direct ? FabricProfile::Sleep::kOnDescriptor : FabricProfile::Sleep::kAfterBlockingRead,
      // It numbers each peer's messages, and would start again from zero after a removal. Before
      // 2.6, a removal takes the entry of a newer address with the same queue pair number.
      .lifetime_addresses = direct && version >= FI_VERSION(2, 6) ? 0 : size_t{65536},
      .remedy = direct ? "this machine has no such EFA NIC with RDMA read and write, or its "
                         "libfabric was built without EFA; "
                       : "this machine has no such EFA NIC, or its libfabric was built without "
                         "EFA; ",
      // Left open, it would be efa-direct wherever the hints allow that.
      .nic = FabricProfile::Nic{.fabric = std::string(kFabrics[direct ? 1 : 0]),
                                .name = settings.nic,
                                .domain_suffix = "-rdm",
                                .max_region_bytes = settings.max_region.value_or(kMaxRegionBytes),
                                .max_sends = direct ? SIZE_MAX : kMostPlainSends,
                                .numbers_messages = !direct,
                                // Its close races with the start of another before 2.5.
                                .endpoints_on_loop = version < FI_VERSION(2, 5)}};
}

Status TooOld(const Libfabric& library, std::string_view what, std::string_view why) {
  return Failure(Code::kUnsupported,
                 "{}, and this is {}, where {}; install a newer one, or give its path in "
                 "FENCELINE_LIBFABRIC",
                 what, library.VersionText(), why);
}

}  // namespace

Status CheckEfaSettings(std::string_view detail) { return Parse(detail).status(); }

std::vector<std::string> ListEfaNics() {
  if (!LoadLibfabric().ok()) return {};
  const SignalKeeper keeper;
  return ListNics(ProfileOf({}, false, LoadLibfabric()->version));
}

Result<std::unique_ptr<Device>> OpenEfaDevice(std::string_view detail) {
  const Result<EfaSettings> settings = Parse(detail);
  if (!settings.ok()) return settings.status();
  const Result<Libfabric>& library = LoadLibfabric();
  if (!library.ok()) return library.status();
  if (library->version < FI_VERSION(2, 4)) {
    return TooOld(*library, "efa needs such a NIC and libfabric 2.4 or later",
                  "peers can overrun the completion queue of a busy process");
  }
  const Status plain =
      library->version >= FI_VERSION(2, 5)
          ? Status()
          : TooOld(*library, "fabric efa needs libfabric 2.5 or later",
                   "closing an endpoint stops the loop until a dead peer times out");
  if (settings->fabric == 0 && !plain.ok()) return plain;
  const bool direct = settings->fabric == 1 || !plain.ok();
  Result<std::unique_ptr<Device>> device =
      OpenFabricDevice(ProfileOf(*settings, direct, library->version));
  if (device.ok()) return device;
  const auto nics = settings->nic.empty() ? std::vector<std::string>() : ListEfaNics();
  if (!nics.empty() && std::ranges::count(nics, settings->nic) == 0) {
    return Failure(device.status().code(), "there is no EFA NIC '{}'; this machine has {}",
                   Printable(settings->nic, 64), fmt::join(nics, ", "));
  }
  if (settings->fabric || plain.ok()) return device;
  return Failure(device.status().code(), "{}. Nor does efa-direct work: {}", plain.message(),
                 device.status().message());
}

}  // namespace fenceline::internal
