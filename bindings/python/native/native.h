// What the parts of fenceline._native share.
//
// No thread of ours runs Python or takes the GIL. Callbacks put plain values into a Queue, and
// Python takes them out. So a busy interpreter holds up no heartbeat, and no two locks can be taken
// in opposite orders.
#pragma once

#include <fenceline/fenceline.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <tuple>

namespace fenceline::python {

namespace py = pybind11;
using WithoutGil = py::gil_scoped_release;

inline void Check(const Status& status) {
  if (!status.ok()) throw Error(status);
}

// False for back-pressure.
inline bool Taken(const Status& status) {
  if (status.code() != Code::kBusy) Check(status);
  return status.ok();
}

inline Duration Seconds(double seconds) {
  if (!(seconds >= 0))
    throw Error({Code::kInvalidArgument, "a time is negative or not a number; give seconds"});
  return seconds > 9e9 ? kForever : Duration(static_cast<int64_t>(seconds * 1e9));
}

// Text need not be UTF-8, so all of it goes as bytes.
inline py::object ToPython(const std::string& bytes) { return py::bytes(bytes); }
inline py::object ToPython(const Status& status) {
  return py::make_tuple(static_cast<int>(status.code()), py::bytes(status.message()));
}
template <typename Value>
py::object ToPython(const Value& value) {
  if constexpr (std::is_enum_v<Value>) {
    return py::int_(static_cast<int>(value));
  } else {
    return py::cast(value);
  }
}

// Values that become a tuple once the GIL is held.
using Later = std::function<py::tuple()>;

template <typename... Values>
Later Pack(Values... values) {
  return [... values = std::move(values)] { return py::make_tuple(ToPython(values)...); };
}

class Queue {
 public:
  template <typename... Values>
  void Push(uint64_t id, Values... values) {
    Later event = Pack(id, std::move(values)...);
    const std::scoped_lock lock(mutex_);
    if (stopped_) return;
    events_.push_back(std::move(event));
    changed_.notify_all();
  }

  // What is in it can still be taken.
  void Stop();
  bool empty();
  // None after the timeout, and () once it is stopped and empty.
  py::object Take(double timeout);

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Later> events_;
  bool stopped_ = false;
};

// Where one object's events go.
struct Port {
  template <typename... Values>
  void operator()(Values... values) const {
    queue->Push(id, std::move(values)...);
  }

  std::shared_ptr<Queue> queue;
  uint64_t id = 0;
  // The work's number. It is not returned, because a signal's exception can lose a result.
  std::optional<uint64_t> accepted = {};
};

// Keeps an object's bytes in place. It is made and destroyed with the GIL.
class View {
 public:
  explicit View(const py::handle& object, int order = PyBUF_C_CONTIGUOUS) {
    if (PyObject_GetBuffer(object.ptr(), &buffer_, order) != 0) throw py::error_already_set();
  }
  View(const View&) = delete;
  View& operator=(const View&) = delete;
  ~View() { PyBuffer_Release(&buffer_); }

  Bytes bytes() const { return {buffer_.buf, static_cast<size_t>(buffer_.len)}; }
  const Py_buffer& buffer() const { return buffer_; }

 private:
  Py_buffer buffer_{};
};

// An object that one thread may close while others use it. Close() and Use() are for without the
// GIL.
template <typename T>
class Handle {
 public:
  explicit Handle(T object) : object_(std::move(object)) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    if (PyGILState_Check() == 0) return;
    const WithoutGil released;
    Close();
  }

  void Close() {
    // After a fork, a thread that the child lacks may hold the mutex.
    std::unique_lock lock(mutex_, std::defer_lock);
    if (getpid() == process_) lock.lock();
    object_.reset();
  }

  // Keeps it open. No user blocks for long.
  struct Used {
    T* operator->() const { return object; }
    T& operator*() const { return *object; }

    std::shared_lock<std::shared_mutex> lock;
    T* object = nullptr;
  };

  Used TryToUse() {
    std::shared_lock lock(mutex_);
    return {std::move(lock), object_ ? &*object_ : nullptr};
  }

  Used Use() {
    Used used = TryToUse();
    if (used.object == nullptr)
      throw Error({Code::kClosed, "an object that this needs is closed; make a new one"});
    return used;
  }

 private:
  const pid_t process_ = getpid();
  std::shared_mutex mutex_;
  std::optional<T> object_;
};

template <typename T>
using Shared = std::shared_ptr<Handle<T>>;

template <typename T>
Shared<T> Share(Result<T> made) {
  return std::make_shared<Handle<T>>(std::move(made).value());
}

template <typename T>
auto Class(py::module_& module, const char* name) {
  return py::class_<Handle<T>, Shared<T>>(module, name)
      .def("close", &Handle<T>::Close, py::call_guard<WithoutGil>());
}

inline constexpr py::call_guard<WithoutGil> kUnlocked;

// The view outlives the registration.
struct Pinned {
  std::unique_ptr<View> view;
  Shared<Memory> memory;
};

void DefineEngine(py::module_& module);
void DefineRpc(py::module_& module);
void DefineTransfer(py::module_& module);
void DefineMessaging(py::module_& module);

}  // namespace fenceline::python
