#pragma once

#include <fenceline/bytes.h>
#include <fenceline/status.h>

#include <span>
#include <string>

#include "transport/base/descriptor.h"
#include "transport/stream/range_set.h"

namespace fenceline::internal {

// A file with no name, for one source's chunks that have come ahead of their readers. Space that
// was freed is used first, so the file is never larger than the most that it has held at once.
class SpillFile {
 public:
  struct Extent {
    uint64_t offset = 0;
    size_t bytes = 0;
  };

  SpillFile(std::string folder, uint64_t limit) : folder_(std::move(folder)), limit_(limit) {}

  uint64_t room() const { return limit_ - used_; }
  // Stores the start of `bytes`, and at least one. There must be room for all.
  Result<Extent> Store(Bytes bytes);
  Status Load(uint64_t offset, std::span<std::byte> into) const;
  void Free(Extent extent);

 private:
  Status CannotStore() const;

  std::string folder_;
  const uint64_t limit_;
  Descriptor file_;
  uint64_t size_ = 0;
  uint64_t used_ = 0;
  RangeSet gaps_;
};

}  // namespace fenceline::internal
