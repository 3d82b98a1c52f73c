#pragma once

#include <cstddef>
#include <cstdint>
#include <set>

#include "transport/base/descriptor.h"

namespace fenceline::internal::checkpoint {

// Tells whether anybody may have had a file open for writing over a span of time. Only then can it
// have changed with no trace in its times, as it does through a mapping. When in doubt it says yes.
//
// A writer has the file open at the end, which a read lease tells, or has closed it meanwhile,
// which inotify tells.
class WriterWatch {
 public:
  static constexpr int kUnwatched = -1;

  // Starts the span.
  int Watch(int file, uint64_t size);
  // `file` must be open only for reading.
  bool MayHaveHadWriter(int file, int watch);

 private:
  void ReadEvents();

  Descriptor events_;
  size_t watches_ = 0;
  std::set<int> fired_;
  bool lost_events_ = false;
};

}  // namespace fenceline::internal::checkpoint
