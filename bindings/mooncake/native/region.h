// One range of this process's memory, registered and lent to its peers.
#pragma once

#include <fenceline/transfer.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <shared_mutex>
#include <span>
#include <string>

#include "bindings/mooncake/native/blocks.h"

namespace fenceline::mooncake {

class Region {
 public:
  // Keeps Close() waiting, and so memory() valid.
  using Hold = std::shared_lock<std::shared_mutex>;

  // `storage` owns the bytes of a managed buffer, and is otherwise null.
  Region(Engine& engine, transfer::Agent& agent, Range range, uint64_t serial,
         std::shared_ptr<void> storage);

  // Throws an Error if the region is closing, or was found freed.
  Hold Use();
  const Memory& memory() const { return memory_; }

  // Finds those of which the process has unmapped any part. They are in ascending order. It
  // touches no byte.
  static void LookForFreed(std::span<Region* const> regions);
  bool was_freed() const { return was_freed_; }

  // Asks the peers to stop. Several regions may so wait for them together.
  void BeginClosing();
  // Returns when no peer and no call of ours touches the memory any more.
  void Close();

  const Range range;
  const uint64_t serial;
  const bool is_managed;
  const std::string& ticket() const { return ticket_; }

 private:
  std::shared_ptr<void> storage_;
  // A GPU's memory need not be in the process's map, and is then never found freed.
  const bool was_mapped_;
  std::atomic<bool> was_freed_ = false;
  std::atomic<bool> is_closing_ = false;
  std::shared_mutex users_;
  Memory memory_;
  transfer::Exposure exposure_;
  const std::string ticket_;
};

}  // namespace fenceline::mooncake
