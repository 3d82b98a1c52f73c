// The responder's half of each transport.
#pragma once

#include "soft/nic/fabric.h"

namespace fenceline::nic {

class Machine;

// Carries out a bounded number of the wire's packets, and returns how many. It lowers `due` if more
// are left that nothing will announce.
size_t Respond(Machine& machine, Wire& wire, TimePoint now, TimePoint& due);

// Its process has ended. The receives that it had begun to fill at DC targets serve others.
void ForgetSender(Machine& machine, uint32_t slot);

}  // namespace fenceline::nic
