// `fenceline exec --search`: a real command under one random plan after another.
#pragma once

#include <string>
#include <vector>

#include "soft/nic/setup/settings.h"

namespace fenceline::tools {

// As typed.
struct SearchFlags {
  std::string runs;
  std::string first_seed = "1";
  std::string kinds;
  std::string timeout;
  bool json = false;
};

int RunExecSearch(const SearchFlags& flags, const nic::Choices& choices, bool is_strict,
                  const std::vector<std::string>& program);

}  // namespace fenceline::tools
