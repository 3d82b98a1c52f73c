#include "bindings/python/native/signal.h"

#include <sys/eventfd.h>

#include <system_error>

namespace fenceline::python {

Bell::Bell() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (descriptor_ >= 0) return;
  throw Error({Code::kUnavailable, "cannot make a descriptor to wake the event loop: " +
                                       std::generic_category().message(errno) +
                                       "; raise `ulimit -n`"});
}

void Bell::Ring(uint64_t key) {
  const std::scoped_lock lock(mutex_);
  if (rung_.empty()) eventfd_write(descriptor_, 1);
  rung_.push_back(key);
}

std::vector<uint64_t> Bell::rung() {
  const std::scoped_lock lock(mutex_);
  return rung_;
}

void Bell::Forget(size_t count) {
  const std::scoped_lock lock(mutex_);
  rung_.erase(rung_.begin(), rung_.begin() + std::min(count, rung_.size()));
  eventfd_t rings = 0;
  if (rung_.empty()) eventfd_read(descriptor_, &rings);
}

void Signal::Fire() {
  if (origin_.inherited()) return;
  {
    const std::scoped_lock lock(mutex_);
    ++count_;
    for (const auto& [key, bell] : watchers_) bell->Ring(key);
    watchers_.clear();
  }
  changed_.notify_all();
}

bool Signal::Block(uint64_t seen, Duration timeout) {
  std::unique_lock lock(mutex_);
  const auto fired = [&] { return count_ != seen; };
  if (timeout != kForever) return changed_.wait_for(lock, timeout, fired);
  changed_.wait(lock, fired);
  return true;
}

bool Signal::Wait(uint64_t seen, Duration timeout) {
  for (; count_ == seen && timeout > Duration::zero(); timeout -= kNap) {
    origin_.CheckNotInherited();
    CheckSignals();
    const WithoutGil released;
    Block(seen, std::min(timeout, kNap));
  }
  return count_ != seen;
}

void Signal::Watch(uint64_t seen, std::shared_ptr<Bell> bell, uint64_t key) {
  origin_.CheckNotInherited();
  const std::scoped_lock lock(mutex_);
  if (count_ != seen) {
    bell->Ring(key);
  } else {
    watchers_[key] = std::move(bell);
  }
}

void Signal::Unwatch(uint64_t key) {
  if (origin_.inherited()) return;
  const std::scoped_lock lock(mutex_);
  watchers_.erase(key);
}

}  // namespace fenceline::python
