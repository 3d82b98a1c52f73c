#include "soft/nic/region_watch.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <optional>

#include "soft/nic/machine.h"
#include "soft/nic/reports.h"

namespace fenceline::nic {
namespace {

struct Watched {
  uintptr_t first = 0;
  uintptr_t end = 0;
  uint32_t key = 0;
  uint32_t domain = 0;
  uint64_t moment = 0;
  bool is_reported = false;
};

struct WatchList {
  using Regions = std::multimap<uintptr_t, Watched>;
  static constexpr int kPageBits = 12;

  std::atomic<uint32_t>& StartsIn(uintptr_t page) { return starts[page % starts.size()]; }

  // Without the lock, which spares nearly every free() from taking it.
  bool MayStartIn(uintptr_t first, uintptr_t end) {
    constexpr uintptr_t kPagesWorthALook = 256;
    const uintptr_t last = (end - 1) >> kPageBits;
    if (last - (first >> kPageBits) > kPagesWorthALook) return true;
    for (uintptr_t page = first >> kPageBits; page <= last; ++page) {
      if (StartsIn(page).load(std::memory_order_relaxed) != 0) return true;
    }
    return false;
  }

  // The caller frees it, once it has let go of the lock.
  Regions::node_type Take(Regions::iterator region) {
    --StartsIn(region->first >> kPageBits);
    return regions.extract(region);
  }

  // Calls `visit` for those that overlap the range, under the lock.
  template <typename Visit>
  void Overlapping(uintptr_t first, uintptr_t end, uint64_t before, const Visit& visit) {
    const std::lock_guard guard(lock);
    const auto stop = regions.lower_bound(end);
    for (auto next = regions.lower_bound(first - std::min(first, longest)); next != stop; ++next) {
      if (next->second.end > first && next->second.moment < before) visit(next->second);
    }
  }

  Machine* machine = nullptr;
  std::mutex lock;
  Regions regions;  // By their first byte.
  uintptr_t longest = 0;
  std::atomic<uint64_t> moment = 1;
  std::array<std::atomic<uint32_t>, 1 << 14> starts{};
};

// NOLINTNEXTLINE(*-non-const-global-variables)
std::atomic<WatchList*> watch_list = nullptr;

void ReportReleased(const Watched& region, const char* how) {
  Report(Bug::kFreedMemory,
         "memory was {} while it is registered, as the {} bytes at {:#x} with lkey {:#x}. The NIC "
         "may still read or write it; call ibv_dereg_mr first",
         how, region.end - region.first, region.first, region.key);
}

// Returns the first of them that is news.
std::optional<Watched> MarkUnmapped(uintptr_t first, uintptr_t end, uint64_t moment) {
  WatchList& list = *watch_list;
  std::optional<Watched> found;
  bool is_any = false;
  list.Overlapping(first, end, moment, [&](Watched& region) {
    is_any = list.machine->keys().MarkUnmapped(region.key, first, end) || is_any;
    if (!std::exchange(region.is_reported, true) && !found) found = region;
  });
  // A copy that began before the mark ends before the pages go.
  if (is_any) list.machine->AwaitOwnCopies();
  return found;
}

}  // namespace

void RegionWatch::Add(Machine& machine, const Region& region) {
  if (watch_list == nullptr) watch_list = new WatchList{.machine = &machine};
  WatchList& list = *watch_list;
  const auto first = reinterpret_cast<uintptr_t>(region.addr);
  WatchList::Regions one{
      {first, {first, first + region.length, region.key, NumberOf(region.pd), list.moment++}}};
  const std::lock_guard guard(list.lock);
  list.regions.merge(one);
  list.longest = std::max(list.longest, region.length);
  ++list.StartsIn(first >> WatchList::kPageBits);
  active_ = true;
}

void RegionWatch::Remove(const Region& region) {
  if (!IsActive()) return;
  WatchList& list = *watch_list;
  WatchList::Regions::node_type taken;
  const std::lock_guard guard(list.lock);
  const auto [first, end] = list.regions.equal_range(reinterpret_cast<uintptr_t>(region.addr));
  const auto found =
      std::find_if(first, end, [&](auto& each) { return each.second.key == region.key; });
  if (found != end) taken = list.Take(found);
  active_ = !list.regions.empty();
}

void RegionWatch::RemoveDomain(uint32_t domain) {
  if (!IsActive()) return;
  WatchList& list = *watch_list;
  WatchList::Regions taken;
  const std::lock_guard guard(list.lock);
  for (auto next = list.regions.begin(); next != list.regions.end();) {
    const auto region = next++;
    if (region->second.domain == domain) taken.insert(list.Take(region));
  }
  active_ = !list.regions.empty();
}

// Another thread may have held the lock, so the list is left as it is.
void RegionWatch::Abandon() {
  active_ = false;
  if (WatchList* list = watch_list.exchange(nullptr)) list->machine->KeepUndestroyed(list);
}

uint64_t RegionWatch::Moment() { return watch_list.load()->moment; }

// Only a region within the block counts. One that was rounded to pages covers its neighbours too.
bool RegionWatch::OnFree(void* block, size_t bytes, const char* how, uint64_t moment) {
  WatchList& list = *watch_list;
  const auto first = reinterpret_cast<uintptr_t>(block);
  if (bytes == 0 || !list.MayStartIn(first, first + bytes)) return false;
  std::optional<Watched> found;
  {
    const std::lock_guard guard(list.lock);
    const auto stop = list.regions.lower_bound(first + bytes);
    for (auto next = list.regions.lower_bound(first); next != stop; ++next) {
      Watched& region = next->second;
      if (region.end > first + bytes || region.moment >= moment) continue;
      if (!std::exchange(region.is_reported, true)) found = region;
    }
  }
  if (found) ReportReleased(*found, how);
  return found.has_value();
}

void RegionWatch::AfterFree(void* block, size_t bytes) {
  const int error = errno;
  const auto first = reinterpret_cast<uintptr_t>(block);
  const uintptr_t skipped = first % sysconf(_SC_PAGESIZE);
  const uint64_t moment = Moment();
  if (msync(static_cast<std::byte*>(block) - skipped, skipped + bytes, MS_ASYNC) != 0) {
    MarkUnmapped(first, first + bytes, moment);
  }
  errno = error;
}

void RegionWatch::OnUnmap(void* first, size_t bytes, const char* how, uint64_t moment) {
  const auto start = reinterpret_cast<uintptr_t>(first);
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t end = (start + bytes + page - 1) / page * page;
  if (start % page != 0 || end <= start) return;
  if (const std::optional<Watched> found = MarkUnmapped(start, end, moment)) {
    ReportReleased(*found, how);
  }
}

}  // namespace fenceline::nic
