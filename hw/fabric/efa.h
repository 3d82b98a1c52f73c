// Amazon's EFA, through libfabric.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "transport/device.h"

namespace fenceline::internal {

// `detail` is what follows "efa:". This loads nothing.
Status CheckEfaSettings(std::string_view detail);

// It refuses a libfabric that cannot keep the promises.
Result<std::unique_ptr<Device>> OpenEfaDevice(std::string_view detail);

// The names of the NICs that libfabric offers. It loads libfabric.
std::vector<std::string> ListEfaNics();

}  // namespace fenceline::internal
