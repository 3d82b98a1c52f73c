// Which attributes each change of a queue pair's state needs, and which it allows.
#pragma once

#include <infiniband/verbs.h>

#include <string>
#include <string_view>

#include "soft/nic/channel.h"

namespace fenceline::nic {

// Why the change is refused, or nothing.
std::string CheckTransition(Service service, ibv_qp_state from, ibv_qp_state to, int mask);

std::string_view StateName(ibv_qp_state state);
std::string_view ServiceName(Service service);

}  // namespace fenceline::nic
