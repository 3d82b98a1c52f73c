// Fenceline: RDMA transports that answer every operation exactly once, by its deadline, and never
// touch a buffer that they have handed back.
#pragma once

#include <fenceline/bytes.h>
#include <fenceline/callback.h>
#include <fenceline/engine.h>
#include <fenceline/rpc.h>
#include <fenceline/runner.h>
#include <fenceline/status.h>

#include <string>
#include <string_view>
#include <vector>

namespace fenceline {

// Opens an engine on "tcp", "tcp-rdm", "shm", "sim", "fabric:PROVIDER" or "auto". An empty name
// means FENCELINE_DEVICE, or else "tcp". There is no fallback: a device that is missing is an
// error. Engines on "sim" reach each other within one process.
Result<Engine> Open(std::string_view device = {}, EngineOptions options = {});

struct DeviceInfo {
  std::string name;
  bool usable = false;
  std::string reason;  // What it runs on, or why it cannot run and the remedy.
};

// Tries each device. This loads libfabric.
std::vector<DeviceInfo> ListDevices();

}  // namespace fenceline
