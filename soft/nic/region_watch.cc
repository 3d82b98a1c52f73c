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

struct WatchedRegion {
  // Under the lock. Returns whether to report it now.
  bool Release(Keys& keys, const char* verb) {
    if (how != nullptr) return false;
    how = verb;
    keys.MarkReleased(key);
    is_reported = !domain->may_be_done;
    if (!is_reported) RegionWatch::has_deferred_ = RegionWatch::has_news_ = true;
    return is_reported;
  }

  uintptr_t first = 0;
  uintptr_t end = 0;
  uint32_t key = 0;
  Domain* domain = nullptr;
  uint64_t moment = 0;
  const char* how = nullptr;  // Once it is released.
  bool is_reported = false;
};

namespace {

// A signal handler that unmaps something must not wait for its own thread.
class HandlerSafeMutex {
 public:
  void lock() {
    is_held_here = true;
    mutex_.lock();
  }
  void unlock() {
    mutex_.unlock();
    is_held_here = false;
  }

  [[gnu::tls_model("initial-exec")]] static inline thread_local volatile bool is_held_here = false;

 private:
  std::mutex mutex_;
};

struct WatchList {
  using Regions = std::multimap<uintptr_t, WatchedRegion>;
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

  // Others' handlers may run in the child of a fork before ours.
  bool MayLook() const { return !HandlerSafeMutex::is_held_here && getpid() == owner; }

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
  pid_t owner = getpid();
  HandlerSafeMutex lock;
  Regions regions;  // By their first byte.
  uintptr_t longest = 0;
  std::atomic<uint64_t> moment = 1;
  std::array<std::atomic<uint32_t>, 1 << 14> starts{};
};

// NOLINTNEXTLINE(*-non-const-global-variables)
std::atomic<WatchList*> watch_list = nullptr;

void ReportReleased(const WatchedRegion& region) {
  Report(Bug::kFreedMemory,
         "memory was {} while it is registered, as the {} bytes at {:#x} with lkey {:#x}. The NIC "
         "may still read or write it; call ibv_dereg_mr first",
         region.how, region.end - region.first, region.first, region.key);
}

// Returns the first of them that is news.
std::optional<WatchedRegion> MarkUnmapped(uintptr_t first, uintptr_t end, const char* how,
                                          uint64_t moment) {
  WatchList& list = *watch_list;
  if (!list.MayLook()) return std::nullopt;
  std::optional<WatchedRegion> found;
  bool is_any = false;
  list.Overlapping(first, end, moment, [&](WatchedRegion& region) {
    is_any = list.machine->keys().MarkUnmapped(region.key, first, end) || is_any;
    if (region.Release(list.machine->keys(), how)) found = region;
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
      {first,
       {first, first + region.length, region.key, static_cast<Domain*>(region.pd), list.moment++}}};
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

void RegionWatch::OnFirstPair() {
  if (has_deferred_) ReportDeferred();
}

void RegionWatch::ReportDeferred() {
  has_news_ = has_deferred_ = false;
  if (!IsActive()) return;
  std::optional<WatchedRegion> found;
  watch_list.load()->Overlapping(0, UINTPTR_MAX, UINT64_MAX, [&](WatchedRegion& region) {
    if (region.how == nullptr || region.is_reported) return;
    region.is_reported = region.domain->pairs > 0;
    if (region.is_reported) found = region;
    if (!region.is_reported) has_deferred_ = true;
  });
  if (found) ReportReleased(*found);
}

void RegionWatch::RemoveDomain(const Domain& domain) {
  if (!IsActive()) return;
  WatchList& list = *watch_list;
  WatchList::Regions taken;
  const std::lock_guard guard(list.lock);
  for (auto next = list.regions.begin(); next != list.regions.end();) {
    const auto region = next++;
    if (region->second.domain == &domain) taken.insert(list.Take(region));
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
  if (bytes == 0 || !list.MayStartIn(first, first + bytes) || !list.MayLook()) return false;
  std::optional<WatchedRegion> found;
  bool is_any = false;
  {
    const std::lock_guard guard(list.lock);
    const auto stop = list.regions.lower_bound(first + bytes);
    for (auto next = list.regions.lower_bound(first); next != stop; ++next) {
      WatchedRegion& region = next->second;
      if (region.end > first + bytes || region.moment >= moment) continue;
      is_any = is_any || region.how == nullptr;
      if (region.Release(list.machine->keys(), how)) found = region;
    }
  }
  if (found) ReportReleased(*found);
  return is_any;
}

void RegionWatch::AfterFree(void* block, size_t bytes) {
  const int error = errno;
  const auto first = reinterpret_cast<uintptr_t>(block);
  const uintptr_t skipped = first % sysconf(_SC_PAGESIZE);
  const uint64_t moment = Moment();
  if (msync(static_cast<std::byte*>(block) - skipped, skipped + bytes, MS_ASYNC) != 0) {
    MarkUnmapped(first, first + bytes, "freed", moment);
  }
  errno = error;
}

void RegionWatch::OnUnmap(void* first, size_t bytes, const char* how, uint64_t moment) {
  const auto start = reinterpret_cast<uintptr_t>(first);
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t end = (start + bytes + page - 1) / page * page;
  if (start % page != 0 || end <= start) return;
  if (const std::optional<WatchedRegion> found = MarkUnmapped(start, end, how, moment)) {
    ReportReleased(*found);
  }
}

}  // namespace fenceline::nic
