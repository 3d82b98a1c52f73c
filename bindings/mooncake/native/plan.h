// A call that has been checked on both sides, as batches that are ready to submit.
#pragma once

#include <fenceline/transfer.h>

#include <memory>
#include <optional>
#include <vector>

#include "bindings/mooncake/native/blocks.h"
#include "bindings/mooncake/native/peer.h"
#include "bindings/mooncake/native/regions.h"

namespace fenceline::mooncake {

// While it lasts, unregistering its local regions waits.
class Plan {
 public:
  // Nothing if a block strays on either side. Throws an Error if a region was freed.
  static std::optional<Plan> Make(transfer::Agent& agent, const Request& request,
                                  std::shared_ptr<const LocalTable> local, const Peer& peer,
                                  Peer::Table remote, bool on_nic);

  size_t size() const { return parts_.size(); }
  transfer::Batch batch(size_t index, Clock::time_point deadline) const;
  // Whether we hold the keys to each remote region, and so would have heard if one had gone.
  bool IsBound() const;
  const Peer::Table& remote() const { return remote_; }

 private:
  transfer::Op op_ = transfer::Op::kWrite;
  // Only a notification makes a peer see what its NIC has written, above all to a GPU.
  bool notifies_ = false;
  std::shared_ptr<const LocalTable> local_;
  Peer::Table remote_;
  std::vector<Part> parts_;
  std::vector<transfer::Segment*> segments_;  // One for each part.
  std::vector<Region::Hold> holds_;
};

}  // namespace fenceline::mooncake
