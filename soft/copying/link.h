// One end of a tcp or shm link: its grants, and the way between operations and blocks. A device's
// own link moves the blocks, in order.
//
// An end takes every block as it comes, and queues the answer to a read. So receiving never waits
// for sending, and two ends whose way out is full cannot deadlock.
#pragma once

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "soft/access_rules.h"
#include "soft/copying/device.h"
#include "transport/base/list.h"
#include "transport/base/pool.h"

namespace fenceline::internal {

class CopyingLink : public Endpoint {
 public:
  // See CopyingDevice::Watch().
  virtual void OnReady(uint32_t events) = 0;

  void Detach(LinkId /*link*/) final {}
  void Expose(RegionId region, std::span<std::byte> bytes, Rights rights, KeyCallback done) final;
  bool Close(TimePoint now) final;

 protected:
  // An operation of ours, or the answer to a read of the peer's.
  struct Transfer : ListNode<Transfer> {
    // Gives `use` its next `bytes`, piece by piece.
    template <typename Use>
    void Advance(size_t bytes, const Use& use);

    Block next{};  // Its `rest` is all that is left.
    OpId op;
    std::vector<Segment> local;
    size_t segment = 0;  // The first that is left, or a part of it.
  };

  explicit CopyingLink(CopyingDevice& device);

  // Ends all traffic, for good. The peer is told `cause` if that is easy.
  virtual void Shut(WorkError cause) = 0;
  // The link has failed. It returns false, for those who pass the failure on.
  bool Break(WorkError error, int vendor_code = 0);
  bool is_shut() const { return is_shut_; }

  // Sending.

  // Returns false if the queue is full.
  bool Enqueue(const Work& work, OpId op);
  bool has_blocks_to_send() const { return !own_.empty() || !replies_.empty(); }
  // Whose block goes next, or null. Our work and the peer's reads take turns.
  Transfer* NextToSend() const {
    return own_.empty() || (replies_go_first_ && !replies_.empty()) ? replies_.front()
                                                                    : own_.front();
  }
  // The payload of its next block. Only a message may exceed `most`.
  static size_t NextPayload(const Transfer& transfer, size_t most) {
    if (transfer.next.kind == Block::Kind::kRead) return 0;
    return transfer.next.kind == Block::Kind::kSend ? transfer.next.rest
                                                    : std::min<size_t>(transfer.next.rest, most);
  }
  // Makes that block, and gives `use` the pieces of its payload. If it is the last, call OnSent()
  // once they have been copied.
  template <typename Use>
  Block Cut(Transfer& transfer, size_t bytes, const Use& use);
  static bool IsLast(const Block& block) {
    return block.rest == 0 || block.kind == Block::Kind::kRead;
  }
  void OnSent(Transfer& transfer);
  bool awaits_placing() const { return !unplaced_.empty(); }
  // The peer has placed this many of our writes, in all. Returns false if that broke the link.
  bool OnPlaced(uint32_t total);
  uint32_t placed_by_peer() const { return placed_by_peer_; }

  // Receiving.

  // Checks a block that is not a message, and gives `use` the pieces that its payload goes to. Call
  // OnFilled() when it is there. Returns false if the block broke the link.
  template <typename Use>
  bool Accept(const Block& block, const Use& use);
  void OnFilled(const Block& block);
  // The peer's writes that we have placed. It wraps.
  uint32_t placed() const { return placed_; }

  bool has_unfinished_work() const { return accepted_ > 0 || answering_ > 0; }

  // NOLINTBEGIN(*-non-private-member-variables-in-classes)
  CopyingDevice& device_;
  LinkId id_;
  // Random. Whoever knows it was told so over a control connection, and has proved the secret.
  const std::string token_;
  // NOLINTEND(*-non-private-member-variables-in-classes)

 private:
  class TableKey;
  struct Exposed {
    std::span<std::byte> bytes;
    Rights rights = Rights::kRead;
    size_t copies = 0;  // Those that have been allowed, and have not ended.
  };
  using ExposedId = Id<Exposed>;

  // Null unless the block's whole operation lies in a grant. Else call EndCopy() in the end.
  std::byte* BeginCopy(const Block& block, Rights needed);
  void EndCopy(uint64_t key) { --exposed_[ExposedId::Unpack(key)].copies; }
  bool QueueReply(const Block& read);
  void Succeed(Transfer& transfer);
  void Withdraw(ExposedId id);
  void Stop(WorkError error, int vendor_code);

