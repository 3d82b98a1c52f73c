// What is sent, as it was at one moment. It holds no bytes, but notices every later change, so that
// a checkpoint never arrives as a mix of two versions. Failures are thrown, and name the file.
#pragma once

#include <xxhash.h>

#include <deque>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "checkpoint/walk.h"
#include "checkpoint/writer_watch.h"

namespace fenceline::internal::checkpoint {

// Reads a file, or lent memory.
class SourceFile {
 public:
  // `found` must outlive it.
  SourceFile(const Found& found, Links links);

  int descriptor() const { return file_.get(); }
  void Read(uint64_t offset, std::span<std::byte> into) const;
  void RequireSameStatus() const;

  // For each block in turn, as the receiver has it.
  void AddToChecksum(const Digest& block);
  uint64_t checksum() const { return checksum_; }

 private:
  const Found& found_;
  Descriptor file_;
  uint64_t checksum_ = 0;
};

// DigestOf() a block that comes in parts.
class RunningDigest {
 public:
  RunningDigest();

  void Add(Bytes part);
  // The next block starts.
  Digest Take();

 private:
  std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state_;
};

class Snapshot {
 public:
  // Links may lead from one item of a group into another.
  using Group = std::vector<Item>;

  // `check` is called often, and may throw.
  Snapshot(WalkOptions options, std::function<void()> check)
      : options_(std::move(options)), check_(std::move(check)) {}

  void Add(Group group) { groups_.push_back({.items = std::move(group)}); }
  size_t groups() const { return groups_.size(); }
  // Visits a group's entries, up to the first that differs from the first visit. That first one is
  // made for each group in turn, and throws kInvalidArgument for what may not be sent.
  void Visit(size_t group, const checkpoint::Visit& visit);

  // Reading starts, or starts again, with the first file.
  void Rewind() { next_file_ = 0; }
  // For each file in turn, around its reading.
  SourceFile Open(const Found& found);
  void Close(const SourceFile& file, const Found& found);
  // Returns only if all is still as it was, and as it was read.
  void Verify();

 private:
  struct Taken {
    Group items;
    std::optional<size_t> first_stamp = {};
  };

  void Take(Taken& group, const checkpoint::Visit& visit);
  void Reread(const Found& found, size_t number, std::span<std::byte> block);

  const WalkOptions options_;
  const std::function<void()> check_;
  std::deque<Taken> groups_;
  std::deque<uint64_t> stamps_;
  std::deque<uint64_t> checksums_;  // Of each file.
  std::map<size_t, int> watches_;   // By the same number.
  size_t next_file_ = 0;
  WriterWatch writers_;
};

}  // namespace fenceline::internal::checkpoint
