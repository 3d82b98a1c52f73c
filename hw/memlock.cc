#include "hw/memlock.h"

#include <fmt/core.h>
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdint>

#include "transport/base/text.h"

namespace fenceline::internal {

// The root of a rootless container has the capability, but it counts only in the first user
// namespace, whose inode has a fixed number.
bool MayLockAnyAmount() {
  constexpr ino_t kFirstUserNamespace = 0xeffffffd;
  struct stat space{};
  if (stat("/proc/self/ns/user", &space) == 0 && space.st_ino != kFirstUserNamespace) return false;
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3, .pid = 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  return syscall(SYS_capget, &header, sets.data()) == 0 &&
         (sets[0].effective & (1U << CAP_IPC_LOCK)) != 0;
}

size_t LockedMemoryLimit() {
  rlimit limit{};
  const bool limited = getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  return limited && !MayLockAnyAmount() ? limit.rlim_cur : SIZE_MAX;
}

std::string MemlockWarning(size_t wanted) {
  const size_t limit = LockedMemoryLimit();
  if (limit >= wanted) return {};
  return fmt::format("only {} of memory may be locked; {}", FormatSize(limit), kMemlockRemedy);
}

}  // namespace fenceline::internal
