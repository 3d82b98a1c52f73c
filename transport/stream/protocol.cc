#include "transport/stream/protocol.h"

#include <xxhash.h>

namespace fenceline::internal {

uint64_t ChunkChecksum(uint64_t number, Bytes bytes) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), number);
}

Status StreamClosed() {
  return {Code::kClosed, "it is empty, closed, or inherited through fork; open a new stream"};
}

}  // namespace fenceline::internal
