// What has arrived and waits for receive() or accept().
#pragma once

#include "bindings/python/native/native.h"

namespace fenceline::python {

class Inbox {
 public:
  // Each picks the Python function that makes the item. A listener's messages are its callers.
  enum class Kind : uint8_t { kEnd, kMessage, kGap, kDropped, kSubscription, kRefusal };

  // When much is waiting, the source is paused.
  template <typename Source>
  void Attach(const Shared<Source>& source) {
    Source* object = source->Use().object;
    const std::scoped_lock lock(mutex_);
    // This runs in a callback, which the source outlives and its Handle may be waiting for.
    pause_ = [object] { object->Pause(); };
    resume_ = [weak = std::weak_ptr(source)] {
      const Shared<Source> alive = weak.lock();
      if (alive == nullptr) return;
      if (const auto open = alive->TryToUse(); open.object != nullptr) open->Resume();
    };
  }

  template <typename... Values>
  void Add(size_t bytes, Kind kind, Values... values) {
    Add({kind, bytes, Pack(std::move(values)...)});
  }
  void Add(const messaging::Gap& gap);
  // Drops the oldest of what is beyond `count`.
  void Trim(size_t count);
  // It comes after all items, and from then on each time. Only the first call counts.
  void End(const Status& status);

  // The rest need the GIL.

  // None if it is empty. The item stays if making it raises anything but an `errors`.
  py::object Take(const py::tuple& makers, const py::handle& errors);
  // None until the end. Then the failure that Take() has not reported yet, if there is one.
  py::object UnreportedEnd();

  // Fires when it is worth trying again to take, or to send.
  const SignalPtr news = std::make_shared<Signal>();

 private:
  struct Item {
    Kind kind = Kind::kMessage;
    size_t bytes = 0;
    Later values;
    bool sent_may_be_lost = false;
  };
  static constexpr size_t kMostBytes = size_t{4} << 20;

  void Add(Item item);
  void Remove(const Item& item);

  const Origin origin_;
  std::mutex mutex_;
  std::deque<Item> items_;
  size_t bytes_ = 0;
  bool paused_ = false;
  std::function<void()> pause_;
  std::function<void()> resume_;
  std::optional<Status> end_;
  bool end_was_taken_ = false;
};

using InboxPtr = std::shared_ptr<Inbox>;

}  // namespace fenceline::python
