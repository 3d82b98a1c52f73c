#include "transport/stream/protocol.h"

#include <xxhash.h>

#include "third_party/xxhash/wide.h"

namespace fenceline::internal {

uint64_t ChunkChecksum(uint64_t number, Bytes bytes) {
  if (xxh3::HasWideVectors()) return xxh3::Wide64(bytes.data(), bytes.size(), number);
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), number);
}

}  // namespace fenceline::internal
