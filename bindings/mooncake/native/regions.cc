#include "bindings/mooncake/native/regions.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <iterator>
#include <random>
#include <system_error>
#include <utility>

#include "bindings/mooncake/native/errors.h"

namespace fenceline::mooncake {
namespace {

// Looking for freed regions may take two system calls for each, so the loop does it for one part of
// its time in this many.
constexpr int kTimeForEachLook = 50;

uint64_t BaseOf(const std::shared_ptr<Region>& region) { return region->range.base; }

uint64_t RandomProcess() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>(1)(source);
}

[[noreturn]] void Overlaps(Range range, Range other, const std::string& remedy) {
  throw NumberedError(NumberedError::kOverlaps, "the " + BytesAt(range.bytes(), range.base) +
                                                    " overlap the " +
                                                    BytesAt(other.bytes(), other.base) + remedy);
}

}  // namespace

Regions::Regions(Engine& engine, transfer::Agent& agent)
    : engine_(engine), agent_(agent), process_(RandomProcess()) {}

void Regions::Register(std::span<const uint64_t> addresses, std::span<const uint64_t> lengths) {
  if (addresses.size() != lengths.size()) {
    Refuse("there are " + std::to_string(addresses.size()) + " addresses and " +
           std::to_string(lengths.size()) + " capacities; give as many of each");
  }
  std::vector<Range> ranges;
  for (size_t i = 0; i < addresses.size(); ++i) {
    ranges.push_back({.base = addresses[i], .end = addresses[i] + lengths[i]});
    if (ranges[i].base == 0 || ranges[i].end <= ranges[i].base) {
      Refuse("cannot register " + BytesAt(lengths[i], addresses[i]) +
             "; give the address and size of memory that is not empty");
    }
  }
  Add(ranges, nullptr);
}

void Regions::Add(const std::vector<Range>& ranges, const std::shared_ptr<void>& storage) {
  const std::scoped_lock lock(change_mutex_);
  const std::shared_ptr<const LocalTable> old = table();
  std::vector<Range> sorted = ranges;
  std::ranges::sort(sorted, {}, &Range::base);
  for (size_t i = 0; i < sorted.size(); ++i) {
    if (i > 0 && sorted[i].base < sorted[i - 1].end) {
      Overlaps(sorted[i], sorted[i - 1], " of the same call; register each byte once");
    }
    const auto next = std::ranges::upper_bound(old->ranges, sorted[i].base, {}, &Range::end);
    if (next != old->ranges.end() && next->base < sorted[i].end) {
      Overlaps(sorted[i], *next, ", which are registered; unregister those first");
    }
  }
  List added;
  for (const Range& range : ranges) {
    try {
      added.push_back(std::make_shared<Region>(engine_, agent_, range, ++last_serial_, storage));
    } catch (const Error& error) {
      Refuse("cannot register " + BytesAt(range.bytes(), range.base) + ": " + error.what());
    }
  }
  std::ranges::sort(added, {}, BaseOf);
  List all;
  std::ranges::merge(old->regions, added, std::back_inserter(all), {}, BaseOf, BaseOf);
  Publish(std::move(all));
}

std::shared_ptr<Region> Regions::StartingAt(uint64_t address) const {
  const std::shared_ptr<const LocalTable> now = table();
  const size_t index = FindRange(now->ranges, address);
  if (index < now->ranges.size() && now->ranges[index].base == address) return now->regions[index];
  throw NumberedError(NumberedError::kNotRegistered,
                      "no region starts at " + Hex(address) +
                          "; give an address that was registered or allocated, and only once");
}

void Regions::Unregister(std::span<const uint64_t> addresses) {
  std::unique_lock lock(change_mutex_);
  List gone;
  for (const uint64_t address : addresses) {
    gone.push_back(StartingAt(address));
    if (gone.back()->is_managed) {
      Refuse(Hex(address) + " is a managed buffer; give it to free_managed_buffer");
    }
  }
  Remove(std::move(gone), lock);
}

void Regions::Remove(List gone, std::unique_lock<std::mutex>& change) {
  std::ranges::sort(gone, {}, BaseOf);
  gone.erase(std::ranges::unique(gone).begin(), gone.end());
  List rest;
  std::ranges::set_difference(table()->regions, gone, std::back_inserter(rest), {}, BaseOf, BaseOf);
  Publish(std::move(rest));
  for (const std::shared_ptr<Region>& region : gone) region->BeginClosing();
  change.unlock();
  for (const std::shared_ptr<Region>& region : gone) region->Close();
}

