#include "tools/bench_memory.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <vector>

#include "transport/base/pattern.h"
#include "transport/base/text.h"

namespace fenceline::tools {
namespace {

using internal::Gpu;
using internal::Towards;

void Require(const Status& status) {
  if (!status.ok()) throw Error(status);
}

std::shared_ptr<Gpu> FirstGpu() {
  const internal::Cuda& cuda = internal::LoadCuda().value();
  Require(cuda.Check(cuda.cuInit(0), "--memory gpu needs a GPU that `nvidia-smi` shows"));
  return Gpu::Open(0).value();
}

}  // namespace

BenchMemory::BenchMemory(size_t bytes, bool on_gpu) {
  if (!on_gpu) {
    pages_ = internal::Pages::Allocate(bytes).value();
    bytes_ = pages_.bytes();
    // Untouched pages would all be one page of zeros, and flatter reads.
    std::ranges::fill(bytes_, std::byte{1});
    return;
  }
  gpu_ = FirstGpu();
  const Gpu::Current current(*gpu_);
  internal::Cuda::Address address = 0;
  Require(gpu_->cuda().Check(gpu_->cuda().cuMemAlloc(&address, bytes),
                             "cannot allocate " + internal::FormatSize(bytes) + " on the GPU"));
  bytes_ = {reinterpret_cast<std::byte*>(address), bytes};  // NOLINT(*-int-to-ptr)
}

BenchMemory::~BenchMemory() {
  if (gpu_ == nullptr) return;
  const Gpu::Current current(*gpu_);
  gpu_->cuda().cuMemFree(internal::AddressOf(bytes_.data()));
}

void BenchMemory::Copy(Towards towards, size_t offset, std::span<std::byte> on_host) const {
  const Gpu::Copy copy{bytes_.data() + offset, on_host.data(), on_host.size()};
  if (!on_host.empty()) Require(gpu_->Run(towards, {&copy, 1}));
}

void BenchMemory::Fill(size_t offset, size_t size, uint64_t seed) {
  if (gpu_ == nullptr) return internal::FillPattern(bytes_.subspan(offset, size), seed);
  std::vector<std::byte> copy(size);
  internal::FillPattern(copy, seed);
  Copy(Towards::kGpu, offset, copy);
}

bool BenchMemory::Has(size_t offset, size_t size, uint64_t seed) const {
  if (gpu_ == nullptr) return internal::HasPattern(bytes_.subspan(offset, size), seed);
  std::vector<std::byte> copy(size);
  Copy(Towards::kHost, offset, copy);
  return internal::HasPattern(copy, seed);
}

GpuSpeed MeasureGpu(size_t copy_bytes) {
  using Clock = std::chrono::steady_clock;
  const std::shared_ptr<Gpu> gpu = FirstGpu();
  const internal::Cuda& cuda = gpu->cuda();
  const Gpu::Current current(*gpu);
  const BenchMemory on_gpu(copy_bytes, true);
  const BenchMemory on_host(copy_bytes, false);
  const Gpu::Copy copy{on_gpu.bytes().data(), on_host.bytes().data(), copy_bytes};
  Require(cuda.Check(cuda.cuMemHostRegister(copy.on_host, copy_bytes, 0), "cannot pin memory"));
  double slower = INFINITY;
  for (const Towards towards : {Towards::kHost, Towards::kGpu}) {
    Require(gpu->Run(towards, {&copy, 1}));
    const Clock::time_point start = Clock::now();
    double bytes = 0;
    std::chrono::duration<double> elapsed{};
    for (; elapsed.count() < 0.2; elapsed = Clock::now() - start) {
      Require(gpu->Run(towards, {&copy, 1}));
      bytes += static_cast<double>(copy_bytes);
    }
    slower = std::min(slower, bytes / elapsed.count());
  }
  cuda.cuMemHostUnregister(copy.on_host);
  std::array<char, 128> name{};
  int device = 0;
  if (cuda.cuDeviceGet(&device, 0) == 0) cuda.cuDeviceGetName(name.data(), name.size() - 1, device);
  return {.name = name.data(), .bytes_per_s = slower};
}

}  // namespace fenceline::tools
