// The limit on locked memory, which every registration with a NIC counts against.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace fenceline::internal {

// Whether the kernel exempts this process from RLIMIT_MEMLOCK.
bool MayLockAnyAmount();
// Unlimited is SIZE_MAX.
size_t LockedMemoryLimit();
inline constexpr std::string_view kMemlockRemedy =
    "raise it with `ulimit -l unlimited`, LimitMEMLOCK=infinity in systemd, or --ulimit memlock=-1 "
    "in Docker";

// For each NIC. Below this, default lanes of slot RPC do not fit.
inline constexpr size_t kComfortableMemlock = size_t{64} << 20;
// The limit and its remedy, or nothing if `wanted` bytes fit.
std::string MemlockWarning(size_t wanted = kComfortableMemlock);

}  // namespace fenceline::internal
