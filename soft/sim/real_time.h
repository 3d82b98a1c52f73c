#pragma once

#include <fenceline/engine.h>

#include "soft/sim/profile.h"
#include "transport/runtime/loop.h"

namespace fenceline::internal {

// The device and control plane of Open("sim"), for `parts`, whose host must be set. All such
// engines of a process share one world that follows the real clock, so they work with threads and
// runners.
void JoinRealTimeWorld(Parts& parts, const SimProfile& profile, size_t rails,
                       const EngineOptions& options);

}  // namespace fenceline::internal
