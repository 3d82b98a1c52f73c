#include <fenceline/engine.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "transport/base/errors.h"
#include "transport/runtime/entry.h"

namespace fenceline {
namespace internal {
namespace {

template <typename Done>
void AwaitCommand(Loop& loop, const Done& done) {
  if (loop.simulated_runners() == 0) {
    loop.Await(kNever, done);
  } else if (!loop.Await(loop.core().After(std::chrono::microseconds(1)), done)) {
    loop.Drive(kNever, done);
  }
}

Status OfRegion(const Status& failure, size_t index, size_t count) {
  if (count == 1) return failure;
  return {failure.code(), fmt::format("region {}: {}", index, failure.message()),
          failure.vendor_code()};
}

Status CheckApart(std::span<const MemoryRegion> regions) {
  const auto start = [&](size_t index) { return reinterpret_cast<uintptr_t>(regions[index].data); };
  std::vector<size_t> order(regions.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t index) { return std::pair(start(index), index); });
  const auto found = std::ranges::adjacent_find(order, [&](size_t low, size_t high) {
    return start(high) - start(low) < regions[low].bytes;
  });
  if (found == order.end()) return {};
  return Failure(Code::kInvalidArgument,
                 "regions {} and {} overlap; give each byte once, and layers that share a tensor "
                 "as one region",
                 found[0], found[1]);
}

// Without the lock, as a GPU's driver may keep us waiting.
Result<std::vector<MemoryRange>> RangesOf(Loop& loop, std::span<const MemoryRegion> regions) {
  if (regions.empty() || regions.size() > kMaxRegions) {
    return Failure(Code::kInvalidArgument, "there are {} regions; give 1 to {}", regions.size(),
                   kMaxRegions);
  }
  const Loop::Unlock unlocked(loop);
  if (Status status = CheckApart(regions); !status.ok()) return status;
  std::vector<MemoryRange> ranges;
  for (const auto& [data, bytes, options] : regions) {
    MemoryRange range{.bytes = {static_cast<std::byte*>(data), bytes},
                      .dmabuf = options.dmabuf,
                      .dmabuf_offset = options.dmabuf_offset,
                      .gpu = options.gpu,
                      .read_only = options.read_only,
                      .is_pool = true,
                      .keys_ahead = true,
                      .near_rails = loop.core().limits().RailsOnNode(options.numa_node)};
    const Status status = data == nullptr || bytes == 0
                              ? Status(Code::kInvalidArgument,
                                       "there is nothing to register; give at least one byte, at "
                                       "an address that is not null")
                              : loop.Locate(range);
    if (!status.ok()) return OfRegion(status, ranges.size(), regions.size());
    ranges.push_back(range);
  }
  return ranges;
}

}  // namespace

Status AwaitRegistration(Loop& loop, Region& region) {
  const Shared<Region> held = region;
  AwaitCommand(loop, [&] { return !region.registering(); });
  return loop.closed() && region.status().ok() ? EngineClosed() : region.status();
}

Result<Memory> ToMemory(Loop& loop, Region& first) {
  static constexpr auto kTakeBack = [](Loop& loop, Region& first) {
    const auto returned = [&] { return !first.has_leases(); };
    // Asking may break a lane that others use, and most leases end by themselves in a moment.
    first.AskForLeases(false);
    loop.Await(loop.core().After(loop.core().settings().drain_timeout), returned);
    first.AskForLeases(true);
    loop.Await(kNever, returned);
    first.Close();
    for (size_t index = 0; index < first.count(); ++index) {
      AwaitCommand(loop, [&] { return first[index].deregistered(); });
    }
  };
  const Shared<Region> held = first;
  const Limits& limits = loop.core().limits();
  for (size_t index = 0; index < first.count(); ++index) {
    Region& region = first[index];
    if (const Status status = AwaitRegistration(loop, region); !status.ok()) {
      kTakeBack(loop, first);
      return OfRegion(status, index, first.count());
    }
    if (region.near_rails == 0 && region.range().is_host() && limits.rails() > 1) {
      region.near_rails = limits.RailsOnNode(loop.host().NumaNodeOf(region.bytes().data()));
    }
  }
  return Access::Wrap<Memory>(loop, first, kTakeBack);
}

}  // namespace internal

Result<Memory> Engine::Register(void* data, size_t bytes, const MemoryOptions& options) {
  const MemoryRegion only{.data = data, .bytes = bytes, .options = options};
  return Register({&only, 1});
}

Result<Memory> Engine::Register(std::span<const MemoryRegion> regions) {
  return internal::Enter(*this, [&](internal::Loop& loop) -> Result<Memory> {
    const Result<std::vector<internal::MemoryRange>> ranges = internal::RangesOf(loop, regions);
    if (!ranges.ok()) return ranges.status();
    if (loop.closed()) return internal::EngineClosed();
    auto& first = internal::New<internal::Region>(loop.core(), ranges->front());
    for (const internal::MemoryRange& range : std::span(*ranges).subspan(1)) {
      first.Add(internal::New<internal::Region>(loop.core(), range));
    }
    return ToMemory(loop, first);
  });
}

size_t Memory::regions() const { return handle_ ? handle_->count() : 0; }

std::span<std::byte> Memory::bytes(size_t region) const {
  return region < regions() ? (*handle_)[region].bytes() : std::span<std::byte>();
}

int Memory::gpu(size_t region) const {
  return region < regions() ? (*handle_)[region].range().gpu : -1;
}

}  // namespace fenceline
