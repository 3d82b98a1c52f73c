#include "transport/stream/spill_file.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "transport/base/errors.h"
#include "transport/base/files.h"
#include "transport/base/text.h"

namespace fenceline::internal {

Status SpillFile::CannotStore() const {
  const int error = errno;
  return SystemFailure(
      fmt::format("cannot keep early chunks in '{}', the spill_folder", Printable(folder_)), error);
}

Result<SpillFile::Extent> SpillFile::Store(Bytes bytes) {
  if (!file_) {
    const char* temporary = secure_getenv("TMPDIR");
    if (folder_.empty()) folder_ = temporary != nullptr ? temporary : "/tmp";
    std::string path = folder_ + "/fenceline-XXXXXX";
    file_ = Descriptor::Uninherited([&] { return mkostemp(path.data(), O_CLOEXEC); });
    if (!file_) return CannotStore();
    unlink(path.c_str());
  }
  const auto [start, end] =
      gaps_.empty() ? RangeSet::Range{.start = size_, .end = size_ + bytes.size()} : gaps_.front();
  const size_t count = std::min<uint64_t>(bytes.size(), end - start);
  if (!WriteAt(file_.get(), start, bytes.first(count))) return CannotStore();
  if (!gaps_.empty()) gaps_.Remove({.start = start, .end = start + count});
  size_ = std::max(size_, end);
  used_ += count;
  return Extent{.offset = start, .bytes = count};
}

Status SpillFile::Load(uint64_t offset, std::span<std::byte> into) const {
  if (ReadAt(file_.get(), offset, into) == std::ssize(into)) return {};
  return SystemFailure("cannot read an early chunk back", errno);
}

void SpillFile::Free(Extent extent) {
  used_ -= extent.bytes;
  if (used_ == 0) {
    file_ = {};
    size_ = 0;
    gaps_ = {};
    return;
  }
  const auto [start, end] =
      gaps_.Add({.start = extent.offset, .end = extent.offset + extent.bytes});
  // The disk gets back each whole block of this size that the extent has just made free.
  constexpr uint64_t kBlock = uint64_t{64} << 10;
  const auto down = [](uint64_t offset) { return offset - (offset % kBlock); };
  const uint64_t from = std::max(down(start + kBlock - 1), down(extent.offset));
  const uint64_t to = std::min(down(end), down(extent.offset + extent.bytes + kBlock - 1));
  if (from >= to) return;
  fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(from),
            static_cast<off_t>(to - from));
}

}  // namespace fenceline::internal
