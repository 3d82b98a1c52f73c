// `fenceline send`, `receive` and `fetch`: their flags and their output.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/command.h"

namespace fenceline::tools {

// As typed.
struct CheckpointFlags {
  PeerFlags peer;
  std::optional<std::string> address;
  std::optional<std::string> deadline;
  std::optional<std::string> metrics;
  std::string folder;
  std::vector<std::string> paths;
  std::vector<std::string> exclude;
  std::string name = "stdin";
  std::optional<std::string> checkpoint;
  std::optional<std::string> rank;
  std::string senders = "1";
  std::optional<std::string> keep;
  bool keep_listening = false;
  bool list = false;
  bool dry_run = false;
  bool progress = false;
  bool json = false;
  bool follow_links = false;
  bool keep_links = false;
  bool delete_extras = false;
  bool merge = false;
};

int RunSend(const CheckpointFlags& flags);
int RunReceive(const CheckpointFlags& flags);
int RunFetch(const CheckpointFlags& flags);

}  // namespace fenceline::tools
