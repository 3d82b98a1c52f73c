// libmlx5, loaded when first asked for.
#pragma once

#include <infiniband/mlx5dv.h>

#include "hw/verbs/library.h"

namespace fenceline::internal {

struct Libmlx5 {
  decltype(&::mlx5dv_is_supported) is_supported = nullptr;
  decltype(&::mlx5dv_create_qp) create_qp = nullptr;
  decltype(&::mlx5dv_qp_ex_from_ibv_qp_ex) qp_ex_from_ibv_qp_ex = nullptr;
};

// Loads FENCELINE_LIBMLX5, or else libmlx5.so.1, once.
const Result<Libmlx5>& LoadLibmlx5();

}  // namespace fenceline::internal
