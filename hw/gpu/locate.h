#pragma once

#include "transport/device.h"

namespace fenceline::internal {

// Asks the CUDA driver whose the addresses are, and fills in `gpu` and `near_rails` unless they are
// given. It refuses addresses that nothing is behind, where a copy would end the process.
Status LocateMemory(MemoryRange& range, const Limits& limits);

}  // namespace fenceline::internal
