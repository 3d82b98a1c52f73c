#pragma once

#include <fenceline/engine.h>

#include <memory>

#include "transport/core/control_plane.h"

namespace fenceline::internal {

// The control plane of production: authenticated TCP connections that carry length-prefixed frames.
Result<std::unique_ptr<ControlPlane>> MakeTcpControl(const EngineOptions& options);

}  // namespace fenceline::internal
