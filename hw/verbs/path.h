// The way to a peer's port.
#pragma once

#include "hw/executor.h"
#include "hw/verbs/survey.h"

namespace fenceline::internal {

inline constexpr uint32_t kLow24Bits = 0xffffff;
inline constexpr uint8_t kReceiverPause = 12;  // 0.64 ms. Zero would be the longest.

// `ours` is the GID to send from.
ibv_ah_attr PathTo(const VerbsSettings& settings, const PortState& port, const Gid& ours,
                   uint16_t lid, const Gid& theirs);
// Both ends need the same kind.
Status CheckGidKinds(const Gid& ours, const Gid& theirs);

// The two steps from INIT to RTS of a reliable connection. Returns an errno. On RoCE the kernel
// looks for the peer's Ethernet address meanwhile, for a second or more if it is gone.
int MakeReady(ibv_qp* pair, ibv_qp_attr attributes);
// From RESET to INIT. `access` is left out if it is negative.
int StartPair(ibv_qp* pair, const VerbsSettings& settings, int access);

// For a job that gives the NIC a path. Only on RoCE does the kernel look for the peer.
inline JobCost PathJob(const Gid& ours) {
  return ours.type == GidType::kInfiniBand ? kCommandJob : kLookUpJob;
}

}  // namespace fenceline::internal
