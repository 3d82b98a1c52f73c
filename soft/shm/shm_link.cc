// The traffic of an shm link. shm_setup.cc has its start and its end.
#include "soft/shm/shm_link.h"

#include <sys/socket.h>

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
  if (!HasRoom(kMessageOffset + message.bytes)) return false;
  std::byte* const record = out_.record();
  const Block block{.kind = Block::Kind::kSend, .bytes = static_cast<uint32_t>(message.bytes)};
  CopyBytes({message.data, message.bytes}, record + kMessageOffset);
  std::memcpy(record + kStampBytes, &block, kShortBlockBytes);
  out_.Stamp();
  out_.Skip(kMessageOffset + message.bytes);
  return true;
}

// A count that is wrong harms only the peer that gave it, as every record stays within the ring.
inline bool ShmLink::HasRoom(size_t record_bytes) {
  const uint64_t end = out_.After(record_bytes);
  if (end <= writable_until_) return true;
  writable_until_ = theirs_->consumed.load(std::memory_order_acquire) + kRingBytes;
  return end <= writable_until_;
}

size_t ShmLink::RecordBytes(const Transfer& transfer, size_t payload_bytes) {
  return (transfer.next.kind == Block::Kind::kSend ? kMessageOffset : kPayloadOffset) +
         payload_bytes;
}

bool ShmLink::Transmit() {
  const uint64_t start = out_.position();
  while (Transfer* const transfer = NextToSend()) {
    const size_t bytes = NextPayload(*transfer, kRingPayloadBytes);
    const size_t record_bytes = RecordBytes(*transfer, bytes);
    if (out_.position() - start >= kTurnBytes || !HasRoom(record_bytes)) break;
    std::byte* const record = out_.record();
    std::byte* to = record + record_bytes - bytes;
    const Block block = Cut(*transfer, bytes, [&](std::span<const std::byte> piece) {
      std::memcpy(std::exchange(to, to + piece.size()), piece.data(), piece.size());
    });
    block.kind == Block::Kind::kSend ? std::memcpy(record + kStampBytes, &block, kShortBlockBytes)
                                     : std::memcpy(record + kStampBytes, &block, sizeof block);
    out_.Stamp();
    out_.Skip(record_bytes);
    if (IsLast(block)) OnSent(*transfer);
  }
  return out_.position() != start;
}

inline size_t ShmLink::ReceiveRecord() {
  const std::byte* const record = in_.record();
  Block block;
  CopyOut(record + kStampBytes, &block, sizeof block);
  const bool is_message = block.kind == Block::Kind::kSend;
  if (block.bytes > (is_message ? kCopiedSendBytes : kRingPayloadBytes)) [[unlikely]] {
    Break(WorkError::kLength);
    return 0;
  }
  if (is_message) {
    const std::span<std::byte> room = device_.room_for_arrivals();
    if (room.size() < kCopiedSendBytes) return 0;
    CopyOut(record + kMessageOffset, room.data(), block.bytes);
    device_.KeepArrivals(block.bytes);
    device_.Received(room.first(block.bytes));
    return kMessageOffset + block.bytes;
  }
  const std::byte* from = record + kPayloadOffset;
  const auto fill = [&](std::span<std::byte> piece) {
    std::memcpy(piece.data(), std::exchange(from, from + piece.size()), piece.size());
  };
  if (!Accept(block, fill)) return 0;
  OnFilled(block);
  return kPayloadOffset + block.bytes;
}

// The counts go out in steps, because a writer that waits for them takes their cache line each
// time.
bool ShmLink::Receive() {
  const uint64_t start = in_.position();
  uint64_t told = start;
  const auto tell = [&] {
    ours_->placed.store(placed(), std::memory_order_release);
    ours_->consumed.store(told = in_.position(), std::memory_order_release);
  };
  while (in_.position() - start < kTurnBytes && in_.is_stamped()) {
    const size_t record_bytes = ReceiveRecord();
    if (record_bytes == 0) break;
    in_.Skip(record_bytes);
    if (in_.position() - told >= kRingPayloadBytes) tell();
  }
  if (told != in_.position() && !is_shut()) tell();
  return in_.position() != start;
}

void ShmLink::Move() {
  const bool has_received = Receive();
  if (is_shut()) return;
  const bool has_sent = has_blocks_to_send() && Transmit();
  if (awaits_placing() && !OnPlaced(theirs_->placed.load(std::memory_order_acquire))) return;
  if (!has_received && !has_sent) return;
  last_moved_ = device_.now();
  device_.Moved();
  RingIfPeerIs(has_sent ? Asleep::kForRecords : Asleep::kForAnything);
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
  const Transfer* const next = NextToSend();
  if (in_.is_stamped() ||
      (next != nullptr && HasRoom(RecordBytes(*next, NextPayload(*next, kRingPayloadBytes)))) ||
      (awaits_placing() && theirs_->placed.load(std::memory_order_relaxed) != placed_by_peer())) {
    ours_->asleep.store(Asleep::kNo, std::memory_order_relaxed);
  } else {
    awake_.Remove(*this);
  }
}

}  // namespace fenceline::internal
