// The files that stand beside an shm endpoint's own: a page that peers share, and a doorbell.
#pragma once

#include <fenceline/status.h>
#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>

#include "transport/base/descriptor.h"

namespace fenceline::internal {

struct GatePage {
  // The low half is the process that is inside the endpoint, or zero. The high half has the flags.
  alignas(128) std::atomic<uint64_t> word;
  // How often the owner has executed everything that was queued.
  std::atomic<uint64_t> passes;
  // One-sided operations that peers have queued since the last pass.
  std::atomic<uint32_t> queued;
  // Not zero while the owner has operations that wait for some peer.
  alignas(128) std::atomic<uint32_t> waiting;
  pid_t owner;
};

class GateFiles {
 public:
  // For a new endpoint, under a name that was never used. The files go with this object.
  static Result<GateFiles> Create();
  // A peer's. `name` is checked, as it came over the network. They go too if their owner is dead.
  static Result<GateFiles> Open(std::string_view name);
  // Removes what this user's dead processes left in /dev/shm.
  static void RemoveLeftovers();

  GateFiles(GateFiles&& other) noexcept;
  ~GateFiles();

  const std::string& name() const { return name_; }
  GatePage& page() const { return *page_; }

  // The provider's own file is sparse, so touching it would raise SIGBUS once /dev/shm is full.
  Status ReserveEndpoint() const;

  int bell() const { return bell_.get(); }
  void Ring() const;
  void SilenceBell() const;

  // For a peer's files. The owner holds a lock on them, which the kernel drops only when the
  // owner has closed them or can no longer run.
  bool OwnerIsGone() const;

 private:
  explicit GateFiles(std::string name) : name_(std::move(name)) {}
  bool Map();

  std::string name_;
  bool owned_ = false;
  Descriptor file_;
  Descriptor bell_;
  GatePage* page_ = nullptr;
};

// Stopped, traced to a halt, or dead.
bool IsHalted(pid_t process);

}  // namespace fenceline::internal
