// Fenceline: RDMA transports that answer every operation exactly once, by its deadline, and never
// touch a buffer that they have handed back.
#pragma once

#include <fenceline/bytes.h>
#include <fenceline/callback.h>
#include <fenceline/checkpoint.h>
#include <fenceline/directory.h>
#include <fenceline/engine.h>
#include <fenceline/messaging.h>
#include <fenceline/metrics.h>
#include <fenceline/pubsub.h>
#include <fenceline/rpc.h>
#include <fenceline/runner.h>
#include <fenceline/state.h>
#include <fenceline/status.h>
#include <fenceline/stream.h>
#include <fenceline/token.h>
#include <fenceline/transfer.h>
#include <fenceline/version.h>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace fenceline {

// Opens an engine on "tcp", "shm[:dir=FOLDER]", "sim", "verbs[:NAME]", "dc[:NAME]", "efa[:NAME]",
// "fabric:PROVIDER", "tcp-rdm" or "auto". Names joined by commas are its rails. An empty name means
// FENCELINE_DEVICE, or else "tcp". There is no fallback: a device that is missing is an error.
// Engines on "sim" reach each other within one process.
Result<Engine> Open(std::string_view device = {}, EngineOptions options = {});

struct DeviceInfo {
  std::string name;
  bool usable = false;
  std::string reason;  // What it runs on, or why it cannot run and the remedy.
  // Of a NIC's port, as far as they are known: state, link_layer, rate, mtu, numa_node, lid, gid,
  // gid_index and gid_reason.
  std::vector<std::pair<std::string, std::string>> details = {};
};

// Tries each device, and each port of each NIC. The reason of "auto" says what it chooses. This
// loads libfabric and libibverbs.
std::vector<DeviceInfo> ListDevices();

}  // namespace fenceline
