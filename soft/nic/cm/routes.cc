#include "soft/nic/cm/routes.h"

#include <algorithm>
#include <bit>

#include "soft/nic/reports.h"

namespace fenceline::nic {
namespace {

constexpr uint8_t kPacketLifetime = 16;
constexpr uint8_t kHopLimit = 64;
constexpr uint8_t kExactly = 2;

// RoCE v2 is the last of an address's entries.
uint8_t IndexOfKind(const GidTable& gids, AddressKind kind) {
  size_t index = gids.slots() - 1;
  while (index > 0 && (gids.At(index) == nullptr || KindOf(gids.At(index)->bytes) != kind)) --index;
  return index;
}

// A subnet manager knows both ports. On Ethernet the requester's MTU holds, whatever the peer's is.
uint8_t PathMtu(const Machine& machine, const Id& id) {
  uint32_t mtu = machine.profile().mtu;
  if (id.peer && machine.profile().is_infiniband) mtu = std::min(mtu, id.peer->mtu);
  if (id.peer && machine.profile().is_ethernet() && id.peer->type == Message::kRequest)
    mtu = id.peer->mtu;
  return std::countr_zero(mtu / 128);
}

void FillReadyToReceive(const Machine& machine, const Id& id, ib_uverbs_qp_attr& to) {
  to.qp_attr_mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
  to.ah_attr = AddressOfPeer(machine, id);
  to.path_mtu = PathMtu(machine, id);
  to.dest_qp_num = id.peer->parameters.qp_num;
  to.rq_psn = id.peer->psn;
  if (id.pair_type != IBV_QPT_RC) return;
  to.qp_attr_mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  to.max_dest_rd_atomic = id.own.parameters.responder_resources;
}

// Both ends take the requester's count of retries, and each the other's for a receiver not ready.
void FillReadyToSend(const Id& id, ib_uverbs_qp_attr& to) {
  to.qp_attr_mask = IBV_QP_STATE | IBV_QP_SQ_PSN;
  to.sq_psn = id.own.psn;
  if (id.pair_type != IBV_QPT_RC) return;
  to.qp_attr_mask |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  const Message& request = id.peer->type == Message::kRequest ? *id.peer : id.own;
  to.retry_cnt = std::min<uint8_t>(request.parameters.retry_count, 7);
  to.rnr_retry = std::min<uint8_t>(id.peer->parameters.rnr_retry_count, 7);
  to.timeout = id.ack_timeout.value_or(kPacketLifetime + 1);
  to.max_rd_atomic = id.own.parameters.initiator_depth;
}

}  // namespace

bool HasKind(const Machine& machine, int nic, AddressKind kind) {
  return (machine.gids(nic).kinds() & BitOf(kind)) != 0;
}

AddressKind KindFor(const Machine& machine, int nic, const Address& address) {
  using enum AddressKind;
  for (const AddressKind kind : {address.is_ipv4() ? kIpv4 : kIpv6, kIpv4, kIpv6}) {
    if (HasKind(machine, nic, kind)) return kind;
  }
  return kLinkLocal;
}

rdma_ucm_query_route_resp RouteOf(const Machine& machine, const Id& id) {
  rdma_ucm_query_route_resp route{};
  route.src_addr = id.source.raw;
  route.dst_addr = id.destination.raw;
  if (id.nic == kNowhere) return route;
  route.node_guid = NicGuid(id.nic);
  route.ibdev_index = machine.DeviceIndex(id.nic);
  route.port_num = kOnlyPort;
  route.num_paths = id.has_route ? 1 : 0;
  ib_user_path_rec& path = route.ib_route[0];
  path.pkey = 0xffff;
  std::ranges::copy(AddressOf(id.nic, id.kind), path.sgid);
  if (id.peer_nic != kNowhere) std::ranges::copy(AddressOf(id.peer_nic, id.kind), path.dgid);
  if (!id.has_route) return route;
  path.slid = htons(machine.profile().Lid(id.nic));
  path.dlid = htons(machine.profile().Lid(id.peer_nic));
  path.reversible = path.numb_path = 1;
  path.hop_limit = machine.profile().is_ethernet() ? kHopLimit : 0;
  path.traffic_class = id.traffic_class;
  path.mtu_selector = path.rate_selector = path.packet_life_time_selector = kExactly;
  path.mtu = PathMtu(machine, id);
  path.rate = IBV_RATE_100_GBPS;
  path.packet_life_time = kPacketLifetime;
  return route;
}

ib_uverbs_ah_attr AddressOfPeer(const Machine& machine, const Id& id) {
  ib_uverbs_ah_attr address{};
  address.port_num = kOnlyPort;
  address.dlid = machine.profile().Lid(id.peer_nic);
  if (!machine.profile().is_ethernet()) return address;
  address.is_global = 1;
  std::ranges::copy(AddressOf(id.peer_nic, id.kind), address.grh.dgid);
  address.grh.sgid_index = IndexOfKind(machine.gids(id.nic), id.kind);
  address.grh.hop_limit = kHopLimit;
  address.grh.traffic_class = id.traffic_class;
  return address;
}

// Only RoCE v2 over IPv4 takes an IPv4 group as it is. Elsewhere a multicast GID starts with 0xff.
ib_uverbs_ah_attr AddressOfGroup(const Machine& machine, const Id& id, const Address& group) {
  GidBytes gid = group.bytes();
  const AddressKind kind = group.is_ipv4() ? id.kind : AddressKind::kLinkLocal;
  if (kind != AddressKind::kIpv4 && gid[0] != 0xff) {
    gid[0] = 0xff;
    gid[1] = machine.profile().is_ethernet() ? 0x0e : 0x12;
  }
  ib_uverbs_ah_attr address{};
  address.port_num = kOnlyPort;
  address.dlid = machine.profile().is_ethernet() ? 0 : kFirstMulticastLid + gid.back();
  address.is_global = 1;
  std::ranges::copy(gid, address.grh.dgid);
  address.grh.sgid_index = IndexOfKind(machine.gids(id.nic), kind);
  address.grh.hop_limit = kHopLimit;
  address.grh.traffic_class = id.traffic_class;
  return address;
}

int PairAttributesOf(const Machine& machine, const Id& id, uint32_t state, ib_uverbs_qp_attr& to) {
  if (id.nic == kNowhere) {
    return Refuse(Bug::kState, EINVAL, "the id has no NIC yet; bind it, or resolve an address");
  }
  to.qp_state = state;
  to.port_num = kOnlyPort;
  const bool has_connection = id.state >= Id::kConnecting && !id.is_datagram();
  if (has_connection && id.state >= Id::kDisconnecting) {
    return Refuse(EINVAL,
                  "the id's connection has ended, so it has no attributes for a queue pair");
  }
  if (!has_connection || state == IBV_QPS_INIT) {
    to.qp_attr_mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                      (id.is_datagram() ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    to.qkey = kDatagramQkey;
    if (has_connection) to.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    if (has_connection && id.own.parameters.responder_resources > 0) {
      to.qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    }
    return 0;
  }
  if (!id.peer || (state != IBV_QPS_RTR && state != IBV_QPS_RTS)) {
    return Refuse(Bug::kState, EINVAL,
                  "rdma_init_qp_attr gives INIT, and once the peer has answered, RTR and RTS");
  }
  state == IBV_QPS_RTR ? FillReadyToReceive(machine, id, to) : FillReadyToSend(id, to);
  return 0;
}

}  // namespace fenceline::nic
