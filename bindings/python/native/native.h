// What the parts of fenceline._native share: handles for the library's objects.
#pragma once

#include <list>
#include <shared_mutex>

#include "bindings/python/native/hub.h"

namespace fenceline::python {

// What goes with closing an object. Each may be empty.
struct Ending {
  // Without the GIL. The second runs once, when the object is gone.
  std::function<void()> before = {};
  std::function<void()> after = {};
  // With the GIL, and not in a destructor, which may run while its thread holds any lock.
  std::function<void()> wait = {};
};

// The callbacks that peers cause through one object. None begins once that has closed.
class Callbacks {
 public:
  Callbacks(std::shared_ptr<Queue> queue, Scope scope)
      : queue_(std::move(queue)), scope_(std::move(scope)) {}

  // Gives one that is running a moment to answer its peer. Only a moment, because it may be waiting
  // for the very close.
  void FinishRunning() {
    if (withdrawn_) return;
    if (!scope_.topic) queue_->Hold(scope_);
    queue_->AfterRunning(scope_)->Block(0, std::chrono::seconds(1));
  }

  // Only the first call counts, because another exposure may take the name.
  void Withdraw() {
    if (withdrawn_.exchange(true)) return;
    queue_->Withdraw(scope_);
    if (scope_.key && !scope_.topic) queue_->Retire(*scope_.key);
  }

  void AfterRunning(std::thread::id own, std::function<void()> then) {
    queue_->AfterRunning(scope_, own, std::move(then));
  }
  void Wait() { queue_->AfterRunning(scope_)->Wait(0, kForever); }

 private:
  const std::shared_ptr<Queue> queue_;
  const Scope scope_;
  std::atomic<bool> withdrawn_ = false;
};

using CallbacksPtr = std::shared_ptr<Callbacks>;

inline CallbacksPtr CallbacksOf(const PortPtr& port, std::optional<std::string> topic = {}) {
  if (port == nullptr) return nullptr;
  return std::make_shared<Callbacks>(port->queue, Scope{port->key, std::move(topic)});
}

inline Ending EndingOf(const CallbacksPtr& callbacks) {
  if (callbacks == nullptr) return {};
  return {.before = [callbacks] { callbacks->FinishRunning(); },
          .after = [callbacks] { callbacks->Withdraw(); },
          .wait = [callbacks] { callbacks->Wait(); }};
}

Ending EndingOfEngine(const std::shared_ptr<Hub>& hub, std::function<void()> also = {});

// An object that one thread may close while others use it. All but Close() is for without the GIL.
template <typename T>
class Handle {
 public:
  Handle(T object, Ending ending) : ending_(std::move(ending)), object_(std::move(object)) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    if (!object_) return;
    std::optional<WithoutGil> released;
    if (PyGILState_Check() != 0) released.emplace();
    Destroy();
  }

  void Close() {
    {
      const WithoutGil released;
      Destroy();
    }
    if (ending_.wait && !origin_.inherited()) ending_.wait();
  }

  void Destroy() {
    if (origin_.inherited()) return object_.reset();
    closing_ = true;
    if (ending_.before) ending_.before();
    const std::scoped_lock lock(mutex_);
    if (!object_) return;
    object_.reset();
    if (ending_.after) ending_.after();
  }

  bool closing() const { return closing_; }

  // Keeps it open. A user that blocks for long gives up once it is closing().
  struct Used {
    T* operator->() const { return object; }
    T& operator*() const { return *object; }

    std::shared_lock<std::shared_mutex> lock;
    T* object = nullptr;
  };

  Used TryToUse() {
    if (origin_.inherited()) return {};
    std::shared_lock lock(mutex_);
    return {std::move(lock), object_ ? &*object_ : nullptr};
  }

  Used Use() {
    Used used = TryToUse();
    if (used.object != nullptr) return used;
    origin_.CheckNotInherited();
    throw Error({Code::kClosed, "an object that this needs is closed; make a new one"});
  }

 private:
  const Origin origin_;
  const Ending ending_;
  std::atomic<bool> closing_ = false;
  std::shared_mutex mutex_;
  std::optional<T> object_;
};

template <typename T>
using Shared = std::shared_ptr<Handle<T>>;

template <typename T>
Shared<T> Share(Result<T> made, Ending ending = {}) {
  return std::make_shared<Handle<T>>(std::move(made).value(), std::move(ending));
}

template <typename T>
auto Class(py::module_& module, const char* name) {
  return py::class_<Handle<T>, Shared<T>>(module, name).def("close", &Handle<T>::Close);
}

// It does not keep the handle alive.
template <typename T, typename Id>
std::function<bool()> CancellerOf(const Shared<T>& handle, Id id) {
  return [weak = std::weak_ptr(handle), id] {
    const Shared<T> alive = weak.lock();
    if (alive == nullptr) return false;
    const auto open = alive->TryToUse();
    return open.object != nullptr && open->Cancel(id);
  };
}

// Registered memory. Closing it takes back its exposures, and so ends their notifications.
struct Pinned {
  class Exposures {
   public:
    void Add(const CallbacksPtr& callbacks);
    void ForEach(void (Callbacks::*step)());

   private:
    std::mutex mutex_;
    std::vector<std::weak_ptr<Callbacks>> list_;
  };

  Pinned() = default;
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;
  ~Pinned();
  // Lets go of the user's objects, once the memory has closed.
  void Release();

  std::list<View> views;
  std::vector<py::object> owners;
  std::shared_ptr<Exposures> exposures = std::make_shared<Exposures>();
  Shared<Memory> memory;
};

void DefineOperation(py::module_& module);
void DefineEngine(py::module_& module);
void DefineMemory(py::module_& module);
void DefineSim(py::module_& module);
void DefineRpc(py::module_& module);
void DefineTransfer(py::module_& module);
void DefineMessaging(py::module_& module);
void DefineStream(py::module_& module);
void DefineCheckpoint(py::module_& module);
void DefineToken(py::module_& module);
void DefineDirectory(py::module_& module);

}  // namespace fenceline::python
