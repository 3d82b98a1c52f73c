#pragma once

#include <fenceline/checkpoint.h>

#include <deque>
#include <string>

#include "transport/base/clock.h"

namespace fenceline::tools {

// Puts a checkpoint's progress into one line, with its rate and the time left.
class Meter {
 public:
  std::string Line(const checkpoint::Progress& progress, internal::TimePoint now);

 private:
  // Of the last seconds, over which the rate is taken.
  std::deque<std::pair<internal::TimePoint, uint64_t>> samples_;
};

// Three digits at most, as in "1.25 GB".
std::string RoundBytes(double bytes);

}  // namespace fenceline::tools
