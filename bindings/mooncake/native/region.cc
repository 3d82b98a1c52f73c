#include "bindings/mooncake/native/region.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <mutex>
#include <utility>

#include "bindings/mooncake/native/errors.h"

namespace fenceline::mooncake {
namespace {

void* PointerTo(uint64_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): Mooncake's callers give integers.
  return reinterpret_cast<void*>(address);
}

// The region is lent as one page, and not exposed under a name: a name that has gone is waited for,
// while a ticket is refused at once, and is good for no other registration or process.
constexpr std::array<uint32_t, 1> kWhole = {0};

// With MS_ASYNC, Linux only looks for holes.
bool IsMapped(Range range) {
  static const uint64_t page_bytes = getpagesize();
  const uint64_t start = range.base - range.base % page_bytes;
  return msync(PointerTo(start), range.end - start, MS_ASYNC) == 0 || errno != ENOMEM;
}

}  // namespace

Region::Region(Engine& engine, transfer::Agent& agent, Range range, uint64_t serial,
               std::shared_ptr<void> storage)
    : range(range),
      serial(serial),
      is_managed(storage != nullptr),
      storage_(std::move(storage)),
      was_mapped_(IsMapped(range)),
      memory_(engine.Register(PointerTo(range.base), range.bytes()).value()),
      exposure_(agent.Lend(memory_, range.bytes(), kWhole, transfer::Access::kReadWrite).value()),
      ticket_(exposure_.name()) {}

Region::Hold Region::Use() {
  Hold hold(users_, std::try_to_lock);
  if (!hold || is_closing_) {
    Refuse("the region of " + BytesAt(range.bytes(), range.base) +
           " was unregistered during the call; let calls end first");
  }
  if (was_freed_) {
    Refuse("the region of " + BytesAt(range.bytes(), range.base) +
           " was freed while it was registered; unregister memory before freeing it");
  }
  return hold;
}

// A cache's layers mostly lie side by side, and then one system call does for all.
void Region::LookForFreed(std::span<Region* const> regions) {
  if (regions.empty()) return;
  Region& first = *regions.front();
  if (IsMapped({.base = first.range.base, .end = regions.back()->range.end})) return;
  if (regions.size() == 1) {
    if (first.was_mapped_) first.was_freed_ = true;
    return;
  }
  LookForFreed(regions.first(regions.size() / 2));
  LookForFreed(regions.subspan(regions.size() / 2));
}

void Region::BeginClosing() {
  is_closing_ = true;
  // It fails only if the engine has closed, which has taken everything back.
  static_cast<void>(exposure_.TakeBack([] {}));
}

void Region::Close() {
  exposure_ = {};
  const std::scoped_lock lock(users_);
  memory_ = {};
  storage_.reset();
}

}  // namespace fenceline::mooncake
