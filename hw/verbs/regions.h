// Registered memory, and the keys to it.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "hw/adapter.h"
#include "hw/verbs/library.h"
#include "hw/windows.h"

namespace fenceline::internal {

// An open NIC and its protection domain. Whatever was made in it shares it.
struct ProtectionDomain {
  Owned<ibv_context> context;
  Owned<ibv_pd> domain;

  // The NIC knows the bytes by their addresses plus `shift`.
  Result<Owned<ibv_mr>> Register(const MemoryRange& memory, unsigned access,
                                 uint64_t shift = 0) const;
};

unsigned RemoteAccess(Rights rights);

// The kernel allows none on a dma-buf, and pins memory that may have them for writing.
inline bool TakesWindows(const MemoryRange& memory) {
  return memory.dmabuf < 0 && !memory.read_only;
}

// Memory that the NIC knows.
struct PinnedRegion {
  // Returns whether the NIC has let go of all of it.
  bool Unpin();

  Windows windows;
  std::shared_ptr<ProtectionDomain> domain;
  std::vector<Owned<ibv_mr>> keys;  // One for each window.
  uint64_t shift = 0;
};

// Pin() and MakeKey() are slow, and for any thread. The rest is for the loop.
class Regions {
 public:
  // With `for_windows`, no region's own key lets a peer in, and memory windows can be bound to it.
  // A key is then the only fence, and the NIC gives keys out again. So each registration has
  // addresses that no other had, and an old key finds nothing at its old address.
  Regions(std::shared_ptr<ProtectionDomain> domain, size_t max_region_bytes, bool for_windows);

  Result<PinnedRegion> Pin(const MemoryRange& memory);
  // A registration of just these bytes.
  Result<std::unique_ptr<Key>> MakeKey(const MemoryRange& memory, Rights rights);

  void Add(RegionId id, PinnedRegion region);
  PinnedRegion Take(RegionId id) { return std::exchange(regions_[id.index], {}); }

  // A pool's own key serves all of its grants, so it is pinned once.
  std::unique_ptr<Key> BorrowPoolKey(RegionId id, std::span<std::byte> bytes) const;
  // How to bind a memory window to those bytes. Nothing if there can be none.
  std::optional<ibv_mw_bind_info> WindowRange(RegionId id, std::span<std::byte> bytes,
                                              Rights rights) const;

  // The processor copies what goes inline, so that needs the pointer and not the NIC's address.
  ibv_sge Describe(const Segment& segment, bool is_inline) const {
    const PinnedRegion& region = regions_[segment.region.index];
    return {.addr = reinterpret_cast<uintptr_t>(segment.data) + (is_inline ? 0 : region.shift),
            .length = static_cast<uint32_t>(segment.bytes),
            .lkey = region.keys[region.windows.IndexOf(segment.data)]->lkey};
  }
  // Whether the processor can read it, as it must to send it inline.
  bool IsHostMemory(RegionId id) const { return regions_[id.index].windows.whole().is_host(); }

 private:
  // What to add to the pointers of a new registration.
  uint64_t NextShift(std::span<const std::byte> bytes);

  const std::shared_ptr<ProtectionDomain> domain_;
  const size_t max_region_bytes_;
  const bool for_windows_;
  std::mutex address_mutex_;
  uint64_t next_address_;
  std::vector<PinnedRegion> regions_;  // By index.
};

}  // namespace fenceline::internal
