// A card's receive buffers. They lie in one queue that all its pairs share, or, where the NIC has
// no such queue, in a queue of each pair's own.
#pragma once

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "hw/verbs/regions.h"
#include "transport/base/pages.h"

namespace fenceline::internal {

class CardUser;

// Buffers under one key. A block lasts as long as its card, and serves one pair after another.
struct ReceiveBlock {
  uint32_t first = 0;  // The work id of its first buffer.
  uint32_t buffers = 0;
  Pages memory = {};
  Owned<ibv_mr> key = nullptr;
  // While its buffers go to a pair's own queue.
  ibv_qp* pair = nullptr;
  CardUser* user = nullptr;
};

// For the loop, unless it says otherwise. The work id of a receive has 32 bits.
class Receives {
 public:
  Receives(std::shared_ptr<ProtectionDomain> domain, size_t message_bytes)
      : domain_(std::move(domain)), message_bytes_(message_bytes) {}
  Status Open(const ibv_device_attr& device);

  // The most buffers that can exist. The completion queue needs an entry for each.
  size_t capacity() const { return capacity_; }
  // Null if each pair has its own queue, of this depth.
  ibv_srq* shared() const { return shared_.get(); }
  uint32_t own_depth() const { return own_depth_; }

  // A block comes in three steps. This one reserves it, for the shared queue or one new pair.
  Result<ReceiveBlock*> Reserve();
  // Slow, and for any thread. It gives the block memory, unless it has some.
  Status Fill(ReceiveBlock& block) const;
  // Posts its buffers. The other two are null for the shared queue.
  void Start(ReceiveBlock& block, ibv_qp* pair = nullptr, CardUser* user = nullptr);
  // Posts no more of them to the pair. Call it before a job changes that to close it.
  void Stop(ReceiveBlock& block);
  // For a block that was never started, or whose pair is destroyed. Drain the completion queue
  // before another pair starts with it.
  void Release(ReceiveBlock& block) { free_.push_back(&block); }
  // Whether the shared queue should have more buffers for so many links.
  bool IsShortFor(size_t links) const;

  // Returns the buffer, which is posted again at the next Refill().
  std::span<const std::byte> OnCompletion(const ibv_wc& entry);
  void Refill();
  // Those whose own queue has flushed or refused a buffer. Nothing else need tell that their pairs
  // have failed.
  bool has_failed_users() const { return !failed_.empty(); }
  std::vector<CardUser*> TakeFailedUsers() { return std::exchange(failed_, {}); }

 private:
  ReceiveBlock& BlockOf(uint32_t id);
  std::span<std::byte> BufferOf(uint32_t id);
  // Posts some of one queue from the end of `spent_`. Returns whether the NIC took them all.
  bool PostSome();
  void Fail(ReceiveBlock& block);

  const std::shared_ptr<ProtectionDomain> domain_;
  const size_t message_bytes_;
  size_t capacity_ = 0;
  uint32_t own_depth_ = 0;
  std::deque<ReceiveBlock> blocks_;
  Owned<ibv_srq> shared_;
  size_t buffers_ = 0;  // Of all blocks.
  std::vector<ReceiveBlock*> free_;
  std::vector<uint32_t> spent_;  // Buffers that are ours, and are to be posted again.
  std::vector<CardUser*> failed_;
};

}  // namespace fenceline::internal
