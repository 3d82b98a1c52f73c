// One run of a user's command, of which nothing is left afterwards.
#pragma once

#include <functional>
#include <string>

#include "transport/base/clock.h"

namespace fenceline::tools {

struct Trial {
  // `body` runs in a child with no input, and returns its status unless it becomes another program.
  // All that it has started is killed when it ends, after `timeout`, or once Interrupted().
  static Trial Of(const std::function<int()>& body, internal::Duration timeout);

  bool failed() const { return has_hung || status != 0; }
  bool EndsAs(const Trial& other) const {
    return has_hung == other.has_hung && (has_hung || status == other.status);
  }
  // As in "exits with 1".
  std::string Ending() const;

  int status = 0;  // As a shell has it.
  bool has_hung = false;
  internal::Duration time{};
  std::string last_output;  // Its last lines, from both streams.
};

}  // namespace fenceline::tools
