#include "bindings/python/native/signal.h"

#include <sys/eventfd.h>

#include <system_error>

namespace fenceline::python {

Wakeup::Wakeup() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (descriptor_ >= 0) return;
  throw Error({Code::kUnavailable, "cannot make a descriptor to wake the event loop: " +
                                       std::generic_category().message(errno) +
                                       "; raise `ulimit -n`"});
}

void Wakeup::Notify(uint64_t key) {
  const std::scoped_lock lock(mutex_);
  if (notified_.empty()) eventfd_write(descriptor_, 1);
  notified_.push_back(key);
}

std::vector<uint64_t> Wakeup::notified() {
  const std::scoped_lock lock(mutex_);
  return notified_;
}

void Wakeup::Forget(size_t count) {
  const std::scoped_lock lock(mutex_);
  notified_.erase(notified_.begin(), notified_.begin() + std::min(count, notified_.size()));
  eventfd_t rings = 0;
  if (notified_.empty()) eventfd_read(descriptor_, &rings);
}

void Signal::Fire() {
  if (origin_.inherited()) return;
  {
    const std::scoped_lock lock(mutex_);
    ++count_;
    for (const auto& [key, wakeup] : watchers_) wakeup->Notify(key);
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

void Signal::Watch(uint64_t seen, std::shared_ptr<Wakeup> wakeup, uint64_t key) {
  origin_.CheckNotInherited();
  const std::scoped_lock lock(mutex_);
  if (count_ != seen) {
    wakeup->Notify(key);
  } else {
    watchers_[key] = std::move(wakeup);
  }
}

void Signal::Unwatch(uint64_t key) {
  if (origin_.inherited()) return;
  const std::scoped_lock lock(mutex_);
  watchers_.erase(key);
}

}  // namespace fenceline::python
