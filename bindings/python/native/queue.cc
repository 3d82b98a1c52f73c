// Events are destroyed with the mutex released: that may call the engine, or retire a port.
#include "bindings/python/native/queue.h"

#include <algorithm>

namespace fenceline::python {

Port::~Port() { queue->Retire(key); }

bool Queue::Covers(const Scope& scope, const Event& event) {
  return event.port->from_peers && (!scope.key || scope.key == event.port->key) &&
         (!scope.topic || scope.topic == event.topic);
}

void Queue::Push(Event event) {
  constexpr size_t kLeastBytes = 1024;
  constexpr size_t kMostBytes = size_t{256} << 20;
  event.bytes = std::max(event.bytes, kLeastBytes);
  {
    const std::scoped_lock lock(mutex_);
    if (event.port->queued_bytes + event.bytes > kMostBytes) {
      if (!event.port->from_peers) ++dropped_;
      return;
    }
    event.port->queued_bytes += event.bytes;
    events_.push_back(std::make_shared<Event>(std::move(event)));
  }
  changed->Fire();
}

Queue::EventPtr Queue::Begin() {
  const std::scoped_lock lock(mutex_);
  if (running_on_ != std::thread::id()) return nullptr;
  if (current_ == nullptr) {
    const auto next = std::ranges::find_if(events_, [&](const EventPtr& event) {
      return !event->port->from_peers ||
             !(held_.contains(std::nullopt) || held_.contains(event->port->key));
    });
    if (next == events_.end()) return nullptr;
    current_ = std::move(*next);
    events_.erase(next);
    current_->port->queued_bytes -= current_->bytes;
  }
  running_on_ = std::this_thread::get_id();
  return current_;
}

void Queue::End(bool finished) {
  if (origin.inherited()) return;
  EventPtr ended;
  std::unique_lock lock(mutex_);
  if (finished) ended = std::move(current_);
  running_on_ = {};
  const auto due = std::exchange(afterwards_, {});
  lock.unlock();
  for (const auto& then : due) then();
}

void Queue::Hold(const Scope& scope) {
  const std::scoped_lock lock(mutex_);
  held_.insert(scope.key);
}

void Queue::Withdraw(const Scope& scope) {
  std::vector<EventPtr> withdrawn;
  const std::scoped_lock lock(mutex_);
  std::erase_if(events_, [&](const EventPtr& event) {
    if (!Covers(scope, *event)) return false;
    event->port->queued_bytes -= event->bytes;
    withdrawn.push_back(event);
    return true;
  });
  if (current_ != nullptr && running_on_ == std::thread::id() && Covers(scope, *current_))
    withdrawn.push_back(std::move(current_));
  if (!scope.topic) held_.erase(scope.key);
}

void Queue::AfterRunning(const Scope& scope, std::thread::id own, std::function<void()> then) {
  std::unique_lock lock(mutex_);
  if (running_on_ != std::thread::id() && running_on_ != own && Covers(scope, *current_)) {
    afterwards_.push_back(std::move(then));
    return;
  }
  lock.unlock();
  then();
}

SignalPtr Queue::AfterRunning(const Scope& scope) {
  auto ended = std::make_shared<Signal>();
  AfterRunning(scope, std::this_thread::get_id(), [ended] { ended->Fire(); });
  return ended;
}

void Queue::Retire(uint64_t key, bool fires) {
  if (origin.inherited()) return;
  {
    const std::scoped_lock lock(mutex_);
    retired_.push_back(key);
  }
  if (fires) changed->Fire();
}

std::optional<uint64_t> Queue::NextRetired() {
  if (origin.inherited()) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  if (retired_.empty()) return std::nullopt;
  const uint64_t key = retired_.front();
  retired_.pop_front();
  return key;
}

void Queue::Stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopped->Fire();
  }
  changed->Fire();
}

bool Queue::drained() {
  const std::scoped_lock lock(mutex_);
  return stopped->count() > 0 && events_.empty() && current_ == nullptr;
}

}  // namespace fenceline::python
