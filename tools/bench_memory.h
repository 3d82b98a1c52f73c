#pragma once

#include <memory>
#include <span>
#include <string>

#include "hw/gpu/gpu.h"
#include "transport/base/pages.h"

namespace fenceline::tools {

// A benchmark's pool, on the host or on the first GPU that is visible. It throws Error.
class BenchMemory {
 public:
  BenchMemory(size_t bytes, bool on_gpu);
  BenchMemory(const BenchMemory&) = delete;
  BenchMemory& operator=(const BenchMemory&) = delete;
  ~BenchMemory();

  std::span<std::byte> bytes() const { return bytes_; }
  // As FillPattern() and HasPattern().
  void Fill(size_t offset, size_t size, uint64_t seed);
  bool Has(size_t offset, size_t size, uint64_t seed) const;

 private:
  void Copy(internal::Towards towards, size_t offset, std::span<std::byte> on_host) const;

  std::shared_ptr<internal::Gpu> gpu_;
  internal::Pages pages_;
  std::span<std::byte> bytes_;
};

struct GpuSpeed {
  std::string name;
  // Of the slower direction, for one cudaMemcpy after the other with pinned memory.
  double bytes_per_s = 0;
};
GpuSpeed MeasureGpu(size_t copy_bytes);

}  // namespace fenceline::tools
