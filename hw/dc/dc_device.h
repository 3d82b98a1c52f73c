// The adapter for mlx5's dynamically connected transport. It names no verbs type.
#pragma once

#include "hw/verbs/verbs_device.h"

namespace fenceline::internal {

// Loads libibverbs and libmlx5.
Result<std::unique_ptr<Device>> OpenDcDevice(const VerbsSettings& settings);

}  // namespace fenceline::internal
