#include "transport/core/system_host.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <vector>

#include "transport/base/descriptor.h"
#include "transport/base/errors.h"
#include "transport/base/random.h"

namespace fenceline::internal {
namespace {

Descriptor NewEventCounter() { return Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)); }

class SystemHost final : public Host {
 public:
  explicit SystemHost(Descriptor wake) : wake_(std::move(wake)) {}

  TimePoint Now() override { return std::chrono::steady_clock::now(); }
  uint64_t Random() override { return SystemRandom(); }
  bool has_virtual_time() const override { return false; }

  // Not through an epoll set of our own: one that holds a provider's set taxes each of its packets,
  // also while we spin.
  void Sleep(Duration timeout, std::span<const int> descriptors) override {
    polled_.assign(1, {.fd = wake_.get(), .events = POLLIN, .revents = 0});
    for (const int fd : descriptors) polled_.push_back({.fd = fd, .events = POLLIN, .revents = 0});
    const auto seconds = std::chrono::floor<std::chrono::seconds>(timeout);
    const timespec limit{.tv_sec = seconds.count(), .tv_nsec = (timeout - seconds).count()};
    ppoll(polled_.data(), polled_.size(), timeout == Duration::max() ? nullptr : &limit, nullptr);
    if (polled_.front().revents != 0) Forget(wake_);
  }

  void Wake() override {
    const int saved = errno;  // A signal handler must leave it as it was.
    eventfd_write(wake_.get(), 1);
    if (watching_) eventfd_write(watch_wake_.get(), 1);
    errno = saved;
  }

  Result<int> Watch(std::span<const int> descriptors) override {
    if (!watching_) {
      epoll_ = Descriptor(epoll_create1(EPOLL_CLOEXEC));
      if (epoll_) watch_wake_ = NewEventCounter();
      if (!watch_wake_) return SystemFailure("cannot create the engine's descriptor", errno);
      Add(watch_wake_.get());
      watching_ = true;
    }
    Forget(watch_wake_);
    for (const int fd : watched_) {
      if (std::ranges::count(descriptors, fd) == 0) {
        epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
      }
    }
    // All of them, every time: a number that we know may have been closed and given out again.
    for (const int fd : descriptors) Add(fd);
    watched_.assign(descriptors.begin(), descriptors.end());
    return epoll_.get();
  }

 private:
  void Add(int fd) {
    epoll_event event{.events = EPOLLIN, .data = {}};
    epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event);
  }

  static void Forget(const Descriptor& wakes) {
    eventfd_t count = 0;
    eventfd_read(wakes.get(), &count);
  }

  Descriptor wake_;
  // Its own, because a thread in Sleep() and one in the user's loop would clear each other's wakes.
  Descriptor watch_wake_;
  std::atomic<bool> watching_ = false;
  Descriptor epoll_;
  std::vector<pollfd> polled_;
  std::vector<int> watched_;
};

}  // namespace

Result<std::unique_ptr<Host>> MakeSystemHost() {
  Descriptor wake = NewEventCounter();
  if (!wake) return SystemFailure("cannot create an eventfd", errno);
  return {std::make_unique<SystemHost>(std::move(wake))};
}

}  // namespace fenceline::internal
