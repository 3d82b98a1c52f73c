// The regions of this process. Any thread may call any method, and failures are Errors.
#pragma once

#include <fenceline/transfer.h>

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "bindings/mooncake/native/listing.h"
#include "bindings/mooncake/native/region.h"

namespace fenceline::mooncake {

// It never changes: a registration makes a new one. So calls read it with no lock.
struct LocalTable {
  uint64_t version = 0;
  std::vector<Range> ranges;
  std::vector<std::shared_ptr<Region>> regions;  // One for each range.
};

class Regions {
 public:
  Regions(Engine& engine, transfer::Agent& agent);

  // Each does all or nothing. Unregistering returns when the memory is safe to free.
  void Register(std::span<const uint64_t> addresses, std::span<const uint64_t> lengths);
  void Unregister(std::span<const uint64_t> addresses);

  // Zeroed host memory that is registered until it is freed.
  uint64_t Allocate(uint64_t length);
  void Free(uint64_t address, uint64_t length);

  // Calls `copy` once, with those bytes, which must all be registered. This is the only way by
  // which the processor touches a region.
  void Touch(uint64_t address, uint64_t length, const std::function<void(std::byte*)>& copy) const;

  std::shared_ptr<const LocalTable> table() const;
  // For a peer. Only the engine's loop calls this.
  Page Answer(const Question& question);

 private:
  using List = std::vector<std::shared_ptr<Region>>;

  void Add(const std::vector<Range>& ranges, const std::shared_ptr<void>& storage);
  std::shared_ptr<Region> StartingAt(uint64_t address) const;
  // It lets other changes go on while it waits.
  void Remove(List gone, std::unique_lock<std::mutex>& change);
  void Publish(List regions);
  void LookForFreed(const LocalTable& table);

  Engine& engine_;
  transfer::Agent& agent_;
  const uint64_t process_;

  // Held for a change, which may wait for the loop. So the loop never takes it.
  std::mutex change_mutex_;
  uint64_t last_serial_ = 0;

  mutable std::mutex table_mutex_;
  std::shared_ptr<const LocalTable> table_ = std::make_shared<LocalTable>();

  // The loop's own.
  std::chrono::steady_clock::time_point next_look_;
  std::vector<uint64_t> freed_serials_;
  uint64_t frees_noticed_ = 0;
};

}  // namespace fenceline::mooncake
