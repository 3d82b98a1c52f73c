#include "transport/stream/waiting_room.h"

#include <algorithm>

namespace fenceline::internal {

WaitingRoom::~WaitingRoom() {
  while (!pieces_.empty()) DropFirst();
}

bool WaitingRoom::Add(uint64_t offset, size_t bytes, Buffer buffer) {
  const auto after = pieces_.lower_bound(offset + bytes);
  const bool overlaps =
      after != pieces_.begin() && std::prev(after)->first + std::prev(after)->second.bytes > offset;
  if (offset < position_ || overlaps) return false;
  pieces_.emplace_hint(after, offset, Piece{.bytes = bytes, .buffer = std::move(buffer)});
  unspilled_.insert(offset);
  bytes_ += bytes;
  return true;
}

void WaitingRoom::DropFirst() {
  const auto& [offset, piece] = *pieces_.begin();
  if (!piece.buffer) file_->Free({.offset = piece.file_offset, .bytes = piece.bytes});
  unspilled_.erase(offset);
  bytes_ -= piece.bytes;
  pieces_.erase(pieces_.begin());
}

// The last first, as they are needed last.
Status WaitingRoom::Spill() {
  while (!unspilled_.empty()) {
    const uint64_t offset = *unspilled_.rbegin();
    if (pieces_.at(offset).bytes > file_->room()) break;
    unspilled_.erase(offset);
    const Piece piece = std::move(pieces_.extract(offset).mapped());
    // Its reader may have had the start.
    size_t done = position_ - std::min(position_, offset);
    bytes_ -= done;
    while (done < piece.bytes) {
      const auto extent = file_->Store({piece.buffer->data() + done, piece.bytes - done});
      if (!extent.ok()) return extent.status();
      pieces_[offset + done] = {
          .bytes = extent->bytes, .buffer = {}, .file_offset = extent->offset};
      done += extent->bytes;
    }
  }
  return {};
}

Result<size_t> WaitingRoom::Read(std::span<std::byte> into, std::optional<uint64_t> size) {
  const auto limit = [&](uint64_t end) {
    into = into.first(std::min<uint64_t>(into.size(), end - position_));
  };
  if (!has_next_byte()) {
    limit(pieces_.empty() ? std::max(size.value(), position_) : pieces_.begin()->first);
    std::ranges::fill(into, std::byte{0});
  } else {
    const auto& [offset, piece] = *pieces_.begin();
    limit(offset + piece.bytes);
    if (piece.buffer) {
      CopyBytes({piece.buffer->data() + (position_ - offset), into.size()}, into.data());
    } else if (Status status = file_->Load(piece.file_offset + (position_ - offset), into);
               !status.ok()) {
      return status;
    }
    if (position_ + into.size() == offset + piece.bytes) DropFirst();
  }
  position_ += into.size();
  return into.size();
}

}  // namespace fenceline::internal
