// What the two ends of a link agree on when they stage GPU memory. docs/formats.md has the layouts.
//
// Each end that stages has a buffer of slots for its own operations, and one for its peer's. An
// initiator fills its slot N with a table of blocks and, for writes, their bytes. It writes that to
// the target's slot N, and asks. The target copies between the slot and its GPU, and answers. For
// reads the initiator then reads the slot. The slots are at different steps at once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "transport/device.h"

namespace fenceline::internal {

inline constexpr size_t kStagingSlots = 6;
inline constexpr size_t kSlotPayloadBytes = size_t{1} << 20;
inline constexpr size_t kSlotBlocks = 256;

// It crosses as it is.
struct StagedBlock {
  uint64_t key = 0;
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

// The table ends where the payload starts, so one write carries both.
inline constexpr size_t kSlotTableBytes = 8192;
inline constexpr size_t kSlotBytes = kSlotTableBytes + kSlotPayloadBytes;
static_assert(kSlotBlocks * sizeof(StagedBlock) <= kSlotTableBytes);

// The address of a staged grant's first byte, which no device gives out. The upper half of its key
// is the token of the target's end of the link.
inline constexpr uint64_t kStagedAddress = uint64_t{0xff} << 56;
inline bool IsStaged(const RemoteKey& key) { return key.address >= kStagedAddress; }
inline uint32_t TokenIn(uint64_t key) { return static_cast<uint32_t>(key >> 32); }

struct StagingMessage {
  enum class Kind : uint8_t {
    kOpen = 1,  // From the initiator, which is `from`.
    kOpened,    // With the `key` of the target's slots.
    kWrite,     // The `slot` has `blocks` for the GPU.
    kRead,      // It wants them from there.
    kDone,      // With an `error`.
  };

  // Nothing if it is another's message.
  static std::optional<StagingMessage> Parse(std::span<const std::byte> bytes);
  std::string ToBytes() const;

  Kind kind = Kind::kOpen;
  uint32_t to = 0;  // Tokens, as arrivals do not say which link they came by.
  uint32_t from = 0;
  uint8_t slot = 0;
  uint32_t turn = 0;  // Of that slot, from 1.
  uint32_t blocks = 0;
  WorkError error = WorkError::kNone;
  RemoteKey key = {};
};

inline constexpr size_t kStagingMessageBytes = 64;

}  // namespace fenceline::internal
