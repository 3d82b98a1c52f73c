// What is sent, as it was at one moment. It holds no bytes, but notices every later change, so that
// a checkpoint never arrives as a mix of two versions. Failures are thrown, and name the file.
#pragma once

#include <xxhash.h>

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "checkpoint/monitor.h"
#include "checkpoint/walk.h"
#include "checkpoint/writer_watch.h"

namespace fenceline::checkpoint {

// Reads a file, and keeps a checksum of what it has read.
class SourceFile {
 public:
  // `found` must outlive it.
  SourceFile(const Found& found, Links links);

  int descriptor() const { return file_.get(); }
  void Read(uint64_t offset, std::span<std::byte> into) const;
  // For the file's bytes in order, as the receiver has them.
  void AddToChecksum(Bytes bytes);
  void ResetChecksum();
  uint64_t checksum() const;
  void RequireSameStatus() const;

 private:
  const Found& found_;
  internal::Descriptor file_;
  std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> checksum_;
};

class Snapshot {
 public:
  // Takes it, and shows each entry to `visit`. What may not be sent is kInvalidArgument.
  Snapshot(const std::vector<Root>& roots, Links links, const Monitor& monitor, const Visit& visit);

  // Visits the same entries again, up to the first that differs.
  void Revisit(const Visit& visit) const;
  // For each file in turn, around its reading.
  SourceFile Open(const Found& found);
  void Close(const SourceFile& file);
  // Returns only if all is still as it was, and as it was read.
  void Verify();

 private:
  struct Reading {
    int watch = WriterWatch::kUnwatched;
    uint64_t checksum = 0;
  };

  void RequireUninterrupted() const;

  const std::vector<Root>& roots_;
  const Links links_;
  const Monitor& monitor_;
  std::deque<uint64_t> stamps_;
  std::deque<Reading> readings_;
  WriterWatch writers_;
};

}  // namespace fenceline::checkpoint
