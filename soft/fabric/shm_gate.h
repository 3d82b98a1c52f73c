// Makes libfabric's shm provider keep the device contract. Left to itself, the provider
//  - takes spin locks in its peers' memory, so a peer that stops or dies there hangs us for good;
//  - has the target copy from and to the initiator's memory, even after the initiator has closed;
//  - has no descriptor to sleep on;
//  - crashes if an endpoint closes while a peer in the same process still uses it.
//
// So each endpoint gets a shared word that says who is inside it. It is only ever tried, never
// waited for, and whoever holds it finds the provider's own locks free. Its flags carry news, sleep
// and the fence: an initiator that closes with work unexecuted poisons the target's endpoint, and
// has its memory back as soon as the target is not inside, for the target never enters a poisoned
// endpoint.
#pragma once

#include <memory>

#include "hw/fabric/gate.h"

namespace fenceline::internal {

Result<std::unique_ptr<Gate>> MakeShmGate(unsigned libfabric_major);

}  // namespace fenceline::internal
