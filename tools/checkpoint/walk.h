#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tools/checkpoint/protocol.h"

namespace fenceline::tools {

// Something named on the command line, and the name that it arrives under.
struct Root {
  std::string source;  // "-" is standard input.
  std::string name;
};

// Refuses what is missing, and two of one name.
std::vector<Root> FindRoots(const std::vector<std::string>& paths, const std::string& stdin_name);

// Visits each entry with its path here, in an order that depends only on the names. Sockets, pipes
// and devices go to `skip`.
void Walk(const std::vector<Root>& roots,
          const std::function<void(const Entry&, const std::string& source)>& visit,
          const std::function<void(const std::string& source)>& skip);

}  // namespace fenceline::tools
