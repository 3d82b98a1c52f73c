// The owner's side of the table of keys: regions and windows. A key that was withdrawn is fenced.
#pragma once

#include <infiniband/verbs.h>
#include <sys/uio.h>

#include <deque>
#include <span>
#include <string>
#include <vector>

#include "soft/nic/fabric.h"

namespace fenceline::nic {

struct Binding {
  uint32_t window = 0;  // Its handle.
  uint32_t key = 0;     // Its next.
  uint32_t region_key = 0;
  uint64_t address = 0;
  uint64_t length = 0;
  unsigned access = 0;
};

class Keys {
 public:
  struct Range {
    uint64_t first = 0;
    uint64_t length = 0;
    uint64_t host = 0;
    unsigned access = 0;
  };

  // `reuses_at_once` gives keys out again as early as mlx5's driver may: a region takes the last
  // freed region's key unchanged, and a window the last freed window's number.
  Keys(Fabric& fabric, bool reuses_at_once) : fabric_(fabric), reuses_at_once_(reuses_at_once) {}

  // A key that opens nothing yet, or zero if the table is full.
  uint32_t Allocate(KeyRecord::Kind kind, uint32_t domain);
  void Publish(uint32_t key, uint32_t domain, const Range& range);
  void Withdraw(uint32_t key);
  void Free(uint32_t key);
  void FreeAllOf(uint32_t domain);
  // These need no lock. The second returns whether that is news.
  void MarkReleased(uint32_t key) const { At(key).is_released = true; }
  bool MarkUnmapped(uint32_t key, uint64_t first, uint64_t end) const;
  bool HasWindows(uint32_t key) const { return At(key).windows > 0; }

  // These return why they failed, or nothing.
  std::string Bind(const Binding& binding, uint32_t domain, uint32_t pair);
  std::string Invalidate(uint32_t key, uint32_t domain);
  // Checks the whole list, and leaves that part of it in parts().
  Judgement Resolve(std::span<const ibv_sge> list, uint32_t domain, unsigned access,
                    uint64_t offset, uint64_t bytes);

  std::span<const iovec> parts() const { return parts_; }
  void Gather(std::byte* to) const;
  void Scatter(const std::byte* from) const;

 private:
  KeyRecord& At(uint32_t key) const { return fabric_.tables().keys[(key >> 8) % kMaxKeys]; }
  std::deque<uint32_t>& FreeList(KeyRecord::Kind kind) {
    return reuses_at_once_ && kind != KeyRecord::kRegion ? free_windows_ : free_;
  }

  Fabric& fabric_;
  const bool reuses_at_once_;
  uint32_t unused_ = 1;
  std::deque<uint32_t> free_;
  std::deque<uint32_t> free_windows_;
  uint8_t windows_made_ = 0;
  std::vector<iovec> parts_;
};

}  // namespace fenceline::nic
