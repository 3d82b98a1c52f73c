#include "hw/gpu/staging.h"

#include <fenceline/bytes.h>

#include "transport/base/wire.h"

namespace fenceline::internal {
namespace {

// "FLSTAGED". It is even, and a lane's message starts with an incarnation, which is odd.
constexpr uint64_t kStagingMark = 0x4445474154534c46;

}  // namespace

std::optional<StagingMessage> StagingMessage::Parse(std::span<const std::byte> bytes) {
  if (bytes.size() < sizeof kStagingMark || Load<uint64_t>(bytes.data()) != kStagingMark) {
    return std::nullopt;
  }
  StagingMessage message;
  const bool is_whole = Decode(Bytes(bytes.subspan(sizeof kStagingMark)).text(), message.kind,
                               message.to, message.from, message.slot, message.turn, message.blocks,
                               message.error, message.key.address, message.key.key);
  if (!is_whole || message.slot >= kStagingSlots || message.blocks > kSlotBlocks ||
      message.error > WorkError::kOther) {
    return std::nullopt;
  }
  return message;
}

std::string StagingMessage::ToBytes() const {
  return Encode(kStagingMark, kind, to, from, slot, turn, blocks, error, key.address, key.key);
}

}  // namespace fenceline::internal
