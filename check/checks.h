// The checks. Both ends call each, on a rail that has no link, and one of them may have the
// finding.
#pragma once

#include "check/rail.h"

namespace fenceline::check {

// path.cc: whether work gets through.
Finding Connects(Rail& rail);
Finding KeysAdmit(Rail& rail);
Finding PacketsPass(Rail& rail);
Finding Speed(Rail& rail);
Finding DeadPeerGivesAnError(Rail& rail);

// fences.cc: whether work that has begun is stopped.
Finding RevokeStopsWrites(Rail& rail);
Finding RevokeStopsReads(Rail& rail);
Finding CloseStopsOwnWork(Rail& rail);
Finding FailedReadLandsNoMore(Rail& rail);

// old_keys.cc
Finding OldKeysReachNothing(Rail& rail);

// gpu.cc
Finding GpuSeesWrites(Rail& rail);

// For a NIC that breaks the second promise.
inline constexpr std::string_view kUnsafeNicRemedy =
    "memory that is handed back is not safe on this NIC. Use --device tcp, or in place of dc try "
    "verbs. Update the NIC's "
    "firmware and driver, and report this output with that of `fenceline devices`";

}  // namespace fenceline::check