  SlotMap<ExposedId, Exposed> exposed_;
  Pool<Transfer> transfers_;
  List<Transfer> own_;
  List<Transfer> replies_;
  List<Transfer> leaving_;   // Cut, and not all copied yet.
  List<Transfer> unplaced_;  // Writes that were sent.
  List<Transfer> reads_;     // That were sent.
  List<Transfer> filling_;   // Reads whose last block has been accepted.
  size_t accepted_ = 0;
  size_t answering_ = 0;
  uint32_t placed_ = 0;
  uint32_t placed_by_peer_ = 0;
  bool replies_go_first_ = false;
  bool is_shut_ = false;
};

template <typename Use>
void CopyingLink::Transfer::Advance(size_t bytes, const Use& use) {
  next.rest -= bytes;
  while (bytes > 0) {
    Segment& first = local[segment];
    const size_t taken = std::min(first.bytes, bytes);
    if (taken > 0) use(std::span(first.data, taken));
    first.data += taken;
    first.bytes -= taken;
    bytes -= taken;
    if (first.bytes == 0) ++segment;
  }
}

inline bool CopyingLink::Enqueue(const Work& work, OpId op) {
  if (accepted_ == kCopiedQueueDepth) return false;
  ++accepted_;
  Transfer& transfer = transfers_.Take();
  transfer.local.clear();
  size_t bytes = 0;
  for (const Segment& segment : work.local) {
    transfer.local.push_back(segment);
    bytes += segment.bytes;
  }
  transfer.next = {.kind = work.opcode == Opcode::kSend    ? Block::Kind::kSend
                           : work.opcode == Opcode::kWrite ? Block::Kind::kWrite
                                                           : Block::Kind::kRead,
                   .has_immediate = static_cast<uint8_t>(work.has_immediate),
                   .key = work.remote.key,
                   .offset = work.remote.address,
                   .rest = static_cast<uint32_t>(bytes),
                   .immediate = work.immediate};
  transfer.op = op;
  transfer.segment = 0;
  own_.PushBack(transfer);
  return true;
}

template <typename Use>
Block CopyingLink::Cut(Transfer& transfer, size_t bytes, const Use& use) {
  transfer.Advance(bytes, use);
  Block block = transfer.next;
  block.bytes = static_cast<uint32_t>(bytes);
  transfer.next.offset += bytes;
  replies_go_first_ = block.kind != Block::Kind::kReply;
  if (IsLast(block)) {
    (replies_go_first_ ? own_ : replies_).Remove(transfer);
    leaving_.PushBack(transfer);
  }
  return block;
}

inline void CopyingLink::OnSent(Transfer& transfer) {
  leaving_.Remove(transfer);
  switch (transfer.next.kind) {
    case Block::Kind::kSend: return Succeed(transfer);
    case Block::Kind::kWrite: return unplaced_.PushBack(transfer);
    case Block::Kind::kRead: return reads_.PushBack(transfer);
    case Block::Kind::kReply: break;
  }
  EndCopy(transfer.next.key);
  --answering_;
  transfers_.Give(transfer);
}

inline void CopyingLink::Succeed(Transfer& transfer) {
  --accepted_;
  device_.Complete(transfer.op, WorkError::kNone);
  transfers_.Give(transfer);
}

inline bool CopyingLink::OnPlaced(uint32_t total) {
  if (total - placed_by_peer_ > unplaced_.size()) return Break(WorkError::kOther, EPROTO);
  for (; placed_by_peer_ != total; ++placed_by_peer_) Succeed(unplaced_.TakeFront());
  return true;
}

inline std::byte* CopyingLink::BeginCopy(const Block& block, Rights needed) {
  Exposed* grant = exposed_.Find(ExposedId::Unpack(block.key));
  if (grant == nullptr || !Allows(grant->rights, needed) ||
      !KeyCovers(0, grant->bytes.size(), block.offset, uint64_t{block.bytes} + block.rest)) {
    return nullptr;
  }
  ++grant->copies;
  return grant->bytes.data() + block.offset;
}

template <typename Use>
bool CopyingLink::Accept(const Block& block, const Use& use) {
  if (block.kind == Block::Kind::kWrite) {
    std::byte* const target = BeginCopy(block, Rights::kWrite);
    if (target == nullptr) return Break(WorkError::kRemoteAccess);
    if (block.bytes > 0) use(std::span(target, block.bytes));
    return true;
  }
  if (block.kind == Block::Kind::kRead) return QueueReply(block);
  Transfer* const read = reads_.front();
  if (block.kind != Block::Kind::kReply || read == nullptr ||
      uint64_t{block.bytes} + block.rest != read->next.rest) {
    return Break(WorkError::kOther, EPROTO);
  }
  read->Advance(block.bytes, use);
  if (block.rest == 0) filling_.PushBack(reads_.TakeFront());
  return true;
}

inline void CopyingLink::OnFilled(const Block& block) {
  if (block.kind == Block::Kind::kReply && block.rest == 0) Succeed(filling_.TakeFront());
  if (block.kind != Block::Kind::kWrite) return;
  EndCopy(block.key);
  if (block.rest > 0) return;
  ++placed_;
  if (block.has_immediate != 0) device_.Written(block.immediate);
}

}  // namespace fenceline::internal
