#include "hw/gpu/cuda.h"

#include <link.h>

#include <atomic>

#include "hw/shared_library.h"
#include "transport/base/errors.h"

namespace fenceline::internal {
namespace {

constexpr SharedLibrary::Names kLibcuda = {.library = "the CUDA driver",
                                           .soname = "libcuda.so.1",
                                           .variable = "FENCELINE_LIBCUDA",
                                           .package = "libcuda1"};

Result<Cuda> FindFunctions() {
  SharedLibrary file(kLibcuda);
  Cuda cuda;
  file.Find(cuda.cuInit, "cuInit");
  file.Find(cuda.cuGetErrorString, "cuGetErrorString");
  file.Find(cuda.cuDeviceGet, "cuDeviceGet");
  file.Find(cuda.cuDeviceGetName, "cuDeviceGetName");
  file.Find(cuda.cuDeviceGetAttribute, "cuDeviceGetAttribute");
  file.Find(cuda.cuDeviceGetPCIBusId, "cuDeviceGetPCIBusId");
  file.Find(cuda.cuDevicePrimaryCtxRetain, "cuDevicePrimaryCtxRetain");
  file.Find(cuda.cuDevicePrimaryCtxRelease, "cuDevicePrimaryCtxRelease_v2");
  file.Find(cuda.cuCtxPushCurrent, "cuCtxPushCurrent_v2");
  file.Find(cuda.cuCtxPopCurrent, "cuCtxPopCurrent_v2");
  file.Find(cuda.cuThreadExchangeStreamCaptureMode, "cuThreadExchangeStreamCaptureMode");
  file.Find(cuda.cuPointerGetAttributes, "cuPointerGetAttributes");
  file.Find(cuda.cuPointerSetAttribute, "cuPointerSetAttribute");
  file.Find(cuda.cuMemGetAddressRange, "cuMemGetAddressRange_v2");
  file.Find(cuda.cuMemAlloc, "cuMemAlloc_v2");
  file.Find(cuda.cuMemFree, "cuMemFree_v2");
  file.Find(cuda.cuMemHostRegister, "cuMemHostRegister_v2");
  file.Find(cuda.cuMemHostUnregister, "cuMemHostUnregister");
  file.Find(cuda.cuStreamCreate, "cuStreamCreate");
  file.Find(cuda.cuStreamDestroy, "cuStreamDestroy_v2");
  file.Find(cuda.cuStreamSynchronize, "cuStreamSynchronize");
  file.Find(cuda.cuMemcpyDtoHAsync, "cuMemcpyDtoHAsync_v2");
  file.Find(cuda.cuMemcpyHtoDAsync, "cuMemcpyHtoDAsync_v2");
  file.FindOptional(cuda.cuFlushGPUDirectRDMAWrites, "cuFlushGPUDirectRDMAWrites");
  file.FindOptional(cuda.cuMemGetHandleForAddressRange, "cuMemGetHandleForAddressRange");
  file.FindOptional(cuda.cuMemcpyBatchAsync, "cuMemcpyBatchAsync_v2");
  if (!file.status().ok()) return file.status();
  return cuda;
}

uint64_t LibrariesLoadedSoFar() {
  uint64_t count = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t /*bytes*/, void* result) {
        *static_cast<uint64_t*>(result) = info->dlpi_adds;
        return 1;
      },
      &count);
  return count;
}

}  // namespace

Status Cuda::Check(int result, std::string_view what) const {
  if (result == 0) return {};
  const char* text = nullptr;
  cuGetErrorString(result, &text);
  return {Code::kUnavailable, fmt::format("{}: {}", what, text != nullptr ? text : "CUDA failed"),
          result};
}

const Result<Cuda>& LoadCuda() {
  // Never destroyed, as a job may still use it while the process exits.
  static const auto* const loaded = new Result<Cuda>(FindFunctions());
  return *loaded;
}

// Asking the loader searches the disk, so that is done only when it has loaded something new.
const Cuda* CudaIfLoaded() {
  static std::atomic<bool> is_loaded = false;
  static std::atomic<uint64_t> absent_at = 0;
  if (!is_loaded) {
    const uint64_t count = LibrariesLoadedSoFar();
    if (count == absent_at) return nullptr;
    if (!SharedLibrary::IsLoaded(kLibcuda)) {
      absent_at = count;
      return nullptr;
    }
    is_loaded = true;
  }
  return LoadCuda().ok() ? &*LoadCuda() : nullptr;
}

CurrentContext::CurrentContext(const Cuda& cuda, void* context)
    : cuda_(cuda), is_current_(cuda.cuCtxPushCurrent(context) == 0) {
  if (is_current_) cuda_.cuThreadExchangeStreamCaptureMode(&capture_mode_);
}

CurrentContext::~CurrentContext() {
  if (!is_current_) return;
  cuda_.cuThreadExchangeStreamCaptureMode(&capture_mode_);
  void* context = nullptr;
  cuda_.cuCtxPopCurrent(&context);
}

CudaContext::CudaContext(int gpu) {
  if (gpu < 0 || !LoadCuda().ok()) return;
  const Cuda& cuda = *LoadCuda();
  void* context = nullptr;
  if (cuda.cuDeviceGet(&device_, gpu) == 0 &&
      cuda.cuDevicePrimaryCtxRetain(&context, device_) == 0) {
    current_.emplace(cuda, context);
  }
}

CudaContext::~CudaContext() {
  if (!current_) return;
  current_.reset();
  LoadCuda()->cuDevicePrimaryCtxRelease(device_);
}

}  // namespace fenceline::internal
