#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <utility>

#include "transport/base/fork_guard.h"

namespace fenceline::internal {

// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept
      : fd_(std::exchange(other.fd_, -1)), withheld_(std::exchange(other.withheld_, false)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(withheld_, other.withheld_);
    return *this;
  }
  ~Descriptor() {
    if (withheld_) {
      const ForkGuard guard;
      guard.Forget(fd_);
      close(fd_);
    } else if (fd_ >= 0) {
      close(fd_);
    }
  }

  // One that a forked child does not keep. `open` runs under a ForkGuard. It returns a descriptor
  // that closes on exec, or -1 with errno set, which is then still set.
  template <typename Open>
  static Descriptor Uninherited(Open open) {
    const ForkGuard guard;
    return {guard, open()};
  }
  // The same for an `open` that returns an array of two.
  template <typename Open>
  static std::pair<Descriptor, Descriptor> UninheritedPair(Open open) {
    const ForkGuard guard;
    const auto [first, second] = open();
    return {Descriptor(guard, first), Descriptor(guard, second)};
  }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  Descriptor(const ForkGuard& guard, int fd) : fd_(fd), withheld_(fd >= 0) { guard.Withhold(fd); }

  int fd_ = -1;
  bool withheld_ = false;
};

}  // namespace fenceline::internal
