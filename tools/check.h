#pragma once

#include <optional>
#include <string>

#include "tools/command.h"

namespace fenceline::tools {

// As typed.
struct CheckFlags {
  PeerFlags peer;
  std::optional<std::string> listen;
  std::optional<std::string> connect;
  std::string deadline = "2min";
  bool json = false;
  bool as_child = false;
};

int RunCheck(const CheckFlags& flags);

}  // namespace fenceline::tools
