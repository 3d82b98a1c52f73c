// Registered memory, and the keys to it.
#pragma once

#include <memory>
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

class Regions {
 public:
  // With `for_windows`, no region's own key lets a peer in, and memory windows can be bound to it.
  Regions(std::shared_ptr<ProtectionDomain> domain, size_t max_region_bytes, bool for_windows)
      : domain_(std::move(domain)),
        max_region_bytes_(max_region_bytes),
        for_windows_(for_windows) {}

  Status Add(RegionId id, const MemoryRange& memory);
  void Remove(RegionId id) { regions_[id.index] = {}; }

  // A pool's own key serves all of its grants, so it is pinned once. Other grants get their own.
  Result<std::unique_ptr<Key>> Expose(RegionId id, std::span<std::byte> bytes, Rights rights);

  Result<std::unique_ptr<Key>> ExposeAlone(RegionId id, std::span<std::byte> bytes, Rights rights);
  // What a memory window for those bytes is bound to. Null if there can be none.
  ibv_mr* WindowBase(RegionId id, std::span<std::byte> bytes) const;

  ibv_sge Describe(const Segment& segment) const {
    const Region& region = regions_[segment.region.index];
    return {.addr = reinterpret_cast<uintptr_t>(segment.data),
            .length = static_cast<uint32_t>(segment.bytes),
            .lkey = region.keys[region.windows.IndexOf(segment.data)]->lkey};
  }
  // Whether the processor can read it, as it must to send it inline.
  bool IsHostMemory(RegionId id) const { return regions_[id.index].windows.whole().is_host(); }

 private:
  struct Region {
    Windows windows;
    std::vector<Owned<ibv_mr>> keys;  // One for each window.
  };

  const std::shared_ptr<ProtectionDomain> domain_;
  const size_t max_region_bytes_;
  const bool for_windows_;
  uint64_t keys_made_ = 0;
  std::vector<Region> regions_;  // By index.
};

}  // namespace fenceline::internal
