// The responder's half of each transport.
#pragma once

#include "soft/nic/fabric.h"

namespace fenceline::nic {

class Machine;

// Carries out a bounded number of the wire's packets, and returns how many. It lowers `due` if more
// are left that nothing will announce.
size_t Respond(Machine& machine, Wire& wire, TimePoint now, TimePoint& due);

}  // namespace fenceline::nic
