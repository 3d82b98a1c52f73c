#include "soft/nic/setup/profile.h"

#include <algorithm>
#include <cstring>

#include "hw/device_settings.h"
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
     .vendor_id = 0xffffff,
     .is_infiniband = true},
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
     .index_bits = 8,
     .slots = 255,
     .max_send_requests = 4096,
     .max_segments = 2,
     .max_rdma_segments = 1,
     .max_inline_bytes = 32,
     .max_send_bytes = 8928,
     .has_shared_receives = false,
     .max_pages = 22'000'000},
});

// Its generations follow the order of Rdma: those of c5n, p4d and p5.
constexpr uint32_t kFirstEfaPart = 0xefa0;

// The settings as typed. A word's value is its index.
struct Given {
  std::optional<uint64_t> pages;
  std::optional<uint64_t> memlock;
  std::optional<uint64_t> copy_on_fork;
  std::optional<uint64_t> pin_ms;
  std::optional<uint64_t> command_us;
  std::optional<uint64_t> rdma;
  std::optional<uint64_t> mtu;
  std::optional<uint64_t> srq;
  std::optional<uint64_t> link;
  std::optional<uint64_t> address;
  std::optional<uint64_t> ece;
  std::optional<uint64_t> flaw;
};

std::vector<internal::SettingSpec> SpecsFor(Given& given) {
  using Word = std::string_view;
  using internal::kAnswers;
  using internal::kMtus;
  static constexpr auto kMemlocks = std::to_array<Word>({"no", "yes", "auto"});
  static constexpr auto kRdmas = std::to_array<Word>({"none", "read", "write"});
  static constexpr auto kLinks = std::to_array<Word>({"ethernet", "ib"});
  static constexpr auto kAddresses = std::to_array<Word>({"link-local", "ipv4", "ipv6"});
  static constexpr auto kFlaws = std::to_array<Word>(
      {"none", "dead-rail", "no-windows", "small-mtu", "late-write", "late-read", "late-send",
       "late-landing", "late-failure", "old-keys", "silent-peer"});
  return {{"pages", &given.pages, 1, uint64_t{1} << 52},
          {.key = "memlock", .value = &given.memlock, .words = kMemlocks},
          {.key = "copy-on-fork", .value = &given.copy_on_fork, .words = kAnswers},
          {"pin-ms", &given.pin_ms, 0, 10'000'000},
          {"command-us", &given.command_us, 0, 10'000'000},
          {.key = "rdma", .value = &given.rdma, .words = kRdmas},
          {.key = "mtu", .value = &given.mtu, .words = kMtus},
          {.key = "srq", .value = &given.srq, .words = kAnswers},
          {.key = "link", .value = &given.link, .words = kLinks},
          {.key = "address", .value = &given.address, .words = kAddresses},
          {"ece", &given.ece, 0, 0xffffff},
          {.key = "flaw", .value = &given.flaw, .words = kFlaws}};
}

Status CheckSettingsFit(const Given& given, const Profile& profile) {
  struct Rule {
    bool is_broken;
    std::string_view key;
    std::string_view kinds;
  };
  const bool is_mlx5 = profile.family == Family::kMlx5;
  for (const Rule& rule :
       {Rule{given.rdma && !profile.is_efa(), "rdma", "efa"},
        Rule{given.mtu && profile.is_efa(), "mtu", "roce, ib and mlx5"},
        Rule{given.srq && (is_mlx5 || profile.is_efa()), "srq", "roce and ib"},
        Rule{given.link && !is_mlx5, "link", "mlx5"},
        Rule{given.address && !profile.is_ethernet(), "address", "roce, and mlx5 on Ethernet"},
        Rule{given.ece && !(is_mlx5 && profile.is_ethernet()), "ece", "mlx5 on Ethernet"},
        Rule{profile.flaw == Flaw::kNoWindows && !is_mlx5, "flaw=no-windows", "mlx5"},
        Rule{profile.flaw == Flaw::kSilentPeer && !profile.is_efa(), "flaw=silent-peer", "efa"}}) {
    if (!rule.is_broken) continue;
    return internal::Failure(Code::kInvalidArgument, "{} is only for {}; leave it out", rule.key,
                             rule.kinds);
  }
  return {};
}

