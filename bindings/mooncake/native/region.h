// One range of this process's memory, registered and lent to its peers.
#pragma once

#include <fenceline/transfer.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <shared_mutex>
#include <string>

#include "bindings/mooncake/native/blocks.h"

namespace fenceline::mooncake {

// Whether the process's map has no hole there. It takes one system call, and touches no byte.
bool IsMapped(Range range);

class Region {
 public:
  // Keeps Close() waiting, and so memory() valid.
  using Hold = std::shared_lock<std::shared_mutex>;

  // `storage` owns the bytes of a managed buffer, and is otherwise null.
  Region(Engine& engine, transfer::Agent& agent, Range range, uint64_t serial,
         std::shared_ptr<void> storage);

  // Throws an Error if the region is closing, or was freed.
  Hold Use(bool is_known_mapped = false);
  const Memory& memory() const { return memory_; }

  // Whether the process has unmapped any of it, now or at an earlier look.
  bool LookIfFreed();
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
