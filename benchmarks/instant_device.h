// Engines whose device does nothing but complete, so that all that remains is our own cost.
#pragma once

#include <fenceline/engine.h>

namespace fenceline::benchmarks {

// Messages reach other such engines of the process, which one thread must drive. Writes and reads
// move no byte.
Engine OpenInstantEngine();

// From now on each reading of their clock finds it 100 ns later. Under callgrind, timers and the
// control plane then run as often, for each operation, as they would at full speed.
void PaceInstantClock();

}  // namespace fenceline::benchmarks
