#pragma once

#include <string>
#include <vector>

#include "soft/nic/setup/settings.h"

namespace fenceline::tools {

// Throws if they are wrong.
nic::Settings CheckExec(const nic::Choices& choices, const std::vector<std::string>& program);

// Becomes the program, on virtual NICs. It returns only if that cannot be started, with a shell's
// status for that. A strict run is a child, and this returns its verdict.
int RunExec(nic::Choices choices, bool is_strict, const std::vector<std::string>& program);

}  // namespace fenceline::tools
