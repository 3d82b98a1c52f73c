// The traffic of an shm link. shm_setup.cc has its start and its end.
#include "soft/shm/shm_link.h"

#include <sys/socket.h>

#include <array>
#include <atomic>
#include <cstring>
#include <utility>

namespace fenceline::internal {
namespace {

// Each end stores its news or its wish to sleep, and then loads the other's. With this between,
// at least one of them sees the other's store.
void FullBarrier() {
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wtsan"  // It orders nothing within this process.
#endif
  std::atomic_thread_fence(std::memory_order_seq_cst);
#pragma GCC diagnostic pop
}

// The peer may change the original between a check and a use, so only a copy is ever looked at.
void CopyOut(const std::byte* shared, void* to, size_t bytes) {
  std::memcpy(to, shared, bytes);
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

static_assert(kRecordPayloadBytes + kLongestRecord.record_bytes() < kRingBytes);

// Fills a record. A long copy takes cache lines from the reader far faster than short ones do, so
// those are joined here first. That makes up to three times the speed.
class Packer {
 public:
  explicit Packer(std::byte* to) : to_(to) {}  // NOLINT(*-member-init): it is filled as needed.

  void Add(std::span<const std::byte> piece) {
    const bool is_long = piece.size() >= joined_.size() / 2;
    if (is_long || piece.size() > joined_.size() - used_) Flush();
    if (is_long) return Copy(piece);
    std::memcpy(joined_.data() + used_, piece.data(), piece.size());
    used_ += piece.size();
  }
  void Flush() {
    if (used_ > 0) Copy(std::span(joined_).first(std::exchange(used_, 0)));
  }

 private:
  void Copy(std::span<const std::byte> bytes) {
    std::memcpy(std::exchange(to_, to_ + bytes.size()), bytes.data(), bytes.size());
  }

  std::byte* to_;
  size_t used_ = 0;
  alignas(kCacheLineBytes) std::array<std::byte, size_t{16} << 10> joined_;
};

}  // namespace

size_t ShmLink::Post(std::span<const Work> batch, std::span<const OpId> ops) {
  const uint64_t start = out_.position();
  size_t accepted = 0;
  for (; accepted < batch.size(); ++accepted) {
    if (SendAtOnce(batch[accepted])) {
      device_.Complete(ops[accepted], WorkError::kNone);
    } else if (!Enqueue(batch[accepted], ops[accepted])) {
      break;
    }
  }
  if (has_blocks_to_send()) Transmit();
  Wake();
  if (out_.position() != start) RingIfPeerIs(Asleep::kForRecords);
  return accepted;
}

// Most messages need no place in the queue.
inline bool ShmLink::SendAtOnce(const Work& work) {
  if (work.opcode != Opcode::kSend || work.local.size() != 1 || has_blocks_to_send()) return false;
  const Segment& message = work.local.front();
  const RecordHeader header{.blocks = 0, .payload_bytes = static_cast<uint32_t>(message.bytes)};
  if (!HasRoom(header)) return false;
  CopyBytes({message.data, message.bytes}, out_.record() + header.payload_offset());
  Publish(header);
  return true;
}

inline void ShmLink::Publish(const RecordHeader& header) {
  std::memcpy(out_.record() + RecordHeader::kOffset, &header, sizeof header);
  out_.Stamp();
  out_.Skip(header.record_bytes());
}

// A count that is wrong harms only the peer that gave it, as every record stays within the ring.
inline bool ShmLink::HasRoom(const RecordHeader& header) {
  const uint64_t end = out_.After(header.record_bytes());
  if (end <= writable_until_) return true;
  writable_until_ = theirs_->consumed.load(std::memory_order_acquire) + kRingBytes;
  return end <= writable_until_;
}

bool ShmLink::Transmit() {
  const uint64_t start = out_.position();
  while (out_.position() - start < kTurnBytes && SendRecord()) {
  }
  return out_.position() != start;
}

// It waits for room for a whole record, or a writer that is ahead would send many short ones.
bool ShmLink::SendRecord() {
  if (!has_blocks_to_send() || !HasRoom(kLongestRecord)) return false;
  std::array<Block, kMaxRecordBlocks> table;  // NOLINT(*-member-init): it is filled as needed.
  Packer packer(out_.record() + kCacheLineBytes);
  RecordHeader header;
  do {
    Transfer& transfer = *NextToSend();
    const size_t bytes = NextPayload(transfer, kRecordPayloadBytes - header.payload_bytes);
    const Block& block = table[header.blocks++] =
        Cut(transfer, bytes, [&](std::span<const std::byte> piece) { packer.Add(piece); });
    header.payload_bytes += bytes;
    if (IsLast(block)) OnSent(transfer);
  } while (has_blocks_to_send() && header.blocks < kMaxRecordBlocks &&
           header.payload_bytes < kRecordPayloadBytes);
  packer.Add(std::as_bytes(std::span(table).first(header.blocks)));
  packer.Flush();
  Publish(header);
  return true;
}

inline bool ShmLink::ReceiveMessage(const std::byte* from, size_t bytes) {
  if (bytes > kCopiedSendBytes) return Break(WorkError::kLength);
  const std::span<std::byte> message = device_.room_for_arrivals().first(bytes);
  CopyOut(from, message.data(), bytes);
  device_.KeepArrivals(bytes);
  device_.Received(message);
  return true;
}

bool ShmLink::ReceiveBlocks(const RecordHeader& header) {
  if (header.blocks > kMaxRecordBlocks || header.payload_bytes > kMaxRecordPayloadBytes) {
    return Break(WorkError::kLength);
  }
  const std::byte* from = in_.record() + header.payload_offset();
  const std::byte* const table = in_.record() + header.table_offset();
  const auto fill = [&](std::span<std::byte> piece) {
    std::memcpy(piece.data(), std::exchange(from, from + piece.size()), piece.size());
  };
  for (size_t index = 0; index < header.blocks; ++index) {
    Block block{};
    CopyOut(table + index * sizeof block, &block, sizeof block);
    if (block.bytes > table - from) return Break(WorkError::kLength);
    if (block.kind == Block::Kind::kSend) {
      if (!ReceiveMessage(std::exchange(from, from + block.bytes), block.bytes)) return false;
    } else {
      if (!Accept(block, fill)) return false;
      OnFilled(block);
    }
  }
  return true;
}

// The counts go out in steps, because a writer that waits for them takes their cache line each
// time. What is left untold is too little to hold the writer up.
bool ShmLink::Receive() {
  const uint64_t start = in_.position();
  const auto tell = [&] {
    ours_->placed.store(placed_told_ = placed(), std::memory_order_release);
    ours_->consumed.store(consumed_told_ = in_.position(), std::memory_order_release);
  };
  while (in_.position() - start < kTurnBytes && in_.is_stamped() &&
         device_.room_for_arrivals().size() >= kRoomForARecord) {
    RecordHeader header;
    CopyOut(in_.record() + RecordHeader::kOffset, &header, sizeof header);
    if (header.blocks == 0
            ? !ReceiveMessage(in_.record() + header.payload_offset(), header.payload_bytes)
            : !ReceiveBlocks(header)) {
      break;
    }
    in_.Skip(header.record_bytes());
    if (in_.position() - consumed_told_ >= kRecordPayloadBytes) tell();
  }
  if (placed_told_ != placed() && !is_shut()) tell();
  return in_.position() != start;
}

void ShmLink::Move() {
  const uint64_t told_before = consumed_told_;
  const bool has_received = Receive();
  if (is_shut()) return;
  const bool has_sent = has_blocks_to_send() && Transmit();
  if (awaits_placing() && !OnPlaced(theirs_->placed.load(std::memory_order_acquire))) return;
  if (!has_received && !has_sent) return;
  last_moved_ = device_.now();
  device_.Moved();
  if (has_sent || consumed_told_ != told_before) {
    RingIfPeerIs(has_sent ? Asleep::kForRecords : Asleep::kForAnything);
  }
}

void ShmLink::RingIfPeerIs(Asleep at_least) {
  FullBarrier();
  if (theirs_->asleep.load(std::memory_order_relaxed) < at_least) return;
  theirs_->asleep.store(Asleep::kNo, std::memory_order_relaxed);
  // If the socket is full, the peer has been rung. If it is broken, our own epoll set says so.
  send(bell_.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

void ShmLink::Wake() {
  if (linked()) return;
  last_moved_ = device_.now();
  awake_.PushBack(*this);
  ours_->asleep.store(Asleep::kNo, std::memory_order_relaxed);
}

void ShmLink::TryToSleep() {
  const bool waits = has_blocks_to_send() || awaits_placing();
  ours_->asleep.store(waits ? Asleep::kForAnything : Asleep::kForRecords,
                      std::memory_order_relaxed);
  FullBarrier();
  if (in_.is_stamped() || (has_blocks_to_send() && HasRoom(kLongestRecord)) ||
      (awaits_placing() && theirs_->placed.load(std::memory_order_relaxed) != placed_by_peer())) {
    ours_->asleep.store(Asleep::kNo, std::memory_order_relaxed);
  } else {
    awake_.Remove(*this);
  }
}

}  // namespace fenceline::internal
