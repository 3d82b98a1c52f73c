#pragma once

#include <memory>

#include "transport/runtime/host.h"

namespace fenceline::internal {

// The steady clock, the kernel's randomness, and sleeping in ppoll.
Result<std::unique_ptr<Host>> MakeSystemHost();

}  // namespace fenceline::internal
