#include "transport/stream/protocol.h"

#include <xxhash.h>

namespace fenceline::internal {

uint64_t ChunkChecksum(uint64_t number, Bytes bytes) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), number);
}

}  // namespace fenceline::internal
