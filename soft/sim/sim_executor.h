#pragma once

#include <memory>

#include "hw/executor.h"
#include "soft/sim/profile.h"
#include "soft/sim/world.h"

namespace fenceline::internal {

// Gives jobs the durations of `hardware`. A job does all of its work at its end, on the loop.
//
// Time is what Poll() is told, not the world's, so that jobs also end in a process that has
// crashed.
std::unique_ptr<Executor> MakeSimExecutor(World& world, const Process& process,
                                          const SimHardware& hardware);

}  // namespace fenceline::internal
