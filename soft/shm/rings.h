// The memory that the two ends of an shm link share: a ring each way, with one writer each, so that
// neither end ever waits for the other. The peer may change any of it at any time.
#pragma once

#include <fenceline/status.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "soft/copying/block.h"
#include "transport/base/descriptor.h"
#include "transport/base/pages.h"

namespace fenceline::internal {

inline constexpr size_t kRingBytes = size_t{256} << 10;
// A record takes no further block once it has this much. That is little enough that the reader
// copies one out while the writer copies the next in.
inline constexpr size_t kRecordPayloadBytes = size_t{32} << 10;
inline constexpr size_t kMaxRecordBlocks = 128;
// A message is never split, so the last may overshoot.
inline constexpr size_t kMaxRecordPayloadBytes = kRecordPayloadBytes + kCopiedSendBytes;

// A record starts on a cache line, with its stamp, which is stored last. This follows.
struct RecordHeader {
  // With none, the payload is one message and comes next, so that a small call takes two lines.
  // Otherwise the payloads start on the next line, and the table of blocks follows them.
  uint32_t blocks = 0;
  uint32_t payload_bytes = 0;

  static constexpr size_t kOffset = sizeof(uint64_t);
  constexpr size_t payload_offset() const {
    return blocks == 0 ? kOffset + sizeof(RecordHeader) : kCacheLineBytes;
  }
  constexpr size_t table_offset() const { return payload_offset() + payload_bytes; }
  constexpr size_t record_bytes() const { return table_offset() + blocks * sizeof(Block); }
};
inline constexpr RecordHeader kLongestRecord{.blocks = kMaxRecordBlocks,
                                             .payload_bytes = kMaxRecordPayloadBytes};

// What the peer must ring an end's bell for.
enum class Asleep : uint32_t { kNo, kForRecords, kForAnything };

// All that one end writes. Processors fetch cache lines in pairs, hence the distance.
struct RingEnd {
  // Of the other end's ring.
  alignas(128) std::atomic<uint64_t> consumed;
  std::atomic<uint32_t> placed;   // See CopyingLink::placed().
  std::atomic<uint32_t> refused;  // It closed because an operation had no grant.
  // The other end clears it when it rings.
  alignas(128) std::atomic<Asleep> asleep;
  // No record wraps: the last of a lap runs on into the spare room.
  alignas(4096) std::array<std::byte, kRingBytes + kLongestRecord.record_bytes()> records;
};

struct Rings {
  RingEnd dialler;
  RingEnd acceptor;
};

// A place in a ring.
class RingCursor {
 public:
  RingCursor() = default;
  // `salt` is random, and the same for both ends.
  RingCursor(RingEnd& end, uint64_t salt) : records_(end.records.data()), salt_(salt | 1) {}

  // Counts from the link's start.
  uint64_t position() const { return position_; }
  std::byte* record() const { return records_ + position_ % kRingBytes; }
  // Where the next record starts, if this one has that size.
  uint64_t After(size_t bytes) const {
    return std::min(position_ + RoundUp(bytes, kCacheLineBytes),
                    (position_ | (kRingBytes - 1)) + 1);
  }
  void Skip(size_t bytes) { position_ = After(bytes); }

  // No stamp is used twice, none is zero, and an old payload is one with a chance of 2^-63. So
  // nobody has to clear a record, which would cost each cache line another crossing.
  bool is_stamped() const { return stamp().load(std::memory_order_acquire) == position_ + salt_; }
  // A small call has two. So they come side by side, and not one after the other.
  void PrefetchSecondLine() const { __builtin_prefetch(record() + kCacheLineBytes); }
  void Stamp() const { stamp().store(position_ + salt_, std::memory_order_release); }

 private:
  std::atomic_ref<uint64_t> stamp() const {
    return std::atomic_ref(*reinterpret_cast<uint64_t*>(record()));
  }

  std::byte* records_ = nullptr;
  uint64_t salt_ = 0;
  uint64_t position_ = 0;
};

// Memory for Rings that has no name, takes no room in /dev/shm, and cannot shrink.
Result<Descriptor> CreateRings();

struct UnmapRings {
  void operator()(Rings* rings) const;
};
using MappedRings = std::unique_ptr<Rings, UnmapRings>;
// It refuses memory whose owner could make us fault. A forked child does not get the mapping.
Result<MappedRings> MapRings(const Descriptor& memory);

}  // namespace fenceline::internal