uint64_t Regions::Allocate(uint64_t length) {
  if (length == 0) Refuse("the length is 0; ask for at least one byte");
  void* data = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    const std::string why = std::generic_category().message(errno);
    Refuse("cannot allocate " + std::to_string(length) + " bytes: " + why + "; ask for fewer");
  }
  const std::shared_ptr<void> storage(data, [length](void* start) { munmap(start, length); });
  const auto address = reinterpret_cast<uint64_t>(data);
  Add({{.base = address, .end = address + length}}, storage);
  return address;
}

void Regions::Free(uint64_t address, uint64_t length) {
  std::unique_lock lock(change_mutex_);
  const std::shared_ptr<Region> region = StartingAt(address);
  if (!region->is_managed) {
    Refuse(Hex(address) + " is not a managed buffer; give it to unregister_memory");
  }
  if (length != region->range.bytes()) {
    Refuse("the buffer has " + BytesAt(region->range.bytes(), address) + ", and not " +
           std::to_string(length) + "; give the length that was allocated");
  }
  Remove({region}, lock);
}

void Regions::Touch(uint64_t address, uint64_t length,
                    const std::function<void(std::byte*)>& copy) const {
  if (length == 0) return;
  const std::shared_ptr<const LocalTable> now = table();
  if (FindStray(now->ranges, {&address, 1}, {&length, 1})) {
    Refuse("the " + BytesAt(length, address) + " are not all registered; register them first");
  }
  const size_t first = FindRange(now->ranges, address);
  const size_t last = FindRange(now->ranges, address + length - 1);
  std::vector<Region::Hold> holds;
  for (size_t index = first; index <= last; ++index) {
    Region* const region = now->regions[index].get();
    Region::LookForFreed({&region, 1});
    holds.push_back(region->Use());
    if (region->memory().gpu() >= 0) {
      Refuse("the " + BytesAt(length, address) + " are a GPU's; copy them with CUDA");
    }
  }
  copy(now->regions[first]->memory().bytes().data() + (address - now->ranges[first].base));
}

void Regions::Publish(List regions) {
  auto next = std::make_shared<LocalTable>();
  next->version = table()->version + 1;
  next->ranges.reserve(regions.size());
  for (const std::shared_ptr<Region>& region : regions) next->ranges.push_back(region->range);
  next->regions = std::move(regions);
  std::shared_ptr<const LocalTable> swapped = std::move(next);
  const std::scoped_lock lock(table_mutex_);
  table_.swap(swapped);
}

std::shared_ptr<const LocalTable> Regions::table() const {
  const std::scoped_lock lock(table_mutex_);
  return table_;
}

void Regions::LookForFreed(const LocalTable& table) {
  const auto start = std::chrono::steady_clock::now();
  if (start < next_look_) return;
  std::vector<Region*> all(table.regions.size());
  std::ranges::transform(table.regions, all.begin(), [](const auto& each) { return each.get(); });
  Region::LookForFreed(all);
  std::vector<uint64_t> freed;
  for (const Region* region : all) {
    if (region->was_freed()) freed.push_back(region->serial);
  }
  if (freed != freed_serials_) ++frees_noticed_;
  freed_serials_ = std::move(freed);
  next_look_ =
      start + std::min<Duration>((std::chrono::steady_clock::now() - start) * kTimeForEachLook,
                                 std::chrono::seconds(1));
}

Page Regions::Answer(const Question& question) {
  const std::shared_ptr<const LocalTable> now = table();
  LookForFreed(*now);
  Page page{.stamp = {.process = process_, .version = now->version + frees_noticed_}};
  if (page.stamp == question.known) return page;
  auto next = std::ranges::lower_bound(now->regions, question.from, {}, BaseOf);
  for (; next != now->regions.end() && page.regions.size() < kRegionsInPage; ++next) {
    const Region& region = **next;
    page.regions.push_back({.range = region.range,
                            .serial = region.serial,
                            .is_freed = region.was_freed(),
                            .ticket = region.ticket()});
  }
  page.has_more = next != now->regions.end();
  return page;
}

}  // namespace fenceline::mooncake
