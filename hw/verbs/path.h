// The way to a peer's port.
#pragma once

#include <future>
#include <system_error>

#include "hw/verbs/survey.h"
#include "transport/base/errors.h"
#include "transport/base/signals.h"

namespace fenceline::internal {

inline constexpr uint32_t kLow24Bits = 0xffffff;
inline constexpr uint8_t kReceiverPause = 12;  // 0.64 ms. Zero would be the longest.

// `ours` is the GID to send from.
ibv_ah_attr PathTo(const VerbsSettings& settings, const PortState& port, const Gid& ours,
                   uint16_t lid, const Gid& theirs);
// Both ends need the same kind.
Status CheckGidKinds(const Gid& ours, const Gid& theirs);

// On RoCE the kernel looks for the peer's Ethernet address, for a second or more if it is gone.
// Other peers must not wait for that.
template <typename Function>
Status ResolveAside(std::future<int>& result, Function function) {
  try {
    const SignalsBlocked blocked;
    result = std::async(std::launch::async, std::move(function));
  } catch (const std::system_error& error) {
    return SystemFailure("cannot start a thread", error.code().value());
  }
  // Most end within this, which saves the loop a nap.
  result.wait_for(std::chrono::microseconds(200));
  return {};
}

// The two steps from INIT to RTS of a reliable connection. Returns an errno.
int MakeReady(ibv_qp* pair, ibv_qp_attr attributes);
// From RESET to INIT. `access` is left out if it is negative.
int StartPair(ibv_qp* pair, const VerbsSettings& settings, int access);

}  // namespace fenceline::internal
