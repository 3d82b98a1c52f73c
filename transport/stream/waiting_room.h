#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>

#include "transport/core/buffer_pool.h"
#include "transport/stream/spill_file.h"

namespace fenceline::internal {

// Puts a stream's chunks in order for its reader. They wait in their buffers, or after Spill() in
// the spill file.
class WaitingRoom {
 public:
  explicit WaitingRoom(std::shared_ptr<SpillFile> file) : file_(std::move(file)) {}
  WaitingRoom(const WaitingRoom&) = delete;
  WaitingRoom& operator=(const WaitingRoom&) = delete;
  ~WaitingRoom();

  // Returns false if it already has, or has handed over, one of those bytes.
  bool Add(uint64_t offset, size_t bytes, Buffer buffer);
  // Frees as many buffers as the file has room for.
  Status Spill();

  size_t buffers() const { return unspilled_.size(); }
  uint64_t bytes() const { return bytes_; }
  uint64_t position() const { return position_; }
  bool has_next_byte() const { return !pieces_.empty() && pieces_.begin()->first <= position_; }
  // Once the stream's `size` is known, its holes are read as zeros.
  Result<size_t> Read(std::span<std::byte> into, std::optional<uint64_t> size);

 private:
  struct Piece {
    size_t bytes = 0;
    Buffer buffer;  // Empty if it is in the file.
    uint64_t file_offset = 0;
  };

  void DropFirst();

  const std::shared_ptr<SpillFile> file_;
  std::map<uint64_t, Piece> pieces_;
  std::set<uint64_t> unspilled_;  // Their offsets.
  uint64_t bytes_ = 0;
  uint64_t position_ = 0;
};

}  // namespace fenceline::internal
