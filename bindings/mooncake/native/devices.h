// Mooncake's protocol and NIC names, as a Fenceline device.
#pragma once

#include <fenceline/engine.h>

#include <string_view>

#include "bindings/mooncake/native/settings.h"

namespace fenceline::mooncake {

// docs/mooncake.md has the table. A NIC that is named and cannot be used is an Error, unless the
// machine has no NIC at all.
Engine OpenEngine(std::string_view protocol, std::string_view device_name,
                  const Settings& settings);

}  // namespace fenceline::mooncake
