// A GPU and its memory, as the driver gives them. Any thread may call these, and any call may wait
// for the driver. They leave the thread's own context as it is.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "hw/gpu/cuda.h"
#include "transport/device.h"

namespace fenceline::internal {

struct PointerKind {
  int gpu = -1;  // Or the host's, or nobody's.
  bool is_managed = false;
  uint64_t allocation = 0;  // No two of a process have the same.
};
PointerKind KindOf(const Cuda& cuda, const void* pointer);

// The part of a range that lies in one allocation.
struct Extent {
  size_t end = 0;  // From the range's start.
  uint64_t allocation = 0;
};
// In order, up to the first hole. An expandable segment has many, and each may be unmapped alone.
// It needs a current context.
std::vector<Extent> ExtentsOf(const Cuda& cuda, std::span<const std::byte> bytes);

enum class Towards : bool { kHost, kGpu };

class Gpu {
 public:
  struct Copy {
    std::byte* on_gpu = nullptr;
    std::byte* on_host = nullptr;
    size_t bytes = 0;
  };

  struct Current : CurrentContext {
    explicit Current(const Gpu& gpu) : CurrentContext(gpu.cuda_, gpu.context_) {}
  };

  // All who ask for one ordinal share it.
  static Result<std::shared_ptr<Gpu>> Open(int ordinal);
  Gpu(const Cuda& cuda, int device, void* context);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  const Cuda& cuda() const { return cuda_; }
  int Attribute(Cuda::DeviceAttribute attribute) const;

  // They are not ordered with the application's kernels. When this returns, with success or not,
  // none is queued any more. Many are quicker if the host's side `is_pinned`.
  Status Run(Towards towards, std::span<const Copy> copies, bool is_pinned = false);

  // What a NIC has written may be out of a kernel's sight until the NIC has read from the GPU, and
  // FlushNicWrites() has returned.
  bool needs_flush() const { return needs_flush_; }
  void FlushNicWrites() const;

 private:
  int EnqueueEach(bool to_gpu, std::span<const Copy> copies, void* stream) const;
  int EnqueueBatch(bool to_gpu, std::span<const Copy> copies, void* stream) const;

  const Cuda& cuda_;
  const int device_;
  void* const context_;
  const bool needs_flush_;
  const bool takes_batches_;
  std::mutex mutex_;
  std::vector<void*> idle_streams_;
};

// A range that the driver knows.
struct GpuMemory {
  // If `for_nic`, it gets a dma-buf if it has none and the driver can.
  static Result<std::shared_ptr<const GpuMemory>> Open(const MemoryRange& range, bool for_nic);

  // False once any of that part was freed, also if something else has the addresses by now.
  // `checked` is the extent that was last found in order, which is not asked about again.
  bool StillHas(std::span<const std::byte> part, const Extent*& checked) const;

  std::shared_ptr<Gpu> gpu;
  MemoryRange range;
  std::vector<Extent> extents = {};
  Descriptor exported = {};  // The range's dma-buf, if it is ours.
  Status export_failure = {};
};

}  // namespace fenceline::internal
