#include "hw/gpu/locate.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "hw/gpu/gpu.h"
#include "hw/topology.h"
#include "transport/base/errors.h"

namespace fenceline::internal {
namespace {

// GPU memory that was freed is still mapped, with no access. Linux tells that from 5.14 on.
bool IsReadable(std::span<std::byte> bytes) {
  static const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  if (bytes.size() > PTRDIFF_MAX) return false;
  const auto page_of = [](std::byte* at) { return at - AddressOf(at) % page; };
  std::byte* const first = page_of(bytes.data());
  if (msync(first, bytes.size() + (bytes.data() - first), MS_ASYNC) != 0) return errno != ENOMEM;
  return madvise(first, 0, MADV_POPULATE_READ) != 0 ||
         (madvise(first, 1, MADV_POPULATE_READ) == 0 &&
          madvise(page_of(&bytes.back()), 1, MADV_POPULATE_READ) == 0);
}

// An expandable segment is many allocations, and may have holes.
Status CheckAllocated(const Cuda& cuda, std::span<std::byte> bytes, int gpu) {
  const CudaContext context(gpu);
  const Cuda::Address first = AddressOf(bytes.data());
  for (Cuda::Address at = first; at - first < bytes.size();) {
    Cuda::Address start = 0;
    size_t size = 0;
    if (cuda.cuMemGetAddressRange(&start, &size, at) != 0 || start + size <= at) {
      return Failure(Code::kInvalidArgument,
                     "only {} of the {} bytes at {:#x} are allocated on GPU {}; check the length",
                     at - first, bytes.size(), first, gpu);
    }
    at = start + size;
  }
  return {};
}

Attachment AttachmentOfGpu(const Cuda& cuda, int gpu) {
  int device = 0;
  std::array<char, 32> address{};
  const bool is_known = cuda.cuDeviceGet(&device, gpu) == 0 &&
                        cuda.cuDeviceGetPCIBusId(address.data(), address.size() - 1, device) == 0;
  return is_known ? AttachmentOfPciDevice(address.data()) : Attachment();
}

}  // namespace

Status LocateMemory(MemoryRange& range, const Limits& limits) {
  const Cuda* cuda = CudaIfLoaded();
  const PointerKind kind = cuda != nullptr ? KindOf(*cuda, range.bytes.data()) : PointerKind();
  const Cuda::Address address = AddressOf(range.bytes.data());
  if (kind.is_managed) {
    return Failure(Code::kUnsupported,
                   "{:#x} is CUDA managed memory, whose pages move; allocate it with cudaMalloc, "
                   "or on the host",
                   address);
  }
  if (kind.gpu < 0) {
    if (!range.is_host() || IsReadable(range.bytes)) return {};
    return Failure(Code::kInvalidArgument,
                   "the {} bytes at {:#x} are not all memory of the host or of a GPU; check the "
                   "length, and that they were not freed",
                   range.bytes.size(), address);
  }
  if (range.gpu >= 0 && range.gpu != kind.gpu) {
    return Failure(Code::kInvalidArgument, "{:#x} lies on GPU {}, and not on {}; leave `gpu` out",
                   address, kind.gpu, range.gpu);
  }
  range.gpu = kind.gpu;
  range.allocation = kind.allocation;
  range.is_allocated = IsAllocated;
  if (range.near_rails == 0 && limits.rails() > 1) {
    range.near_rails = NearestRails(limits, AttachmentOfGpu(*cuda, range.gpu));
  }
  return CheckAllocated(*cuda, range.bytes, range.gpu);
}

}  // namespace fenceline::internal
