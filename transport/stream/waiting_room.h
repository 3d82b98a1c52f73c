#pragma once

#include <map>
#include <string>

#include "transport/base/descriptor.h"
#include "transport/channel/buffer_pool.h"

namespace fenceline::internal {

// Puts a stream's chunks in order for its reader. They wait in their buffers, or after Spill() in a
// file with no name.
class WaitingRoom {
 public:
  explicit WaitingRoom(std::string folder) : folder_(std::move(folder)) {}

  void Add(uint64_t offset, size_t bytes, BufferPool::Buffer buffer);
  Status Spill();

  uint64_t position() const { return position_; }
  bool has_next_byte() const { return !pieces_.empty() && pieces_.begin()->first <= position_; }
  // Once the stream's `size` is known, its holes are read as zeros.
  Result<size_t> Read(std::span<std::byte> into, std::optional<uint64_t> size);

 private:
  struct Piece {
    size_t bytes = 0;
    BufferPool::Buffer buffer;  // Empty if it is in the file.
    uint64_t file_offset = 0;
  };

  void DropWhatIsRead();

  const std::string folder_;
  std::multimap<uint64_t, Piece> pieces_;
  std::vector<uint64_t> unspilled_;  // Their offsets. Some may have been read since.
  uint64_t position_ = 0;
  Descriptor file_;
  uint64_t file_bytes_ = 0;
};

}  // namespace fenceline::internal
