#pragma once

#include <fenceline/transfer.h>

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "transport/core/core.h"
#include "transport/transfer/notifications.h"

namespace fenceline::internal {

class InboundSession;

// Memory that peers may reach: a lease, which each lane that has bound it holds.
class Exposure : public Counted, public Output, public Lease {
 public:
  explicit Exposure(TransferAgent& agent);

  // One of these two starts it. With a `part` it is that alone, and pages count from there.
  Status Expose(std::string_view name, const Memory& memory, transfer::Access access,
                std::optional<Bytes> part);
  Status LendPages(const Memory& memory, size_t page_bytes, std::span<const uint32_t> pages,
                   transfer::Access access, std::optional<Bytes> part);

  // It is emitted once it is returned, after the notifications that came before.
  Status TakeBack();
  // The same with no output. Notifications that still wait are dropped, as the memory may be gone.
  void OnWanted() override;
  // Asks the peers to stop, and recalls the lease.
  void End();

  uint64_t id() const { return id_; }
  const std::string& name() const { return name_; }
  uint64_t digest() const { return digest_; }  // Of its ticket.
  // What peers see as its regions.
  struct Part {
    Region* region = nullptr;
    std::span<std::byte> bytes;
  };
  std::span<const Part> parts() const { return parts_; }
  Rights rights() const { return rights_; }
  bool ending() const { return ending_; }

  // Who must be asked to stop, by session token and binding.
  std::map<std::pair<uint64_t, uint64_t>, InboundSession*> users;
  List<Delivery> undelivered;

 private:
  bool ends_by_itself() const override { return false; }
  void OnReturned() override;
  std::string_view purpose() const override { return "exposure"; }
  void OnFencing() override { ++core().counters().transfer_take_backs_fenced; }
  Status FindParts(const Memory& memory, transfer::Access access, std::optional<Bytes> part);
  void Begin(const Memory& memory, transfer::Access access);

  const Shared<TransferAgent> agent_;
  uint64_t id_ = 0;
  std::string name_;
  uint64_t digest_ = 0;
  std::vector<Part> parts_;
  Rights rights_ = Rights::kRead;
  bool ending_ = false;
  bool was_taken_back_ = false;
};

}  // namespace fenceline::internal
