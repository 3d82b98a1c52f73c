// libmlx5's direct verbs: DC targets and initiators. Also ECE, which only that provider has.
#include <infiniband/mlx5dv.h>
#include <strings.h>
#include <sys/shm.h>

#include "soft/nic/api/common.h"

namespace fenceline::nic {
namespace {

bool IsMlx5() {
  return ProcessSettings().ok() && ProcessSettings()->profile.family == Family::kMlx5;
}

Refused NotMlx5(std::string_view call) {
  return Refuse(EOPNOTSUPP, "{} needs an mlx5 NIC; use `--nic mlx5`", call);
}

int CheckDirectAttributes(const ibv_qp_init_attr_ex& attributes,
                          const mlx5dv_qp_init_attr& direct) {
  const auto given = [&](uint64_t bit) { return (direct.comp_mask & bit) != 0; };
  constexpr uint32_t kHarmless =
      MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE | MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE;
  if (direct.comp_mask >= 2 * MLX5DV_QP_INIT_ATTR_MASK_DCI_STREAMS) {
    return Refuse(EINVAL, "mlx5dv_create_qp: comp_mask has unknown bits");
  }
  if (given(MLX5DV_QP_INIT_ATTR_MASK_DCI_STREAMS)) return Unsupported("a DCI with streams");
  if ((given(MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS) && direct.send_ops_flags != 0) ||
      (given(MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS) &&
       (direct.create_flags & ~kHarmless) != 0)) {
    return Unsupported("a queue pair with mlx5's own operations or flags");
  }
  if (given(MLX5DV_QP_INIT_ATTR_MASK_DC) != (attributes.qp_type == IBV_QPT_DRIVER)) {
    return Refuse(EINVAL, "DC needs both IBV_QPT_DRIVER and MLX5DV_QP_INIT_ATTR_MASK_DC");
  }
  if (!given(MLX5DV_QP_INIT_ATTR_MASK_DC) || direct.dc_init_attr.dc_type == MLX5DV_DCTYPE_DCI)
    return 0;
  if (direct.dc_init_attr.dc_type != MLX5DV_DCTYPE_DCT) return Refuse(EINVAL, "dc_type is unknown");
  if (attributes.comp_mask != IBV_QP_INIT_ATTR_PD ||
      given(MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS)) {
    return Refuse(EINVAL, "a DC target takes no comp_mask bit but IBV_QP_INIT_ATTR_PD");
  }
  return 0;
}

}  // namespace

int CheckHugePages(const Profile& profile, const char* variable) {
  const char* type = profile.family == Family::kMlx5 ? secure_getenv(variable) : nullptr;
  if (type == nullptr || strcasecmp(type, "HUGE") != 0) return 0;
  const int segment = shmget(IPC_PRIVATE, 2 << 20, SHM_HUGETLB | SHM_R | SHM_W);
  if (segment < 0) return Refuse(ENOMEM, "{} is HUGE, and there is no huge page", variable);
  shmctl(segment, IPC_RMID, nullptr);
  return 0;
}

extern "C" {

// UCX would write the hardware's queues itself. Told no, it uses plain verbs.
bool mlx5dv_is_supported(ibv_device* /*device*/) {
  return IsMlx5() && !IsUcx(__builtin_return_address(0));
}

ibv_context* mlx5dv_open_device(ibv_device* device, mlx5dv_context_attr* attributes) {
  if (!IsMlx5()) return NotMlx5("mlx5dv_open_device");
  if (attributes != nullptr && attributes->flags != 0) return Unsupported("DEVX");
  return ibv_open_device(device);
}

// It has none of the optional capabilities.
int mlx5dv_query_device(ibv_context* /*context*/, mlx5dv_context* attributes) {
  if (!IsMlx5()) return NotMlx5("mlx5dv_query_device");
  attributes->version = 0;
  attributes->flags = attributes->comp_mask = 0;
  return 0;
}

ibv_qp* mlx5dv_create_qp(ibv_context* context, ibv_qp_init_attr_ex* attributes,
                         mlx5dv_qp_init_attr* direct) {
  if (!IsMlx5()) return NotMlx5("mlx5dv_create_qp");
  const mlx5dv_qp_init_attr given = direct != nullptr ? *direct : mlx5dv_qp_init_attr{};
  if (const int error = CheckDirectAttributes(*attributes, given)) return Refused{error};
  if (attributes->qp_type != IBV_QPT_DRIVER) return ibv_create_qp_ex(context, attributes);
  const bool is_target = given.dc_init_attr.dc_type == MLX5DV_DCTYPE_DCT;
  return CreatePair(context, *attributes,
                    {.service = is_target ? Service::kDcTarget : Service::kDcInitiator,
                     .dc_key = is_target ? given.dc_init_attr.dct_access_key : 0});
}

mlx5dv_qp_ex* mlx5dv_qp_ex_from_ibv_qp_ex(ibv_qp_ex* pair) {
  // The real one only adds an offset, and perftest passes null for a DC target.
  if (pair == nullptr) return nullptr;
  using View = decltype(QueuePair::mlx5);
  QueuePair& own = QueuePair::Of(pair);
  const Entered machine(own.qp_base.context);
  if (own.service() != Service::kDcInitiator || own.mlx5.owner != nullptr) return &own.mlx5;
  own.mlx5.owner = &own;
  own.mlx5.wr_set_dc_addr = [](mlx5dv_qp_ex* view, ibv_ah* handle, uint32_t target, uint64_t key) {
    SetDraftTarget(*static_cast<View*>(view)->owner, handle, target, key);
  };
  // An initiator without streams has no use for the number, and perftest passes any.
  own.mlx5.wr_set_dc_addr_stream = [](mlx5dv_qp_ex* view, ibv_ah* handle, uint32_t target,
                                      uint64_t key, uint16_t /*stream*/) {
    view->wr_set_dc_addr(view, handle, target, key);
  };
  return &own.mlx5;
}

// A NIC without ECE reports no options, and only setting them fails.
int ibv_query_ece(ibv_qp* pair, ibv_ece* ece) {
  if (!IsMlx5()) return Refused{EOPNOTSUPP};
  const Entered machine(pair->context);
  *ece = {.vendor_id = kMellanoxOnPci, .options = QueuePair::Of(pair).ece.reported, .comp_mask = 0};
  return 0;
}

int ibv_set_ece(ibv_qp* pair, ibv_ece* ece) {
  if (!IsMlx5()) return Refused{EOPNOTSUPP};
  if (ece->vendor_id == 0) return Refuse(EOPNOTSUPP, "ibv_set_ece: vendor_id is zero");
  if (ece->comp_mask != 0 || ece->vendor_id != kMellanoxOnPci) {
    return Refuse(EINVAL, "ibv_set_ece needs vendor_id {:#x}, and zero in comp_mask",
                  kMellanoxOnPci);
  }
  const Entered machine(pair->context);
  if (!machine->profile().has_ece()) return Refuse(EOPNOTSUPP, "this NIC has no ECE");
  Ece& own = QueuePair::Of(pair).ece;
  own.asked = ece->options;
  own.reported = 0;
  return 0;
}

// It is a hint for congestion control, of which there is none here.
int mlx5dv_map_ah_to_qp(ibv_ah* /*handle*/, uint32_t /*number*/) {
  return IsMlx5() ? 0 : NotMlx5("mlx5dv_map_ah_to_qp");
}

}  // extern "C"
}  // namespace fenceline::nic
