#include "bindings/python/native/hub.h"

namespace fenceline::python {

using namespace std::chrono_literals;

py::object Once::Run(const py::handle& callback, const py::args& arguments) {
  if (!called_) {
    CheckSignals();
    called_ = true;
    result_ = Call(callback, arguments);
  }
  if (!result_) throw Error({Code::kCancelled, "the callback was interrupted, as by Ctrl-C"});
  return result_;
}

void World::AfterStep() const {
  const RunningFor nobody(nullptr);
  if (!after_step.is_none()) Call(py::object(after_step));
}

bool RunningFor::IsDead() {
  return current_ != nullptr && current_->is_dead && current_->is_dead();
}

std::shared_ptr<Hub> Hub::Create(const std::shared_ptr<World>& world) {
  auto hub = std::make_shared<Hub>(world);
  if (world != nullptr) world->hubs.push_back(hub);
  return hub;
}

Hub::Hub(std::shared_ptr<World> world)
    : world_(std::move(world)),
      queue_(std::make_shared<Queue>(world_ ? world_->changed : std::make_shared<Signal>())) {}

PortPtr Hub::Keep(py::object object, bool from_peers) {
  kept_[++last_key_] = std::move(object);
  return std::make_shared<Port>(queue_, last_key_, from_peers);
}

// Dropping an object may release the GIL, and come here again.
void Hub::Release(std::optional<uint64_t> key) {
  while (const std::optional<uint64_t> retired = queue_->NextRetired()) {
    auto entry = kept_.extract(*retired);
    if (entry.empty()) continue;
    releasing_.insert(*retired);
    Drop(entry.mapped());
    releasing_.erase(*retired);
    released_.Fire();
  }
  // With a limit, as that other thread may be this one, further out.
  for (bool moves = key && !queue_->origin.inherited(); moves && releasing_.contains(*key);) {
    const uint64_t seen = released_.count();
    const WithoutGil unlocked;
    moves = released_.Block(seen, 1s);
  }
}

void Hub::ReleaseAll() {
  Drop(arguments_);
  for (auto& entry : std::exchange(kept_, {})) Drop(entry.second);
}

bool Hub::HandleNext() {
  const Queue::EventPtr event = queue_->Begin();
  if (event == nullptr) return false;
  py::object handler;
  try {
    if (begun_.lock() != event) {
      Drop(arguments_);
      arguments_ = py::make_tuple(std::make_shared<Once>()) + event->values();
      begun_ = event;
    }
    if (const auto found = kept_.find(event->port->key);
        found != kept_.end() && !(is_dead && is_dead())) {
      handler = found->second;
      const RunningFor running(this);
      Call(handler, arguments_);
    }
  } catch (const std::exception&) {
    if (simulated()) {
      queue_->End(false);
      throw;
    }
    // A handler logs what a callback raises, so this one had no memory to be called with.
    std::fputs("fenceline error: a callback could not be called\n", stderr);
  }
  queue_->End(true);
  Drop(arguments_);
  Drop(handler);
  if (simulated()) world_->AfterStep();
  return true;
}

void Hub::HandleAll(bool until_time_passes) {
  const Duration start = until_time_passes ? now() : Duration();
  do {
    Release();
    // What is left must not be taken for done.
    if (until_time_passes && now() != start) return queue_->changed->Fire();
  } while (!queue_->origin.inherited() && HandleNext());
  if (!queue_->origin.inherited() && queue_->drained()) ReleaseAll();
}

// A callback may start engines, and give any of them events.
uint64_t Hub::HandleWorld() {
  const Duration start = now();
  uint64_t seen = 0;
  do {
    seen = world_->changed->count();
    // NOLINTNEXTLINE(modernize-loop-convert)
    for (size_t i = 0; i < world_->hubs.size(); ++i) {
      if (const std::shared_ptr<Hub> hub = world_->hubs[i].lock()) hub->HandleAll(true);
    }
    world_->AfterStep();
  } while (world_->changed->count() != seen && now() == start);
  return seen;
}

void Hub::Serve() {
  server_ = std::this_thread::get_id();
  serves_an_engine = true;
  for (;;) {
    const uint64_t seen = queue_->changed->count();
    const bool last = stopped();
    HandleAll();
    if (last || queue_->origin.inherited()) break;
    const WithoutGil unlocked;
    queue_->changed->Block(seen, kForever);
  }
  served_.Fire();
}

void Hub::Finish(Duration timeout) {
  if (simulated()) {
    HandleAll();
  } else if (!queue_->origin.inherited() && server_ != std::this_thread::get_id()) {
    served_.Wait(0, timeout);
  }
}

Duration Hub::now() const {
  return simulated() ? world_->cluster.now() : std::chrono::steady_clock::now().time_since_epoch();
}

Duration Hub::Deadline(Duration timeout) const {
  const Duration start = now();
  return timeout > kForever - start ? kForever : start + timeout;
}

void Hub::CheckCanMove(bool endless) const {
  queue_->origin.CheckNotInherited();
  if (paused && endless && !stopped()) {
    throw Error(
        {Code::kUnavailable, "this engine is paused, so the wait would not end; resume it"});
  }
}

bool Hub::WaitUntil(Signal& signal, uint64_t seen, Duration deadline, bool ends_with_engine) {
  for (bool last = false;;) {
    const uint64_t news = simulated() ? HandleWorld() : 0;
    CheckNotExiting();
    if (signal.count() != seen) return true;
    if (last || (ends_with_engine && stopped())) return false;
    CheckCanMove(deadline == kForever);
    CheckSignals();
    const Duration left = std::max(deadline - now(), Duration::zero());
    last = left == Duration::zero();
    if (simulated()) {
      world_->cluster.RunUntil(
          [&] {
            // Callbacks come first, as a process's start is one.
            if (world_->changed->count() == news) world_->AfterStep();
            return signal.count() != seen || world_->changed->count() != news;
          },
          std::min<Duration>(left, 1s));
    } else if (!last) {
      const WithoutGil unlocked;
      signal.Block(seen, std::min(left, kNap));
    }
  }
}

bool Hub::Wait(Signal& signal, uint64_t seen, Duration timeout) {
  return WaitUntil(signal, seen, Deadline(timeout), false);
}

py::object Hub::Repeat(Signal& signal, const py::handle& attempt, std::optional<double> timeout,
                       const std::string& what) {
  queue_->origin.CheckNotInherited();
  const Duration deadline = Deadline(TimeoutOf(timeout));
  for (bool expired = false;; expired = now() >= deadline) {
    const uint64_t seen = signal.count();
    const bool closed = stopped();
    if (py::object result = Call(attempt); !result.is_none()) return result;
    if (closed) throw Error({Code::kClosed, "the engine is closed"});
    if (expired) {
      throw Error({Code::kTimeout, "there was no " + what + " within " +
                                       std::string(py::str("{:.4g} s").format(*timeout))});
    }
    WaitUntil(signal, seen, deadline, true);
  }
}

void Hub::WaitOut(Signal& signal) {
  if (queue_->origin.inherited()) return;
  if (simulated()) {
    // A paused engine answers nothing, and nobody else can resume it.
    if (!paused) world_->cluster.RunUntil([&] { return signal.count() > 0; }, 1h);
    return;
  }
  const WithoutGil unlocked;
  signal.Block(0, kForever);
}

}  // namespace fenceline::python
