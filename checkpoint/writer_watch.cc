#include "checkpoint/writer_watch.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/inotify.h>
#include <sys/vfs.h>

#include <cerrno>
#include <csignal>
#include <string>

namespace fenceline::internal::checkpoint {
namespace {

// Reading a smaller file again costs less than watching it.
constexpr uint64_t kWatchFromBytes = uint64_t{64} << 10;
// All programs of a user share one quota, which may be as low as twice this.
constexpr size_t kMaxWatches = 4096;

// These map the file of another file system, which outlives the one that leases and events are of.
bool HidesMappings(int file) {
  struct statfs system{};
  return fstatfs(file, &system) != 0 || system.f_type == OVERLAYFS_SUPER_MAGIC ||
         system.f_type == FUSE_SUPER_MAGIC;
}

// It is also refused for another's file, and where there are no leases. It is given up at once, as
// it would hold up a writer. One that comes in that moment is announced with a signal, and SIGIO
// would kill us, whereas SIGURG is ignored.
bool CanLease(int file) {
  return fcntl(file, F_SETSIG, SIGURG) == 0 && fcntl(file, F_SETLEASE, F_RDLCK) == 0 &&
         fcntl(file, F_SETLEASE, F_UNLCK) == 0;
}

}  // namespace

int WriterWatch::Watch(int file, uint64_t size) {
  if (size < kWatchFromBytes || watches_ == kMaxWatches || HidesMappings(file)) return kUnwatched;
  if (watches_++ == 0) events_ = Descriptor(inotify_init1(IN_NONBLOCK | IN_CLOEXEC));
  return inotify_add_watch(events_.get(), ("/proc/self/fd/" + std::to_string(file)).c_str(),
                           IN_MODIFY | IN_CLOSE_WRITE | IN_ONESHOT);
}

// In this order, as the kernel reports a close before it stops counting the writer.
bool WriterWatch::MayHaveHadWriter(int file, int watch) {
  if (watch == kUnwatched || !CanLease(file)) return true;
  ReadEvents();
  return lost_events_ || fired_.contains(watch);
}

// The events of a file have no name, and so are all of one size.
void WriterWatch::ReadEvents() {
  inotify_event event{};
  while (read(events_.get(), &event, sizeof event) > 0) {
    fired_.insert(event.wd);
    lost_events_ = lost_events_ || (event.mask & IN_Q_OVERFLOW) != 0;
  }
  lost_events_ = lost_events_ || errno != EAGAIN;
}

}  // namespace fenceline::internal::checkpoint
