#include "transport/transfer/keys.h"

#include "transport/base/wire.h"

namespace fenceline::internal {

std::optional<RemoteKeys> RemoteKeys::Parse(std::string_view text) {
  RemoteKeys keys;
  for (Reader reader(text); !reader.complete();) {
    uint8_t starts_region = 0;
    Piece piece;
    reader(starts_region, piece.end, piece.key.address, piece.key.key);
    if (!reader.ok() || (starts_region == 0 && keys.empty())) return std::nullopt;
    if (starts_region != 0) keys.firsts_.push_back(keys.pieces_.size());
    piece.start = starts_region != 0 ? 0 : keys.pieces_.back().end;
    piece.end += piece.start;
    if (piece.end <= piece.start) return std::nullopt;
    keys.pieces_.push_back(piece);
  }
  if (keys.empty()) return std::nullopt;
  keys.firsts_.push_back(keys.pieces_.size());
  return keys;
}

}  // namespace fenceline::internal
