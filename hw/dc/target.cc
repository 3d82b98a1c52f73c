#include "hw/dc/target.h"

#include <cerrno>

#include "hw/dc/library.h"
#include "hw/verbs/path.h"

namespace fenceline::internal {

Result<std::unique_ptr<DcTarget>> DcTarget::Open(Card& card, const PortState& port, uint64_t key,
                                                 bool is_public) {
  auto target = std::make_unique<DcTarget>(card);
  ibv_qp_init_attr_ex attributes = card.PairAttributes(target.get());
  attributes.qp_type = IBV_QPT_DRIVER;
  attributes.cap = {};
  if (is_public) {
    ibv_srq_init_attr queue{.srq_context = nullptr,
                            .attr = {.max_wr = 1, .max_sge = 1, .srq_limit = 0}};
    target->no_receives_.reset(Ibv().create_srq(attributes.pd, &queue));
    attributes.srq = target->no_receives_.get();
    if (attributes.srq == nullptr) return SystemFailure("cannot make a receive queue", errno);
  }
  mlx5dv_qp_init_attr direct{};
  direct.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC;
  direct.dc_init_attr.dc_type = MLX5DV_DCTYPE_DCT;
  direct.dc_init_attr.dct_access_key = target->key_ = key;
  target->pair_.reset(LoadLibmlx5()->create_qp(attributes.pd->context, &attributes, &direct));
  if (target->pair_ == nullptr) return SystemFailure("cannot make a DC target", errno);

  const Gid& gid = port.chosen.gid;
  ibv_qp_attr ready{};
  ready.qp_state = IBV_QPS_RTR;
  ready.path_mtu = port.attributes.active_mtu;
  ready.min_rnr_timer = kReceiverPause;
  ready.ah_attr = PathTo(card.settings(), port, gid, port.attributes.lid, gid);
  ibv_qp* pair = target->pair_.get();
  int error = StartPair(pair, card.settings(), IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
  if (error == 0) {
    error = Ibv().modify_qp(pair, &ready,
                            IBV_QP_STATE | IBV_QP_MIN_RNR_TIMER | IBV_QP_AV | IBV_QP_PATH_MTU);
  }
  if (error != 0) return SystemFailure("cannot start a DC target", error);
  // It has its number only now.
  target->address_ = {
      .lid = port.attributes.lid, .number = pair->qp_num, .has_gid = true, .gid = gid.bytes};
  return target;
}

}  // namespace fenceline::internal
