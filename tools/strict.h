// `fenceline exec --strict`: a parent that turns the bugs of all its descendants into an exit
// status.
#pragma once

#include <optional>

namespace fenceline::tools {

// Returns nothing in the child, which goes on to become the program. The parent passes signals on,
// and returns the program's status, or 66 if that is zero and a bug was found. If a signal has
// killed the program, it dies of the same.
std::optional<int> ForkAndCollectBugs();

}  // namespace fenceline::tools
