#include "hw/verbs/path.h"

#include <cstring>

#include "transport/base/errors.h"

namespace fenceline::internal {
namespace {

constexpr uint8_t kHopLimit = 64;

}  // namespace

ibv_ah_attr PathTo(const VerbsSettings& settings, const PortState& port, const Gid& ours,
                   uint16_t lid, const Gid& theirs) {
  ibv_ah_attr path{};
  path.port_num = *settings.port;
  path.sl = settings.service_level;
  path.dlid = lid;
  if (ours.type != GidType::kInfiniBand || (port.attributes.flags & IBV_QPF_GRH_REQUIRED) != 0) {
    path.is_global = 1;
    std::memcpy(path.grh.dgid.raw, theirs.bytes.data(), theirs.bytes.size());
    path.grh.sgid_index = static_cast<uint8_t>(ours.index);
    path.grh.hop_limit = kHopLimit;
    path.grh.traffic_class = settings.traffic_class;
  }
  return path;
}

Status CheckGidKinds(const Gid& ours, const Gid& theirs) {
  if (ours.CanReach(theirs)) return {};
  if (ours.type == GidType::kInfiniBand || theirs.type == GidType::kInfiniBand) {
    return {Code::kUnavailable,
            "one port is on InfiniBand, and the other on Ethernet; name ports of the same network"};
  }
  return Failure(Code::kUnavailable,
                 "the ports' GIDs are of different kinds, {} ({}) and {} ({}); choose a like "
                 "pair with the device's setting gid=INDEX",
                 ours.ToString(), ToString(ours.type), theirs.ToString(), ToString(theirs.type));
}

int MakeReady(ibv_qp* pair, ibv_qp_attr attributes) {
  attributes.qp_state = IBV_QPS_RTR;
  const int error =
      Ibv().modify_qp(pair, &attributes,
                      IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  if (error != 0) return error;
  attributes.qp_state = IBV_QPS_RTS;
  return Ibv().modify_qp(pair, &attributes,
                         IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT |
                             IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT);
}

int StartPair(ibv_qp* pair, const VerbsSettings& settings, int access) {
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_INIT;
  attributes.port_num = *settings.port;
  attributes.pkey_index = settings.partition_index;
  attributes.qp_access_flags = std::max(access, 0);
  return Ibv().modify_qp(
      pair, &attributes,
      IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | (access < 0 ? 0 : IBV_QP_ACCESS_FLAGS));
}

}  // namespace fenceline::internal
