// One engine's callbacks, on their way from its loop to Python. Nothing here needs the GIL.
#pragma once

#include <deque>
#include <set>
#include <thread>

#include "bindings/python/native/signal.h"

namespace fenceline::python {

class Queue;

// Where the events for one Python function go. The function is kept for as long as this is.
struct Port {
  Port(std::shared_ptr<Queue> queue, uint64_t key, bool from_peers)
      : queue(std::move(queue)), key(key), from_peers(from_peers) {}
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  ~Port();

  const std::shared_ptr<Queue> queue;
  const uint64_t key;
  // Requests, notifications and callers. One that is dropped tells its peer so.
  const bool from_peers;
  size_t queued_bytes = 0;  // Guarded by the queue.
};

using PortPtr = std::shared_ptr<Port>;

// Some of the events from peers: all, those of one port, or those of that with one topic.
struct Scope {
  std::optional<uint64_t> key = {};
  std::optional<std::string> topic = {};
};

class Queue {
 public:
  struct Event {
    PortPtr port;
    Later values;
    size_t bytes = 0;
    std::string topic = {};
  };
  using EventPtr = std::shared_ptr<const Event>;

  // `changed` fires when there is something to begin or to release.
  explicit Queue(SignalPtr changed) : changed(std::move(changed)) {}

  // A port has room for 256 MiB, and an event counts as at least 1 KiB. Beyond that it is dropped.
  void Push(Event event);
  // Of logs and engine events, which have no peer to tell.
  uint64_t dropped() const { return dropped_; }

  // One runs at a time. One that ends unfinished is the next to begin.
  EventPtr Begin();
  void End(bool finished);

  // Keeps them from beginning, until they are withdrawn. Not for a topic.
  void Hold(const Scope& scope);
  // Drops those that have not begun.
  void Withdraw(const Scope& scope);
  // Calls `then` at once, or when the running one has ended, unless that runs on thread `own`.
  void AfterRunning(const Scope& scope, std::thread::id own, std::function<void()> then);
  SignalPtr AfterRunning(const Scope& scope);

  // Python may let go of what it keeps under `key`.
  void Retire(uint64_t key, bool fires = true);
  std::optional<uint64_t> NextRetired();

  // The engine has closed.
  void Stop();
  bool drained();

  const Origin origin;
  const SignalPtr changed;
  const SignalPtr stopped = std::make_shared<Signal>();

 private:
  static bool Covers(const Scope& scope, const Event& event);

  std::mutex mutex_;
  std::deque<EventPtr> events_;
  EventPtr current_;
  std::thread::id running_on_;
  std::vector<std::function<void()>> afterwards_;
  std::set<std::optional<uint64_t>> held_;
  std::deque<uint64_t> retired_;
  std::atomic<uint64_t> dropped_ = 0;
};

template <typename... Values>
void Post(const PortPtr& port, Values... values) {
  port->queue->Push({port, Pack(std::move(values)...)});
}

}  // namespace fenceline::python
