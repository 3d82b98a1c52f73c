// The unit in which tcp and shm carry operations. docs/formats.md has the layouts around it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fenceline::internal {

inline constexpr size_t kCopiedSendBytes = 8192;
inline constexpr size_t kCopiedTransferBytes = size_t{1} << 30;
// Operations that one end of a link has accepted and not completed. So it also bounds the reads
// that the other end may be asked to answer.
inline constexpr size_t kCopiedQueueDepth = 4096;

// Describes `bytes` of payload. It crosses as it is, so a field that was received may hold
// anything.
struct Block {
  enum class Kind : uint8_t {
    kSend = 1,   // A whole message.
    kWrite = 2,  // A part of a write.
    kRead = 3,   // Asks for `rest` bytes, and has no payload.
    kReply = 4,  // A part of the answer to the oldest read that lacks any.
  };

  // No default values, so that a table of them costs nothing until it is filled.
  Kind kind;
  uint8_t has_immediate;  // Of a write.
  uint16_t unused;
  uint32_t bytes;
  uint64_t key;
  uint64_t offset;
  // What follows of the same operation, so that one which leaves its grant places nothing.
  uint32_t rest;
  uint32_t immediate;
};
static_assert(sizeof(Block) == 32);

}  // namespace fenceline::internal
