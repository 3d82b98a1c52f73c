#include "soft/nic/path.h"

#include <arpa/inet.h>
#include <netinet/ip.h>

#include <bit>
#include <cstring>

#include "soft/nic/multicast.h"
#include "soft/nic/reports.h"

namespace fenceline::nic {
namespace {

constexpr uint8_t kNextHeaderIsBth = 0x1b;
// On RoCE v2 an IPv4 header fills the second half of the 40 bytes.
constexpr size_t kIpv4HeaderAt = 20;

uint16_t HeaderChecksum(const iphdr& header) {
  uint32_t sum = 0;
  for (const uint16_t word : std::bit_cast<std::array<uint16_t, 10>>(header)) sum += word;
  while (sum > 0xffff) sum = (sum & 0xffff) + (sum >> 16);
  return static_cast<uint16_t>(~sum);
}

GidBytes MappedGid(uint32_t address) {
  GidBytes gid{};
  gid[10] = gid[11] = 0xff;
  std::memcpy(&gid[12], &address, sizeof address);
  return gid;
}

}  // namespace

GidBytes BytesOf(const ibv_gid& gid) { return std::bit_cast<GidBytes>(gid); }
ibv_gid GidOf(const GidBytes& bytes) { return std::bit_cast<ibv_gid>(bytes); }

int ResolvePath(const Profile& profile, const GidTable& gids, const ibv_ah_attr& attributes,
                Bug of_gid, Path& path) {
  if (attributes.port_num != kOnlyPort) {
    return Refuse(Bug::kState, EINVAL, "the address has port_num {}; the NIC has only port 1",
                  attributes.port_num);
  }
  path = {.global = attributes.is_global != 0, .level = attributes.sl, .route = attributes.grh};
  const bool has_lids = profile.is_infiniband;
  if (!path.global && !has_lids) {
    return Refuse(Bug::kState, EINVAL,
                  "an ah_attr has no GRH, and this NIC is addressed by GID, so set is_global and "
                  "give a GID index "
                  "(-g to the ibv_ examples), or use `--nic ib`");
  }
  if (path.global) {
    if (gids.At(path.route.sgid_index) == nullptr) {
      return Refuse(of_gid, EINVAL,
                    "an ah_attr's sgid_index {} is empty; `ibv_devinfo -v` lists the GIDs",
                    path.route.sgid_index);
    }
    const GidEntry& own = *gids.At(path.route.sgid_index);
    if (own.type == GidEntry::kRoceV2 && IsIpv4(own.bytes) != IsIpv4(BytesOf(path.route.dgid))) {
      return Refuse(of_gid, EINVAL, "of the GID at sgid_index {} and dgid, only one is IPv4",
                    path.route.sgid_index);
    }
    path.source = own;
    if (!has_lids) path.target_kind = KindOf(BytesOf(path.route.dgid));
    path.has_ipv4_header = own.type == GidEntry::kRoceV2 && IsIpv4(own.bytes);
    path.nic = profile.NicOfGid(BytesOf(path.route.dgid));
  }
  if (has_lids) path.nic = attributes.dlid <= kMaxNics ? attributes.dlid - 1 : kNowhere;
  path.is_multicast = path.global && !profile.is_efa() && IsMulticast(BytesOf(path.route.dgid));
  if (path.is_multicast) {
    path.nic = kEveryNic;
    path.target_kind = AddressKind::kLinkLocal;
  }
  return 0;
}

bool HasSource(const Path& path, const GidTable& gids) {
  const GidEntry* entry = gids.At(path.route.sgid_index);
  return !path.global || (entry != nullptr && *entry == path.source);
}

void WriteGrh(const Path& path, uint32_t payload_bytes, std::byte* to) {
  const ibv_global_route& route = path.route;
  ibv_grh header{};
  if (path.has_ipv4_header) {
    iphdr ipv4{};
    ipv4.version = 4;
    ipv4.ihl = 5;
    ipv4.tos = route.traffic_class;
    ipv4.tot_len = htons(sizeof ipv4 + payload_bytes);
    ipv4.ttl = route.hop_limit;
    ipv4.protocol = IPPROTO_UDP;
    std::memcpy(&ipv4.saddr, &path.source.bytes[12], sizeof ipv4.saddr);
    std::memcpy(&ipv4.daddr, &route.dgid.raw[12], sizeof ipv4.daddr);
    ipv4.check = HeaderChecksum(ipv4);
    std::memset(to, 0, kIpv4HeaderAt);
    std::memcpy(to + kIpv4HeaderAt, &ipv4, sizeof ipv4);
    return;
  }
  header.version_tclass_flow =
      htonl(6U << 28 | uint32_t{route.traffic_class} << 20 | (route.flow_label & 0xfffff));
  header.paylen = htons(payload_bytes);
  header.next_hdr = kNextHeaderIsBth;
  header.hop_limit = route.hop_limit;
  header.sgid = GidOf(path.source.bytes);
  header.dgid = route.dgid;
  std::memcpy(to, &header, sizeof header);
}

uint8_t RoceTypeOf(const std::byte* header) {
  constexpr uint8_t kUdpOverIpv4 = 0xa;
  return std::to_integer<int>(*header) >> 4 == 6 ? 0 : kUdpOverIpv4;
}

bool ReverseGrh(const GidTable& gids, const ibv_grh& header, ibv_global_route& route) {
  const uint32_t first_word = ntohl(header.version_tclass_flow);
  GidBytes own = BytesOf(header.dgid);
  route = {.dgid = header.sgid,
           .flow_label = first_word & 0xfffff,
           .sgid_index = 0,
           .hop_limit = header.hop_limit,
           .traffic_class = static_cast<uint8_t>(first_word >> 20)};
  if (first_word >> 28 != 6) {
    iphdr ipv4{};
    std::memcpy(&ipv4, reinterpret_cast<const std::byte*>(&header) + kIpv4HeaderAt, sizeof ipv4);
    own = MappedGid(ipv4.daddr);
    route.dgid = GidOf(MappedGid(ipv4.saddr));
    route.hop_limit = ipv4.ttl;
    route.traffic_class = ipv4.tos;
  }
  for (size_t index = gids.slots(); index-- > 0;) {
    route.sgid_index = index;
    const GidEntry* entry = gids.At(index);
    if (entry == nullptr) continue;
    if (IsMulticast(own) ? KindOf(entry->bytes) == KindOf(BytesOf(route.dgid))
                         : entry->bytes == own)
      return true;
  }
  return false;
}

}  // namespace fenceline::nic
