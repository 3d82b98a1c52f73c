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

  Kind kind{};
  uint8_t has_immediate = 0;  // On a write's last block.
  uint16_t unused = 0;
  uint32_t bytes = 0;
  // A send has no use for these.
  uint64_t key = 0;
  uint64_t offset = 0;
  // What follows of the same operation, so that one which leaves its grant places nothing.
  uint32_t rest = 0;
  uint32_t immediate = 0;
};
static_assert(sizeof(Block) == 32);

}  // namespace fenceline::internal
