// What the simulator and the virtual NIC agree on about one-sided access.
#pragma once

#include <cstdint>

namespace fenceline::internal {

// A responder checks the whole message against its key at every packet, so a message that would
// leave the range places nothing.
constexpr bool KeyCovers(uint64_t first, uint64_t length, uint64_t address, uint64_t bytes) {
  return address >= first && address - first <= length && bytes <= length - (address - first);
}

constexpr bool NeedsKey(uint64_t bytes) { return bytes > 0; }

}  // namespace fenceline::internal