Status ApplySettings(std::string_view text, Profile& profile) {
  Given given;
  const Result<std::string> stray = internal::ParseDeviceSettings(text, SpecsFor(given));
  if (!stray.ok()) return stray.status();
  if (!stray->empty()) {
    return internal::Failure(Code::kInvalidArgument, "'{}' is not a setting; write KEY=VALUE",
                             internal::Printable(*stray, 64));
  }
  profile.max_pages = given.pages.value_or(profile.max_pages);
  if (given.memlock) profile.memlock = static_cast<Memlock>(*given.memlock);
  if (given.copy_on_fork) profile.copies_on_fork = *given.copy_on_fork != 0;
  if (given.pin_ms) profile.pin_time_per_gb = std::chrono::milliseconds(*given.pin_ms);
  if (given.command_us) profile.command_time = std::chrono::microseconds(*given.command_us);
  if (given.rdma) profile.rdma = static_cast<Rdma>(*given.rdma);
  if (given.mtu) profile.mtu = 256U << *given.mtu;
  if (given.srq) profile.has_shared_receives = *given.srq != 0;
  if (given.link) profile.is_infiniband = *given.link != 0;
  if (given.address) profile.address = static_cast<AddressKind>(*given.address);
  if (given.ece) profile.ece_options = static_cast<uint32_t>(*given.ece);
  if (given.flaw) profile.flaw = static_cast<Flaw>(*given.flaw);
  if (profile.is_efa()) profile.part_id = kFirstEfaPart + static_cast<uint32_t>(profile.rdma);
  return CheckSettingsFit(given, profile);
}

}  // namespace

// Programs may dial a GID's address, so none leads off this machine. IPv6 has only one such.
GidBytes AddressOf(int nic, AddressKind kind) {
  const auto last = static_cast<uint8_t>(nic + 1);
  switch (kind) {
    case AddressKind::kIpv4: return {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 127, 0, 0, last};
    case AddressKind::kIpv6: return {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1};
    default: return {0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0x02, 0x00, 0x5e, 0xff, 0xfe, 0x00, 0x53, last};
  }
}

std::string Profile::NicName(int nic) const { return fmt::format("{}{}", nic_prefix, nic); }

std::vector<GidEntry> Profile::GidsOf(int nic, AddressKind kind) const {
  const GidBytes bytes = AddressOf(nic, kind);
  if (family == Family::kRoce) return {{bytes, GidEntry::kRoceV2}};
  if (is_ethernet()) return {{bytes, GidEntry::kRoceV1}, {bytes, GidEntry::kRoceV2}};
  if (kind != AddressKind::kLinkLocal) return {};
  return {{bytes, GidEntry::kInfiniBand}};
}

int Profile::NicOfGid(const GidBytes& gid) const {
  if (is_ethernet() && gid == AddressOf(0, AddressKind::kIpv6)) return kEveryNic;
  const int nic = gid.back() - 1;
  if (nic < 0 || nic >= kMaxNics) return kNowhere;
  return gid == AddressOf(nic, is_ethernet() ? KindOf(gid) : AddressKind::kLinkLocal) ? nic
                                                                                      : kNowhere;
}

Result<Profile> ParseProfile(std::string_view text) {
  const std::string_view name = text.substr(0, text.find(':'));
  const std::string word = internal::Lowercase(internal::Trim(name));
  const auto* found = std::ranges::find(kProfiles, word, &Profile::name);
  if (found == kProfiles.end()) {
    return internal::Failure(Code::kInvalidArgument,
                             "there is no virtual NIC '{}'; use roce, ib, mlx5 or efa",
                             internal::Printable(name, 64));
  }
  Profile profile = *found;
  const Status status = ApplySettings(text.substr(std::min(text.size(), name.size() + 1)), profile);
  if (status.ok()) return profile;
  return internal::Failure(status.code(), "virtual NIC {}: {}", word, status.message());
}

uint64_t NicGuid(int nic) {
  uint64_t guid = 0;
  std::memcpy(&guid, AddressOf(nic, AddressKind::kLinkLocal).data() + 8, sizeof guid);
  return guid;
}

AddressKind KindOf(const GidBytes& gid) {
  if (gid.front() == 0xfe) return AddressKind::kLinkLocal;
  const bool is_mapped =
      std::equal(gid.begin(), gid.begin() + 12, AddressOf(0, AddressKind::kIpv4).begin());
  return is_mapped ? AddressKind::kIpv4 : AddressKind::kIpv6;
}

}  // namespace fenceline::nic
