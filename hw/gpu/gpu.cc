#include "hw/gpu/gpu.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <map>

#include "transport/base/errors.h"
#include "transport/base/pages.h"

namespace fenceline::internal {
namespace {

constexpr unsigned kNonBlockingStream = 1;
constexpr int kCurrentContext = 0;
constexpr int kDmabufHandle = 1;
// As NCCL has it, but for machines whose GPU may hang on another bus than PCIe.
#ifdef __x86_64__
constexpr int kFirstOrderedGeneration = 9;
#else
constexpr int kFirstOrderedGeneration = INT_MAX;
#endif

// Without this a plain cudaMemcpy may return before its bytes are where a NIC or our streams read
// them. Memory from cuMemCreate refuses it. The context's flag would serve that, but setting it can
// deadlock with a thread that launches a kernel, and callers synchronize anyway.
void MakeCopiesSynchronous(const Cuda& cuda, const void* pointer) {
  const unsigned on = 1;
  cuda.cuPointerSetAttribute(&on, Cuda::kSyncMemops, AddressOf(pointer));
}

// The caller's whole range, as an expandable segment is many allocations. The driver wants it in
// whole pages of the host.
Status Export(GpuMemory& memory) {
  const Cuda& cuda = memory.gpu->cuda();
  if (cuda.cuMemGetHandleForAddressRange == nullptr ||
      memory.gpu->Attribute(Cuda::kDmabufSupported) == 0) {
    return {Code::kUnsupported, "this GPU's driver gives no dma-buf"};
  }
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const Cuda::Address address = AddressOf(memory.range.bytes.data());
  const size_t offset = address % page;
  int file = -1;
  const int result = cuda.cuMemGetHandleForAddressRange(
      &file, address - offset, RoundUp(offset + memory.range.bytes.size(), page), kDmabufHandle, 0);
  if (result != 0) return cuda.Check(result, "the GPU's driver gives no dma-buf for it");
  const Descriptor drivers(file);
  // Each region keeps one, and the application and the links need theirs.
  if (file > sysconf(_SC_OPEN_MAX) / 2) {
    return {Code::kUnavailable, "too few descriptors are left for its dma-buf; raise `ulimit -n`"};
  }
  // A child that kept it would keep the memory from being freed.
  memory.exported = Descriptor::Uninherited([&] { return fcntl(file, F_DUPFD_CLOEXEC, 0); });
  if (!memory.exported) return SystemFailure("cannot keep its dma-buf", errno);
  memory.range.dmabuf = memory.exported.get();
  memory.range.dmabuf_offset = offset;
  return {};
}

}  // namespace

PointerKind KindOf(const Cuda& cuda, const void* pointer) {
  unsigned type = 0;
  unsigned is_managed = 0;
  PointerKind kind;
  std::array attributes = {Cuda::kMemoryType, Cuda::kIsManaged, Cuda::kDeviceOrdinal,
                           Cuda::kBufferId};
  std::array<void*, 4> values = {&type, &is_managed, &kind.gpu, &kind.allocation};
  // It fails in a process that has not called cuInit, and in a forked child.
  const int result = cuda.cuPointerGetAttributes(attributes.size(), attributes.data(),
                                                 values.data(), AddressOf(pointer));
  if (result == 0 && is_managed != 0) return {.is_managed = true};
  return result == 0 && type == Cuda::kDeviceMemory ? kind : PointerKind();
}

std::vector<Extent> ExtentsOf(const Cuda& cuda, std::span<const std::byte> bytes) {
  std::vector<Extent> extents;
  const Cuda::Address first = AddressOf(bytes.data());
  for (size_t at = 0; at < bytes.size(); at = extents.back().end) {
    Cuda::Address start = 0;
    size_t size = 0;
    if (cuda.cuMemGetAddressRange(&start, &size, first + at) != 0 || start + size <= first + at) {
      break;
    }
    extents.push_back({.end = std::min<size_t>(start + size - first, bytes.size()),
                       .allocation = KindOf(cuda, &bytes[at]).allocation});
  }
  return extents;
}

Result<std::shared_ptr<Gpu>> Gpu::Open(int ordinal) {
  struct Opened {
    std::mutex mutex;
    std::map<int, std::weak_ptr<Gpu>> gpus;
  };
  static auto* const opened = new Opened();
  if (!LoadCuda().ok()) return LoadCuda().status();
  const Cuda& cuda = *LoadCuda();
  const std::scoped_lock lock(opened->mutex);
  if (std::shared_ptr<Gpu> gpu = opened->gpus[ordinal].lock()) return gpu;
  int device = 0;
  void* context = nullptr;
  int result = cuda.cuDeviceGet(&device, ordinal);
  if (result == 0) result = cuda.cuDevicePrimaryCtxRetain(&context, device);
  if (result != 0) return cuda.Check(result, fmt::format("cannot use GPU {}", ordinal));
  auto gpu = std::make_shared<Gpu>(cuda, device, context);
  opened->gpus[ordinal] = gpu;
  return gpu;
}

Gpu::Gpu(const Cuda& cuda, int device, void* context)
    : cuda_(cuda),
      device_(device),
      context_(context),
      needs_flush_(Attribute(Cuda::kWritesOrdering) < Cuda::kToOwner ||
                   Attribute(Cuda::kComputeCapabilityMajor) < kFirstOrderedGeneration),
      // A batch may use the host's pointers as they are, and then faults where they do not work.
      takes_batches_(cuda.cuMemcpyBatchAsync != nullptr &&
                     Attribute(Cuda::kCanUseHostPointer) != 0) {}

Gpu::~Gpu() {
  {
    const Current current(*this);
    for (void* stream : idle_streams_) cuda_.cuStreamDestroy(stream);
  }
  cuda_.cuDevicePrimaryCtxRelease(device_);
}

int Gpu::Attribute(Cuda::DeviceAttribute attribute) const {
  int value = 0;
  return cuda_.cuDeviceGetAttribute(&value, attribute, device_) == 0 ? value : 0;
}

Status Gpu::Run(Towards towards, std::span<const Copy> copies, bool is_pinned) {
  const Current current(*this);
  void* stream = nullptr;
  std::unique_lock lock(mutex_);
  if (!idle_streams_.empty()) {
    stream = idle_streams_.back();
    idle_streams_.pop_back();
  }
  lock.unlock();
  const int made = stream != nullptr ? 0 : cuda_.cuStreamCreate(&stream, kNonBlockingStream);
  if (made != 0) return cuda_.Check(made, "cannot make a CUDA stream");
  const bool to_gpu = towards == Towards::kGpu;
  const int queued = takes_batches_ && is_pinned && copies.size() > 1
                         ? EnqueueBatch(to_gpu, copies, stream)
                         : EnqueueEach(to_gpu, copies, stream);
  const int ended = cuda_.cuStreamSynchronize(stream);
  lock.lock();
  idle_streams_.push_back(stream);
  return cuda_.Check(queued != 0 ? queued : ended, "cannot copy GPU memory");
}

int Gpu::EnqueueEach(bool to_gpu, std::span<const Copy> copies, void* stream) const {
  for (const auto& [on_gpu, on_host, bytes] : copies) {
    const int result = to_gpu ? cuda_.cuMemcpyHtoDAsync(AddressOf(on_gpu), on_host, bytes, stream)
                              : cuda_.cuMemcpyDtoHAsync(on_host, AddressOf(on_gpu), bytes, stream);
    if (result != 0) return result;
  }
  return 0;
}

int Gpu::EnqueueBatch(bool to_gpu, std::span<const Copy> copies, void* stream) const {
  std::vector<Cuda::Address> to;
  std::vector<Cuda::Address> from;
  std::vector<size_t> sizes;
  for (const auto& [on_gpu, on_host, bytes] : copies) {
    to.push_back(AddressOf(to_gpu ? on_gpu : on_host));
    from.push_back(AddressOf(to_gpu ? on_host : on_gpu));
    sizes.push_back(bytes);
  }
  Cuda::CopyAttributes attributes;
  size_t first = 0;
  return cuda_.cuMemcpyBatchAsync(to.data(), from.data(), sizes.data(), sizes.size(), &attributes,
                                  &first, 1, stream);
}

// It does nothing, or fails, where the GPU has nothing of its own to flush.
void Gpu::FlushNicWrites() const {
  if (cuda_.cuFlushGPUDirectRDMAWrites == nullptr) return;
  const Current current(*this);
  cuda_.cuFlushGPUDirectRDMAWrites(kCurrentContext, Cuda::kToOwner);
}

Result<std::shared_ptr<const GpuMemory>> GpuMemory::Open(const MemoryRange& range, bool for_nic) {
  const Result<std::shared_ptr<Gpu>> gpu = Gpu::Open(range.gpu);
  if (!gpu.ok()) return gpu.status();
  const Gpu::Current current(**gpu);
  const PointerKind kind = KindOf((*gpu)->cuda(), range.bytes.data());
  if (kind.gpu != range.gpu) {
    return Failure(Code::kInvalidArgument, "{:#x} is not memory of GPU {}; leave `gpu` out",
                   AddressOf(range.bytes.data()), range.gpu);
  }
  GpuMemory memory{.gpu = *gpu, .range = range, .extents = ExtentsOf((*gpu)->cuda(), range.bytes)};
  MakeCopiesSynchronous((*gpu)->cuda(), range.bytes.data());
  if (for_nic && range.dmabuf < 0) memory.export_failure = Export(memory);
  return {std::make_shared<const GpuMemory>(std::move(memory))};
}

bool GpuMemory::StillHas(std::span<const std::byte> part, const Extent*& checked) const {
  size_t at = part.data() - range.bytes.data();
  const size_t end = at + part.size();
  for (auto extent = std::ranges::upper_bound(extents, at, {}, &Extent::end); at < end; ++extent) {
    if (extent == extents.end()) return false;
    if (&*extent != checked &&
        KindOf(gpu->cuda(), &range.bytes[at]).allocation != extent->allocation) {
      return false;
    }
    checked = &*extent;
    at = extent->end;
  }
  return true;
}

}  // namespace fenceline::internal
