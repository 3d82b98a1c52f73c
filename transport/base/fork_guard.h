// Keeps descriptors from children. Close-on-exec does nothing for a child that only forks, which
// would hold its dead parent's connections, ports and locks open.
#pragma once

namespace fenceline::internal {

// No thread forks while one exists, so a descriptor can be opened and listed, or struck off and
// closed, in one step. There is one at a time: do nothing under it that waits, or that makes
// another. It leaves errno alone.
class ForkGuard {
 public:
  ForkGuard();
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard();

  // In a forked child the number stands for /dev/null, so that closing it there harms nothing. A
  // negative one is ignored.
  void Withhold(int fd) const;
  // Call it before the descriptor is closed. One that is not withheld is ignored.
  void Forget(int fd) const;
};

}  // namespace fenceline::internal
