#include "hw/fabric/cuda_context.h"

#include <optional>

#include "hw/shared_library.h"

namespace fenceline::internal {
namespace {

// Each returns zero for success.
struct Libcuda {
  int (*get_device)(int* device, int ordinal) = nullptr;
  int (*retain)(void** context, int device) = nullptr;
  int (*release)(int device) = nullptr;
  int (*push)(void* context) = nullptr;
  int (*pop)(void** context) = nullptr;
};

// Whoever allocated the memory has called cuInit.
const std::optional<Libcuda>& LoadLibcuda() {
  static const std::optional<Libcuda> loaded = []() -> std::optional<Libcuda> {
    SharedLibrary file({.library = "libcuda",
                        .soname = "libcuda.so.1",
                        .variable = "FENCELINE_LIBCUDA",
                        .package = "libcuda1"});
    Libcuda library;
    file.Find(library.get_device, "cuDeviceGet");
    file.Find(library.retain, "cuDevicePrimaryCtxRetain");
    file.Find(library.release, "cuDevicePrimaryCtxRelease_v2");
    file.Find(library.push, "cuCtxPushCurrent_v2");
    file.Find(library.pop, "cuCtxPopCurrent_v2");
    if (!file.status().ok()) return std::nullopt;
    return library;
  }();
  return loaded;
}

}  // namespace

CudaContext::CudaContext(int gpu) {
  if (gpu < 0 || !LoadLibcuda()) return;
  const Libcuda& cuda = *LoadLibcuda();
  void* context = nullptr;
  is_retained_ = cuda.get_device(&device_, gpu) == 0 && cuda.retain(&context, device_) == 0;
  is_current_ = is_retained_ && cuda.push(context) == 0;
}

CudaContext::~CudaContext() {
  if (!is_retained_ || !LoadLibcuda()) return;
  const Libcuda& cuda = *LoadLibcuda();
  void* context = nullptr;
  if (is_current_) cuda.pop(&context);
  cuda.release(device_);
}

}  // namespace fenceline::internal
