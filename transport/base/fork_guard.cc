#include "transport/base/fork_guard.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <vector>

namespace fenceline::internal {
namespace {

struct Withheld {
  std::mutex mutex;
  std::vector<bool> by_number;
};

void ReplaceWithNull(const std::vector<bool>& by_number) {
  // The limit may have been lowered below a number since that was opened.
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit highest{.rlim_cur = limit.rlim_max, .rlim_max = limit.rlim_max};
  const bool raised = limit.rlim_cur < by_number.size() && setrlimit(RLIMIT_NOFILE, &highest) == 0;
  int null = -1;
  for (int fd = 0; fd < static_cast<int>(by_number.size()); ++fd) {
    if (!by_number[fd]) continue;
    if (null >= 0) {
      if (dup3(null, fd, O_CLOEXEC) < 0) close(fd);
      continue;
    }
    // Closed first, which makes room in a process that is at its limit.
    close(fd);
    const int opened = open("/dev/null", O_RDWR | O_CLOEXEC);
    if (opened == fd || (opened >= 0 && dup3(opened, fd, O_CLOEXEC) == fd)) null = fd;
    if (opened >= 0 && opened != fd) close(opened);
  }
  if (raised) setrlimit(RLIMIT_NOFILE, &limit);
}

// Never destroyed, as engines may close during exit.
Withheld& List() noexcept {
  static Withheld* const list = [] {
    pthread_atfork([] { List().mutex.lock(); }, [] { List().mutex.unlock(); },
                   [] {
                     const int error = errno;
                     ReplaceWithNull(List().by_number);
                     // The child may close the numbers, and use them for what its own child needs.
                     List().by_number.clear();
                     List().mutex.unlock();
                     errno = error;
                   });
    return new Withheld;  // NOLINT(bugprone-unhandled-exception-at-new)
  }();
  return *list;
}

// The handler that is registered first runs last before a fork, so a guard may be made under the
// locks that other handlers take.
[[maybe_unused]] const Withheld& kRegisteredAtLoad = List();

}  // namespace

ForkGuard::ForkGuard() { List().mutex.lock(); }

ForkGuard::~ForkGuard() { List().mutex.unlock(); }

// NOLINTBEGIN(readability-convert-member-functions-to-static): they need the guard.
void ForkGuard::Withhold(int fd) const {
  if (fd < 0) return;
  std::vector<bool>& by_number = List().by_number;
  const int error = errno;
  if (by_number.size() <= static_cast<size_t>(fd)) by_number.resize(static_cast<size_t>(fd) + 1);
  by_number[fd] = true;
  errno = error;
}

void ForkGuard::Forget(int fd) const {
  std::vector<bool>& by_number = List().by_number;
  if (fd >= 0 && static_cast<size_t>(fd) < by_number.size()) by_number[fd] = false;
}
// NOLINTEND(readability-convert-member-functions-to-static)

}  // namespace fenceline::internal
