// What the environment says: Mooncake's variables, and those that its callers cannot pass to us.
#pragma once

#include <fenceline/engine.h>

#include <cstdint>
#include <string>

namespace fenceline::mooncake {

struct Settings {
  // It needs the GIL, which also keeps os.environ still. An invalid value is an Error that names
  // its variable. An empty value counts as none, except for MC_FORCE_TCP.
  static Settings FromEnvironment();

  std::string secret;
  bool allow_unauthenticated = false;
  Duration transfer_timeout{};
  // How long a peer's process must have been gone before another may take its address unasked.
  Duration restart_quarantine{};
  uint64_t first_port = 0;
  uint64_t last_port = 0;
  bool has_device = false;  // FENCELINE_DEVICE is set.
  bool forces_tcp = false;
  std::string verbs_settings;  // As ":gid=3:tc=96".
};

}  // namespace fenceline::mooncake
