#include "hw/gpu/gpu.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <map>

#include "transport/base/errors.h"
#include "transport/base/pages.h"

namespace fenceline::internal {
namespace {

constexpr unsigned kNonBlockingStream = 1;
constexpr unsigned kContextSyncMemops = 0x80;
constexpr int kHostCanFlush = 1;
constexpr int kCurrentContext = 0;
constexpr int kDmabufHandle = 1;

// Without this a plain cudaMemcpy may return before its bytes are where a NIC would read them.
// Memory from cuMemCreate refuses the attribute, and is served by the context's flag.
void MakeCopiesSynchronous(const Cuda& cuda, const void* pointer) {
  unsigned flags = 1;
  if (cuda.cuPointerSetAttribute(&flags, Cuda::kSyncMemops, AddressOf(pointer)) == 0) return;
  if (cuda.cuCtxSetFlags != nullptr && cuda.cuCtxGetFlags(&flags) == 0) {
    cuda.cuCtxSetFlags(flags | kContextSyncMemops);
  }
}

// The caller's whole range, as an expandable segment is many allocations. The driver wants it in
// whole pages of the host.
void Export(GpuMemory& memory) {
  const Cuda& cuda = memory.gpu->cuda();
  if (cuda.cuMemGetHandleForAddressRange == nullptr ||
      memory.gpu->Attribute(Cuda::kDmabufSupported) == 0) {
    return;
  }
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const Cuda::Address address = AddressOf(memory.range.bytes.data());
  const size_t offset = address % page;
  int file = -1;
  if (cuda.cuMemGetHandleForAddressRange(&file, address - offset,
                                         RoundUp(offset + memory.range.bytes.size(), page),
                                         kDmabufHandle, 0) != 0) {
    return;
  }
  // A child that kept it would keep the memory from being freed.
  const Descriptor drivers(file);
  memory.exported = Descriptor::Uninherited([&] { return fcntl(file, F_DUPFD_CLOEXEC, 0); });
  memory.range.dmabuf = memory.exported.get();
  memory.range.dmabuf_offset = offset;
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

Gpu::Current::~Current() {
  void* context = nullptr;
  if (result_ == 0) cuda_.cuCtxPopCurrent(&context);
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
      needs_flush_(Attribute(Cuda::kWritesOrdering) < Cuda::kToOwner) {}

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

Status Gpu::Run(Towards towards, std::span<const Copy> copies) {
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
  const int queued = Enqueue(towards, copies, stream);
  const int ended = cuda_.cuStreamSynchronize(stream);
  lock.lock();
  idle_streams_.push_back(stream);
  return cuda_.Check(queued != 0 ? queued : ended, "cannot copy GPU memory");
}

int Gpu::Enqueue(Towards towards, std::span<const Copy> copies, void* stream) const {
  const bool to_gpu = towards == Towards::kGpu;
  if (cuda_.cuMemcpyBatchAsync == nullptr || copies.size() == 1) {
    for (const auto& [on_gpu, on_host, bytes] : copies) {
      const int result = to_gpu
                             ? cuda_.cuMemcpyHtoDAsync(AddressOf(on_gpu), on_host, bytes, stream)
                             : cuda_.cuMemcpyDtoHAsync(on_host, AddressOf(on_gpu), bytes, stream);
      if (result != 0) return result;
    }
    return 0;
  }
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

bool Gpu::can_flush() const {
  return cuda_.cuFlushGPUDirectRDMAWrites != nullptr &&
         (Attribute(Cuda::kFlushWritesOptions) & kHostCanFlush) != 0;
}

// It fails only with a context that has failed, in which no kernel runs any more.
void Gpu::FlushNicWrites() const {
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
  GpuMemory memory{.gpu = *gpu, .range = range, .allocation = kind.allocation};
  if (for_nic) MakeCopiesSynchronous((*gpu)->cuda(), range.bytes.data());
  if (for_nic && range.dmabuf < 0) Export(memory);
  return {std::make_shared<const GpuMemory>(std::move(memory))};
}

}  // namespace fenceline::internal
