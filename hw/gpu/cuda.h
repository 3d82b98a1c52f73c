// CUDA's driver, loaded at run time, so the build needs none. The names and numbers are cuda.h's.
#pragma once

#include <fenceline/status.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace fenceline::internal {

// Each function returns zero for success. Contexts and streams are opaque pointers.
struct Cuda {
  using Address = uint64_t;

  enum PointerAttribute : int {  // NOLINT(performance-enum-size): the driver's.
    kMemoryType = 2,
    kSyncMemops = 6,
    kBufferId = 7,
    kIsManaged = 8,
    kDeviceOrdinal = 9,
  };
  enum DeviceAttribute : int {  // NOLINT(performance-enum-size): the driver's.
    kComputeCapabilityMajor = 75,
    kCanUseHostPointer = 91,
    kWritesOrdering = 118,
    kDmabufSupported = 124,
  };
  static constexpr unsigned kDeviceMemory = 2;
  static constexpr int kToOwner = 100;  // A scope of ordering and of flushing.

  struct CopyAttributes {
    int source_access_order = 1;  // In stream order.
    int hints[4] = {};            // NOLINT(*-c-arrays)
    unsigned flags = 0;
  };

  // "WHAT: the driver's words", or success.
  Status Check(int result, std::string_view what) const;

  int (*cuInit)(unsigned flags) = nullptr;
  int (*cuGetErrorString)(int error, const char** text) = nullptr;
  int (*cuDeviceGet)(int* device, int ordinal) = nullptr;
  int (*cuDeviceGetName)(char* name, int bytes, int device) = nullptr;
  int (*cuDeviceGetAttribute)(int* value, DeviceAttribute attribute, int device) = nullptr;
  int (*cuDeviceGetPCIBusId)(char* text, int bytes, int device) = nullptr;
  int (*cuDevicePrimaryCtxRetain)(void** context, int device) = nullptr;
  int (*cuDevicePrimaryCtxRelease)(int device) = nullptr;
  int (*cuCtxPushCurrent)(void* context) = nullptr;
  int (*cuCtxPopCurrent)(void** context) = nullptr;
  int (*cuThreadExchangeStreamCaptureMode)(int* mode) = nullptr;
  int (*cuPointerGetAttributes)(unsigned count, PointerAttribute* attributes, void** values,
                                Address address) = nullptr;
  int (*cuPointerSetAttribute)(const void* value, PointerAttribute attribute,
                               Address address) = nullptr;
  int (*cuMemGetAddressRange)(Address* start, size_t* bytes, Address address) = nullptr;
  int (*cuMemAlloc)(Address* address, size_t bytes) = nullptr;
  int (*cuMemFree)(Address address) = nullptr;
  int (*cuMemHostRegister)(void* data, size_t bytes, unsigned flags) = nullptr;
  int (*cuMemHostUnregister)(void* data) = nullptr;
  int (*cuStreamCreate)(void** stream, unsigned flags) = nullptr;
  int (*cuStreamDestroy)(void* stream) = nullptr;
  int (*cuStreamSynchronize)(void* stream) = nullptr;
  int (*cuMemcpyDtoHAsync)(void* to, Address from, size_t bytes, void* stream) = nullptr;
  int (*cuMemcpyHtoDAsync)(Address to, const void* from, size_t bytes, void* stream) = nullptr;

  // These are null before CUDA 11.3, 11.7 and 13.0.
  int (*cuFlushGPUDirectRDMAWrites)(int target, int scope) = nullptr;
  int (*cuMemGetHandleForAddressRange)(void* handle, Address address, size_t bytes, int type,
                                       uint64_t flags) = nullptr;
  int (*cuMemcpyBatchAsync)(Address* to, Address* from, size_t* bytes, size_t count,
                            CopyAttributes* attributes, size_t* firsts, size_t attribute_count,
                            void* stream) = nullptr;
};

inline Cuda::Address AddressOf(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// It does not call cuInit: whoever has GPU memory has done so.
const Result<Cuda>& LoadCuda();
// Null unless the process has the driver already, as it must if it has GPU memory. So a program
// that uses no GPU never loads it.
const Cuda* CudaIfLoaded();

// Makes a context current on this thread, while it lives. Our calls then also neither fail for, nor
// spoil, a graph that the application is capturing.
class CurrentContext {
 public:
  CurrentContext(const Cuda& cuda, void* context);
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext();

 private:
  const Cuda& cuda_;
  const bool is_current_;
  int capture_mode_ = 2;  // Relaxed, and meanwhile the thread's own.
};

// The same for the primary context of a CUDA device. It does nothing if `gpu` is negative, or if
// there is no such device or no driver.
class CudaContext {
 public:
  explicit CudaContext(int gpu);
  CudaContext(const CudaContext&) = delete;
  CudaContext& operator=(const CudaContext&) = delete;
  ~CudaContext();

 private:
  int device_ = 0;
  std::optional<CurrentContext> current_;
};

}  // namespace fenceline::internal
