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

uint64_t AllocationAt(const std::byte& byte) { return KindOf(*LoadCuda(), &byte).allocation; }

// A pool may be thousands of allocations, too many to ask about for each batch. If a freed tensor
// has lost any, it has lost one of these three, as its neighbours keep only those at its ends.
uint64_t SampleAllocations(std::span<const std::byte> bytes) {
  uint64_t mixed = 0;
  for (const size_t at : {size_t{0}, bytes.size() / 2, bytes.size() - 1}) {
    mixed = mixed * 0x9e3779b97f4a7c15 + AllocationAt(bytes[at]);
  }
  return mixed;
}

// Notes how to tell that it was freed, also if something else has the addresses by then.
Status NoteAllocations(const Cuda& cuda, MemoryRange& range) {
  const CudaContext context(range.gpu);
  const std::vector<Extent> extents = ExtentsOf(cuda, range.bytes);
  if (const size_t found = extents.empty() ? 0 : extents.back().end; found < range.bytes.size()) {
    return Failure(Code::kInvalidArgument,
                   "only {} of the {} bytes at {:#x} are allocated on GPU {}; check the length",
                   found, range.bytes.size(), AddressOf(range.bytes.data()), range.gpu);
  }
  if (extents.size() == 1) {
    range.allocation = extents[0].allocation;
    range.is_allocated = [](const MemoryRange& it) {
      return AllocationAt(it.bytes[0]) == it.allocation;
    };
  } else if (!extents.empty()) {
    range.allocation = SampleAllocations(range.bytes);
    range.is_allocated = [](const MemoryRange& it) {
      return SampleAllocations(it.bytes) == it.allocation;
    };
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
  if (range.near_rails == 0 && limits.rails() > 1) {
    range.near_rails = NearestRails(limits, AttachmentOfGpu(*cuda, range.gpu));
  }
  return NoteAllocations(*cuda, range);
}

}  // namespace fenceline::internal
