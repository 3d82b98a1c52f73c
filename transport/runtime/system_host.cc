#include "transport/runtime/system_host.h"

#include <linux/mempolicy.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <vector>

#include "transport/base/descriptor.h"
#include "transport/base/errors.h"
#include "transport/base/random.h"

namespace fenceline::internal {
namespace {

Descriptor NewEventCounter() {
  return Descriptor::Uninherited([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
}

class SystemHost final : public Host {
 public:
  explicit SystemHost(Descriptor wake) : wake_(std::move(wake)) {}

  TimePoint Now() override { return std::chrono::steady_clock::now(); }
  uint64_t Random() override { return SystemRandom(); }
  int NumaNodeOf(void* address) override {
    int node = -1;
    syscall(SYS_get_mempolicy, &node, nullptr, 0, address, MPOL_F_NODE | MPOL_F_ADDR);
    return node;
  }
  bool has_virtual_time() const override { return false; }

  // Not through an epoll set of our own: one that holds a provider's set taxes each of its packets,
  // also while we spin.
  void Sleep(Duration timeout, const Waits& descriptors) override {
    polled_.assign(1, Readable(wake_.get()));
    polled_.insert(polled_.end(), descriptors.begin(), descriptors.end());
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

  Result<int> Watch(const Waits& descriptors) override {
    if (!watching_) {
      epoll_ = Descriptor::Uninherited([] { return epoll_create1(EPOLL_CLOEXEC); });
      if (epoll_) watch_wake_ = NewEventCounter();
      if (!watch_wake_) return SystemFailure("cannot create the engine's descriptor", errno);
      Add(Readable(watch_wake_.get()));
      watching_ = true;
    }
    Forget(watch_wake_);
    for (const pollfd& old : watched_) {
      const auto same = [&](const pollfd& wait) {
        return wait.fd == old.fd && wait.events == old.events;
      };
      if (std::ranges::none_of(descriptors, same)) {
        epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, old.fd, nullptr);
      }
    }
    // All of them, every time: a number that we know may have been closed and given out again.
    for (const pollfd& wait : descriptors) Add(wait);
    watched_ = descriptors;
    return epoll_.get();
  }

 private:
  void Add(const pollfd& wait) {
    static_assert(POLLIN == EPOLLIN && POLLOUT == EPOLLOUT);
    epoll_event event{.events = static_cast<uint32_t>(wait.events), .data = {}};
    epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, wait.fd, &event);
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
  Waits polled_;
  Waits watched_;
};

}  // namespace

Result<std::unique_ptr<Host>> MakeSystemHost() {
  Descriptor wake = NewEventCounter();
  if (!wake) return SystemFailure("cannot create an eventfd", errno);
  return {std::make_unique<SystemHost>(std::move(wake))};
}

}  // namespace fenceline::internal
