#pragma once

#include "transport/base/clock.h"

namespace fenceline::internal {

// As Device::IdleTime(), for one TCP socket.
Duration IdleTimeOfSocket(int socket);

}  // namespace fenceline::internal
