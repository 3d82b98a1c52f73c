#include "soft/nic/setup/profile.h"

#include <algorithm>
#include <cstring>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::nic {
namespace {

// The vendor and part numbers are those by which programs choose their code paths.
constexpr auto kProfiles = std::to_array<Profile>({
    {.family = Family::kRoce,
     .name = "roce",
     .nic_prefix = "vroce",
     .driver = "fenceline",
     .vendor_id = 0xffffff},
    {.family = Family::kInfiniBand,
     .name = "ib",
     .nic_prefix = "vib",
     .driver = "fenceline",
     .vendor_id = 0xffffff},
    {.family = Family::kMlx5,
     .name = "mlx5",
     .nic_prefix = "mlx5_",
     .driver = "mlx5_core",
     .vendor_id = 0x02c9,
     .part_id = 4125,
     .max_segments = 30,
     .max_rdma_segments = 30,
     .max_inline_bytes = 828},
    // Its queue pairs' numbers have 16 bits.
    {.family = Family::kEfa,
     .name = "efa",
     .nic_prefix = "efa_",
     .driver = "efa",
     .vendor_id = 0x1d0f,
     .part_id = 0xefa2,
     .index_bits = 8,
     .slots = 255,
     .max_send_requests = 4096,
     .max_segments = 2,
     .max_rdma_segments = 1,
     .max_inline_bytes = 32,
     .max_send_bytes = 8928},
});

// Both come from the ranges that are reserved for documentation.
GidBytes LinkLocalGid(int nic) {
  return {0xfe, 0x80, 0,    0,    0,    0,    0,    0,
          0x02, 0x00, 0x5e, 0xff, 0xfe, 0x00, 0x53, static_cast<uint8_t>(nic + 1)};
}

GidBytes Ipv4Gid(int nic) {
  return {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, static_cast<uint8_t>(nic + 1)};
}

}  // namespace

std::string Profile::NicName(int nic) const { return fmt::format("{}{}", nic_prefix, nic); }

std::vector<GidEntry> Profile::Gids(int nic) const {
  if (!is_ethernet()) return {{LinkLocalGid(nic), GidEntry::kInfiniBand}};
  if (family == Family::kRoce) {
    return {{LinkLocalGid(nic), GidEntry::kRoceV2}, {Ipv4Gid(nic), GidEntry::kRoceV2}};
  }
  return {{LinkLocalGid(nic), GidEntry::kRoceV1},
          {LinkLocalGid(nic), GidEntry::kRoceV2},
          {Ipv4Gid(nic), GidEntry::kRoceV1},
          {Ipv4Gid(nic), GidEntry::kRoceV2}};
}

int Profile::NicOfGid(const GidBytes& gid) const {
  const int nic = gid.back() - 1;
  if (nic < 0 || nic >= kMaxNics) return kNowhere;
  return gid == LinkLocalGid(nic) || (is_ethernet() && gid == Ipv4Gid(nic)) ? nic : kNowhere;
}

Result<Profile> FindProfile(std::string_view name) {
  const std::string word = internal::Lowercase(internal::Trim(name));
  const auto* found = std::ranges::find(kProfiles, word, &Profile::name);
  if (found != kProfiles.end()) return *found;
  return internal::Failure(Code::kInvalidArgument,
                           "there is no virtual NIC '{}'; use roce, ib, mlx5 or efa",
                           internal::Printable(name, 64));
}

uint64_t NicGuid(int nic) {
  uint64_t guid = 0;
  std::memcpy(&guid, LinkLocalGid(nic).data() + 8, sizeof guid);
  return guid;
}

bool IsIpv4(const GidBytes& gid) {
  return std::equal(gid.begin(), gid.begin() + 12, Ipv4Gid(0).begin());
}

}  // namespace fenceline::nic
