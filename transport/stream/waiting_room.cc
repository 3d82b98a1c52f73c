#include "transport/stream/waiting_room.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "transport/base/errors.h"
#include "transport/base/files.h"
#include "transport/base/text.h"

namespace fenceline::internal {

void WaitingRoom::Add(uint64_t offset, size_t bytes, BufferPool::Buffer buffer) {
  pieces_.emplace(offset, Piece{.bytes = bytes, .buffer = std::move(buffer)});
  unspilled_.push_back(offset);
  DropWhatIsRead();
}

void WaitingRoom::DropWhatIsRead() {
  while (!pieces_.empty() && pieces_.begin()->first + pieces_.begin()->second.bytes <= position_) {
    const Piece piece = std::move(pieces_.extract(pieces_.begin()).mapped());
    if (piece.buffer) continue;
    fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
              static_cast<off_t>(piece.file_offset), static_cast<off_t>(piece.bytes));
  }
  std::erase_if(unspilled_, [&](uint64_t offset) { return !pieces_.contains(offset); });
  if (pieces_.empty()) file_bytes_ = 0;
}

Status WaitingRoom::Spill() {
  if (unspilled_.empty()) return {};
  const char* temporary = secure_getenv("TMPDIR");
  const std::string folder = !folder_.empty() ? folder_ : temporary != nullptr ? temporary : "/tmp";
  const auto failure = [&](int error) {
    return SystemFailure(
        fmt::format("cannot keep early chunks in '{}', the spill_folder", Printable(folder)),
        error);
  };
  if (!file_) {
    std::string path = folder + "/fenceline-XXXXXX";
    file_ = Descriptor(mkostemp(path.data(), O_CLOEXEC));
    if (!file_) return failure(errno);
    unlink(path.c_str());
  }
  for (const uint64_t offset : std::exchange(unspilled_, {})) {
    for (auto [at, end] = pieces_.equal_range(offset); at != end; ++at) {
      Piece& piece = at->second;
      if (!piece.buffer) continue;
      if (!WriteAt(file_.get(), file_bytes_, {piece.buffer.data(), piece.bytes}))
        return failure(errno);
      piece.buffer = {};
      piece.file_offset = std::exchange(file_bytes_, file_bytes_ + piece.bytes);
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
      CopyBytes({piece.buffer.data() + (position_ - offset), into.size()}, into.data());
    } else if (ReadAt(file_.get(), piece.file_offset + (position_ - offset), into) !=
               std::ssize(into)) {
      return SystemFailure("cannot read an early chunk back", errno);
    }
  }
  position_ += into.size();
  DropWhatIsRead();
  return into.size();
}

}  // namespace fenceline::internal
