// `fenceline send` and `fenceline receive`: their flags and their output.
#pragma once

#include <string>
#include <vector>

#include "tools/command.h"

namespace fenceline::tools {

// As typed.
struct CheckpointFlags {
  PeerFlags peer;
  std::string address;
  std::string deadline;
  std::vector<std::string> paths;  // For receive, its one folder.
  std::string name = "stdin";
  bool json = false;
  bool follow_links = false;
  bool keep_links = false;
  bool delete_extras = false;
  bool merge = false;
};

int RunSend(const CheckpointFlags& flags);
int RunReceive(const CheckpointFlags& flags);

}  // namespace fenceline::tools
