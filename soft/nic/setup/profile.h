// The kinds of virtual NIC, and their addresses. It names no verbs type.
#pragma once

#include <fenceline/status.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace fenceline::nic {

inline constexpr int kMaxNics = 64;
// No NIC has the address.
inline constexpr int kNowhere = -1;
// They all have it.
inline constexpr int kEveryNic = 0xff;
inline constexpr uint32_t kMellanoxOnPci = 0x15b3;
inline constexpr std::string_view kFirmwareVersion = "1.0.0";

enum class Family : uint8_t { kRoce, kInfiniBand, kMlx5, kEfa };
// What an EFA NIC does by itself. Each includes those before it.
enum class Rdma : uint8_t { kNone, kRead, kWrite };
// Whether RLIMIT_MEMLOCK holds. kAuto lifts the kernel's default, which a user cannot raise.
enum class Memlock : uint8_t { kNo, kYes, kAuto };
// A breach of what the library assumes of hardware, for `fenceline check` to find.
enum class Flaw : uint8_t {
  kNone,
  kDeadRail,
  kNoWindows,
  kSmallMtu,
  kLateWrite,
  kLateRead,
  kLateSend,
  kLateLanding,
  kLateFailure,
  kOldKeys,
  kSilentPeer,
};
// A NIC has one address of each kind at most, and always the first.
enum class AddressKind : uint8_t { kLinkLocal, kIpv4, kIpv6 };
constexpr unsigned BitOf(AddressKind kind) { return 1U << static_cast<unsigned>(kind); }

using GidBytes = std::array<uint8_t, 16>;

struct GidEntry {
  enum Type : uint8_t { kInfiniBand, kRoceV1, kRoceV2 };  // As ibv_gid_type.
  bool operator==(const GidEntry&) const = default;

  GidBytes bytes{};
  Type type = kInfiniBand;
};

// Every process of a fabric sees the same NICs, as the processes of one machine do. Their settings
// may differ, as those of two machines would.
struct Profile {
  bool has_ece() const { return family == Family::kMlx5 && is_ethernet() && ece_options != 0; }
  bool is_efa() const { return family == Family::kEfa; }
  bool is_ethernet() const { return !is_efa() && !is_infiniband; }
  // It can register a region again, and deletes the completions of a queue pair that is reset.
  bool is_mellanox_like() const { return family == Family::kInfiniBand || family == Family::kMlx5; }
  std::string NicName(int nic) const;
  // The entries that one address has in the port's table.
  std::vector<GidEntry> GidsOf(int nic, AddressKind kind) const;
  int NicOfGid(const GidBytes& gid) const;
  // As ibv_port_cap_flags: the connection manager, and GIDs that are IP addresses.
  uint32_t port_capabilities() const {
    return (is_efa() ? 0 : 1U << 16) | (is_ethernet() ? 1U << 26 : 0);
  }
  uint16_t Lid(int nic) const { return is_infiniband ? nic + 1 : 0; }

  // A queue pair's number is its process's slot, and then an index of this many bits.
  uint32_t max_pairs() const { return 1U << index_bits; }

  Family family = Family::kRoce;
  std::string_view name;
  std::string_view nic_prefix;
  std::string_view driver;
  uint32_t vendor_id = 0;
  uint32_t part_id = 0;
  uint32_t index_bits = 14;
  uint32_t slots = 1023;
  uint32_t max_send_requests = 32768;
  uint32_t max_segments = 32;
  uint32_t max_rdma_segments = 32;
  uint32_t max_inline_bytes = 512;
  uint32_t max_send_bytes = 1U << 30;

  // What settings change. docs/nic.md explains each.
  bool is_infiniband = false;
  bool has_shared_receives = true;
  Rdma rdma = Rdma::kWrite;
  uint32_t mtu = 4096;
  AddressKind address = AddressKind::kIpv4;
  uint32_t ece_options = 3;
  uint64_t max_pages = UINT64_MAX;
  Memlock memlock = Memlock::kAuto;
  bool copies_on_fork = true;
  std::chrono::milliseconds pin_time_per_gb{50};
  std::chrono::microseconds command_time{200};
  Flaw flaw = Flaw::kNone;
};

// From "KIND", or "KIND:KEY=VALUE:...".
Result<Profile> ParseProfile(std::string_view text);

GidBytes AddressOf(int nic, AddressKind kind);
// In network order.
uint64_t NicGuid(int nic);
AddressKind KindOf(const GidBytes& gid);
inline bool IsIpv4(const GidBytes& gid) { return KindOf(gid) == AddressKind::kIpv4; }

}  // namespace fenceline::nic
