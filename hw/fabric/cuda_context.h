// CUDA's driver, loaded when first asked for, so the build needs none. This has met no EFA NIC.
#pragma once

namespace fenceline::internal {

// Makes the primary context of a CUDA device current on this thread, while it lives. It does
// nothing if `gpu` is negative, or if there is no such device or no driver.
class CudaContext {
 public:
  explicit CudaContext(int gpu);
  CudaContext(const CudaContext&) = delete;
  CudaContext& operator=(const CudaContext&) = delete;
  ~CudaContext();

 private:
  int device_ = 0;
  bool is_retained_ = false;
  bool is_current_ = false;
};

}  // namespace fenceline::internal
