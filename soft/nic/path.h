// Where packets go, and the header that tells a datagram's receiver where they came from.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>

#include "soft/nic/setup/bugs.h"
#include "soft/nic/setup/gid_table.h"

namespace fenceline::nic {

inline constexpr uint8_t kOnlyPort = 1;

struct Path {
  int nic = kNowhere;
  bool global = false;
  bool is_multicast = false;
  bool has_ipv4_header = false;
  uint8_t level = 0;
  ibv_global_route route{};
  GidEntry source;
  AddressKind target_kind = AddressKind::kLinkLocal;
};

// Returns an error number. An address that nobody has is no error: packets to it are lost.
// `of_gid` is what a GID that does not fit counts as.
int ResolvePath(const Profile& profile, const GidTable& gids, const ibv_ah_attr& attributes,
                Bug of_gid, Path& path);
// Whether the GID that it sends from is still where it was.
bool HasSource(const Path& path, const GidTable& gids);

void WriteGrh(const Path& path, uint32_t payload_bytes, std::byte* to);
// On Ethernet, ConnectX puts this in a completion's `sl`. Older UCX drops every datagram without
// it.
uint8_t RoceTypeOf(const std::byte* header);
// The way back. False if the header is not addressed to this NIC.
bool ReverseGrh(const GidTable& gids, const ibv_grh& header, ibv_global_route& route);

GidBytes BytesOf(const ibv_gid& gid);
ibv_gid GidOf(const GidBytes& bytes);

}  // namespace fenceline::nic
