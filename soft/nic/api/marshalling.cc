// From the kernel's structures to the library's. librdmacm has libibverbs do that.
#include <infiniband/sa.h>
#include <rdma/ib_user_sa.h>

#include <algorithm>

#include "soft/nic/api/common.h"

namespace fenceline::nic {

// NOLINTBEGIN(misc-use-internal-linkage): exported.
extern "C" {

void ibv_copy_ah_attr_from_kern(ibv_ah_attr* to, ib_uverbs_ah_attr* from) {
  *to = {.grh = {.dgid = {},
                 .flow_label = from->grh.flow_label,
                 .sgid_index = from->grh.sgid_index,
                 .hop_limit = from->grh.hop_limit,
                 .traffic_class = from->grh.traffic_class},
         .dlid = from->dlid,
         .sl = from->sl,
         .src_path_bits = from->src_path_bits,
         .static_rate = from->static_rate,
         .is_global = from->is_global,
         .port_num = from->port_num};
  std::ranges::copy(from->grh.dgid, to->grh.dgid.raw);
}

// The state stays as the caller set it. The connection manager gives only these.
void ibv_copy_qp_attr_from_kern(ibv_qp_attr* to, ib_uverbs_qp_attr* from) {
  *to = {.qp_state = to->qp_state,
         .path_mtu = static_cast<ibv_mtu>(from->path_mtu),
         .qkey = from->qkey,
         .rq_psn = from->rq_psn,
         .sq_psn = from->sq_psn,
         .dest_qp_num = from->dest_qp_num,
         .qp_access_flags = from->qp_access_flags,
         .pkey_index = from->pkey_index,
         .max_rd_atomic = from->max_rd_atomic,
         .max_dest_rd_atomic = from->max_dest_rd_atomic,
         .min_rnr_timer = from->min_rnr_timer,
         .port_num = from->port_num,
         .timeout = from->timeout,
         .retry_cnt = from->retry_cnt,
         .rnr_retry = from->rnr_retry};
  ibv_copy_ah_attr_from_kern(&to->ah_attr, &from->ah_attr);
}

void ibv_copy_path_rec_from_kern(ibv_sa_path_rec* to, ib_user_path_rec* from) {
  *to = {.dlid = from->dlid,
         .slid = from->slid,
         .raw_traffic = static_cast<int>(from->raw_traffic),
         .flow_label = from->flow_label,
         .hop_limit = from->hop_limit,
         .traffic_class = from->traffic_class,
         .reversible = static_cast<int>(from->reversible),
         .numb_path = from->numb_path,
         .pkey = from->pkey,
         .sl = from->sl,
         .mtu_selector = from->mtu_selector,
         .mtu = static_cast<uint8_t>(from->mtu),
         .rate_selector = from->rate_selector,
         .rate = from->rate,
         .packet_life_time_selector = from->packet_life_time_selector,
         .packet_life_time = from->packet_life_time,
         .preference = from->preference};
  std::ranges::copy(from->dgid, to->dgid.raw);
  std::ranges::copy(from->sgid, to->sgid.raw);
}

}  // extern "C"
// NOLINTEND(misc-use-internal-linkage)

}  // namespace fenceline::nic
