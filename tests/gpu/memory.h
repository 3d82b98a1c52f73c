// GPU memory for tests, from the stand-in driver or a real one.
#pragma once

#include <dlfcn.h>

#include <cstdlib>

#include "hw/gpu/gpu.h"
#include "tests/support/rig.h"
#include "transport/base/pages.h"

namespace fenceline::test {

// A function of the driver that the library does not need, or null.
template <typename Function>
Function* FromDriver(const char* name) {
  const char* path = secure_getenv("FENCELINE_LIBCUDA");
  static void* const driver = dlopen(path != nullptr ? path : "libcuda.so.1", RTLD_NOW);
  return reinterpret_cast<Function*>(dlsym(driver, name));
}

template <typename... Arguments>
void CallDriver(const char* name, Arguments... arguments) {
  ASSERT_EQ(FromDriver<int(Arguments...)>(name)(arguments...), 0) << name;
}

inline bool HasStandIn() { return FromDriver<void()>("StandInHoldCopies") != nullptr; }

// The second, where there is one.
inline int LastGpu() {
  int device = 0;
  CallDriver("cuInit", 0U);
  return internal::LoadCuda()->cuDeviceGet(&device, 1) == 0 ? 1 : 0;
}

// No copy lands while this lives.
struct HeldCopies {
  HeldCopies() { Hold(true); }
  HeldCopies(const HeldCopies&) = delete;
  HeldCopies& operator=(const HeldCopies&) = delete;
  ~HeldCopies() { Hold(false); }

  static bool AreWaiting() { return Hold(true) > 0; }
  static size_t Hold(bool holds) { return FromDriver<size_t(bool)>("StandInHoldCopies")(holds); }
};

enum class Where : uint8_t { kHost, kGpu, kLastGpu, kExpandable };

// Its bytes are set and seen as a kernel would.
class Tensor {
 public:
  static constexpr size_t kChunk = size_t{2} << 20;

  Tensor(Where where, const std::string& contents) : where_(where), size_(contents.size()) {
    if (where == Where::kHost) {
      host_ = contents;
      return;
    }
    CallDriver("cuInit", 0U);
    gpu_ = internal::Gpu::Open(ordinal()).value();
    const internal::Gpu::Current current(*gpu_);
    where == Where::kExpandable ? MapChunks() : CallDriver("cuMemAlloc_v2", &address_, size_);
    Set(0, contents);
  }
  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;
  ~Tensor() { Free(); }

  void Free() {
    if (gpu_ == nullptr || where_ == Where::kExpandable) return;
    const std::shared_ptr<internal::Gpu> gpu = std::exchange(gpu_, nullptr);
    const internal::Gpu::Current current(*gpu);
    CallDriver("cuMemFree_v2", address_);
  }

  // Of an expandable one, as PyTorch does with the chunks that no tensor has a part of.
  void Unmap(size_t chunk) {
    const internal::Gpu::Current current(*gpu_);
    CallDriver("cuMemUnmap", address_ + chunk * kChunk, kChunk);
  }

  void Map(size_t chunk) {
    const internal::Gpu::Current current(*gpu_);
    const std::array<int, 8> pinned_on_gpu_0{1, 0, 1, 0};
    const std::array<int, 3> read_write_on_gpu_0{1, 0, 3};
    const uint64_t at = address_ + chunk * kChunk;
    uint64_t handle = 0;
    CallDriver("cuMemCreate", &handle, kChunk, pinned_on_gpu_0.data(), uint64_t{0});
    CallDriver("cuMemMap", at, kChunk, size_t{0}, handle, uint64_t{0});
    CallDriver("cuMemSetAccess", at, kChunk, read_write_on_gpu_0.data(), size_t{1});
  }

  int ordinal() const {
    return where_ == Where::kHost ? -1 : where_ == Where::kLastGpu ? LastGpu() : 0;
  }
  char* data() {
    return where_ == Where::kHost ? host_.data()
                                  : reinterpret_cast<char*>(address_);  // NOLINT(*-int-to-ptr)
  }
  MemoryRegion region() { return {data(), size_}; }

  void Set(size_t offset, const std::string& bytes) {
    if (gpu_ == nullptr) return void(bytes.copy(&host_[offset], bytes.size()));
    const internal::Gpu::Current current(*gpu_);
    CallDriver("cuMemcpyHtoD_v2", address_ + offset, bytes.data(), bytes.size());
    CallDriver("cuCtxSynchronize");
  }

  std::string Get(size_t offset = 0, size_t size = std::string::npos) const {
    if (gpu_ == nullptr) return host_.substr(offset, size);
    std::string bytes(std::min(size, size_ - offset), '\0');
    const internal::Gpu::Current current(*gpu_);
    CallDriver("cuMemcpyDtoH_v2", bytes.data(), address_ + offset, bytes.size());
    return bytes;
  }

 private:
  // As PyTorch's expandable segments are made. The addresses after them have nothing.
  void MapChunks() {
    const size_t mapped = internal::RoundUp(size_, kChunk);
    CallDriver("cuMemAddressReserve", &address_, mapped + kChunk, size_t{0}, uint64_t{0},
               uint64_t{0});
    for (size_t chunk = 0; chunk < mapped / kChunk; ++chunk) Map(chunk);
  }

  const Where where_;
  const size_t size_;
  std::string host_;
  std::shared_ptr<internal::Gpu> gpu_;
  uint64_t address_ = 0;
};

// While it lives, the stand-in driver lacks something.
struct Lacking {
  // NOLINTBEGIN(concurrency-mt-unsafe): no engine is at work meanwhile.
  explicit Lacking(const char* word) { setenv("FENCELINE_TEST_CUDA", word, 1); }
  Lacking(const Lacking&) = delete;
  Lacking& operator=(const Lacking&) = delete;
  ~Lacking() { setenv("FENCELINE_TEST_CUDA", "", 1); }
  // NOLINTEND(concurrency-mt-unsafe)
};

inline bool IsNic(std::string_view device) {
  return device.starts_with("verbs") || device.starts_with("dc") || device.starts_with("efa");
}

}  // namespace fenceline::test
