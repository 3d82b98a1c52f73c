#pragma once

#include <memory>

#include "fault/injector.h"
#include "transport/core/control_plane.h"

namespace fenceline::internal {

// Drops, delays, repeats and reorders the frames that an engine sends. A frame that outlasts its
// connection goes out on a later one, which is what the identities in every frame are there for.
std::unique_ptr<ControlPlane> MakeFaultyControl(std::unique_ptr<ControlPlane> inner,
                                                std::shared_ptr<Injector> injector);

}  // namespace fenceline::internal
