// Where packets go, and the header that tells a datagram's receiver where they came from.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>

#include "soft/nic/setup/profile.h"

namespace fenceline::nic {

inline constexpr uint8_t kOnlyPort = 1;

struct Path {
  int nic = kNowhere;
  bool global = false;
  bool has_ipv4_header = false;
  uint8_t level = 0;
  ibv_global_route route{};
  GidBytes source{};
};

// Returns an error number. An address that nobody has is no error: packets to it are lost.
int ResolvePath(const Profile& profile, int own_nic, const ibv_ah_attr& attributes, Path& path);

void WriteGrh(const Path& path, uint32_t payload_bytes, std::byte* to);
// The way back. False if the header is not addressed to this NIC.
bool ReverseGrh(const Profile& profile, int own_nic, const ibv_grh& header,
                ibv_global_route& route);

GidBytes BytesOf(const ibv_gid& gid);
ibv_gid GidOf(const GidBytes& bytes);

}  // namespace fenceline::nic
