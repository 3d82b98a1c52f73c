// The records of checkpoint streaming. docs/formats.md has their fields.
#pragma once

#include <fenceline/bytes.h>
#include <fenceline/status.h>

#include <cstdint>
#include <string_view>

namespace fenceline::internal {

inline constexpr std::string_view kStreamTerms = "stream 1";
// A lane's close reason, when its source has ended.
inline constexpr std::string_view kSourceGone = "gone";
inline constexpr size_t kMaxStreamReasonBytes = 8192;

// Lanes keep no order with each other, so each lane opens a stream before it speaks of it.
enum class StreamRecord : uint8_t {
  // From the source.
  kOpen = 1,
  kOffer = 2,
  kEnd = 3,     // After all its chunks are taken, or when it has failed.
  kForget = 4,  // It has the results of all streams below this one.
  // From the receiver.
  kTaken = 16,  // This lane is not reading the chunk, and never will again.
  kResult = 17,
  kAccepted = 18,  // The stream has a sink or a reader, so its chunks will be taken.
};

// Its number is the seed, so what a slot holds for another chunk never passes for this one.
uint64_t ChunkChecksum(uint64_t number, Bytes bytes);

}  // namespace fenceline::internal
