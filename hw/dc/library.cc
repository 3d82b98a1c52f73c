#include "hw/dc/library.h"

#include "hw/shared_library.h"

namespace fenceline::internal {

const Result<Libmlx5>& LoadLibmlx5() {
  // Never destroyed: an engine with static storage may close after this would have been.
  static const auto* const library = [] {
    SharedLibrary file({.library = "libmlx5",
                        .soname = "libmlx5.so.1",
                        .variable = "FENCELINE_LIBMLX5",
                        .package = "ibverbs-providers"});
    Libmlx5 found;
    file.Find(found.is_supported, "mlx5dv_is_supported");
    file.Find(found.create_qp, "mlx5dv_create_qp");
    file.Find(found.qp_ex_from_ibv_qp_ex, "mlx5dv_qp_ex_from_ibv_qp_ex");
    return file.status().ok() ? new Result<Libmlx5>(found) : new Result<Libmlx5>(file.status());
  }();
  return *library;
}

}  // namespace fenceline::internal
