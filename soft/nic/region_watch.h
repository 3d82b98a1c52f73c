// Finds memory that is freed or unmapped while it is registered.
//
// A real NIC would go on using the pinned pages, which the program no longer sees. Nothing is
// pinned here, so requests that touch what was unmapped fail.
//
// Many programs end by freeing all, which is harmless. So where a domain may be done, the report
// waits until the NIC is used again while the domain has a queue pair.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace fenceline::nic {

class Machine;
struct Domain;
struct Region;

// It has a lock of its own, under which nothing is allocated, because allocators call it.
class RegionWatch {
 public:
  // Under the machine's lock.
  static void Add(Machine& machine, const Region& region);
  static void Remove(const Region& region);
  static void RemoveDomain(const Domain& domain);
  static void OnFirstPair();
  static void OnNicUsed() {
    if (has_news_.load(std::memory_order_relaxed)) ReportDeferred();
  }
  // In the child of a fork.
  static void Abandon();

  static bool IsActive() { return active_.load(std::memory_order_relaxed); }
  // Regions that are added from now on are later than this. It is never zero.
  static uint64_t Moment();
  // Returns whether a region lay in the block. AfterFree() then sees whether that has unmapped it.
  static bool OnFree(void* block, size_t bytes, const char* how = "freed",
                     uint64_t moment = UINT64_MAX);
  static void AfterFree(void* block, size_t bytes);
  static void OnUnmap(void* first, size_t bytes, const char* how = "unmapped",
                      uint64_t moment = UINT64_MAX);

 private:
  friend struct WatchedRegion;
  static void ReportDeferred();

  static inline std::atomic<bool> active_ = false;
  static inline std::atomic<bool> has_news_ = false;
  static inline std::atomic<bool> has_deferred_ = false;
};

}  // namespace fenceline::nic
