#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "fault/checker.h"
#include "soft/sim/world.h"

namespace fenceline::internal {

// Knows who may touch each byte, and is asked before every access of the simulated network. It
// learns from the checkers' books and from the application, and never from the fences themselves.
class Oracle {
 public:
  // The checker must live for as long as the process has a card.
  void Watch(const Process& process, const Checker& checker, std::string machine);
  bool Watches(const Process& process) const { return processes_.contains(&process); }
  void Forbid(std::span<const std::byte> bytes);
  void Allow(std::span<const std::byte> bytes);
  // For a process that is about to free all of its memory.
  void AllowRegistered(const Process& process);
  // For a buffer that returns to a pool unseen: what was posted before `now` may never touch it.
  void ForbidToEarlierWork(std::span<const std::byte> bytes, TimePoint now);

  bool Permits(const MemoryAccess& access);

  // Collects every kind of violation, so that there is one list. It keeps the first hundred.
  void Report(std::string violation);
  const std::vector<std::string>& violations() const { return violations_; }
  void set_listener(std::function<void(const std::string&)> listener) {
    listener_ = std::move(listener);
  }

 private:
  struct Watched {
    const Checker* checker = nullptr;
    std::string machine;
  };

  bool IsForbidden(std::span<const std::byte> bytes) const;
  bool WasHandedOverSince(std::span<const std::byte> bytes, TimePoint posted) const;

  std::map<const Process*, Watched> processes_;  // For look-up only.
  std::map<uintptr_t, size_t> forbidden_;        // By start.
  size_t longest_forbidden_ = 0;
  std::multimap<TimePoint, std::span<const std::byte>> handed_over_;
  std::vector<std::string> violations_;
  std::function<void(const std::string&)> listener_;
};

}  // namespace fenceline::internal
