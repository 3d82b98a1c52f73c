// Leaving and entering the interpreter, and the values that cross.
//
// No thread of ours runs Python or takes the GIL. So a busy interpreter holds up no heartbeat, and
// no two locks can be taken in opposite orders.
#pragma once

#include <fenceline/fenceline.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <functional>

namespace fenceline::python {

namespace py = pybind11;

// For calls of Python's C functions that may take the GIL. An interpreter that is finalizing ends a
// daemon thread there by unwinding it, which aborts in a destructor, and elsewhere would free
// objects without the GIL. Such a thread stops here instead, as it does itself from Python 3.14 on.
template <typename Body>
[[gnu::noinline]] void Interpret(const Body& body) {
  struct StopOnUnwind {
    ~StopOnUnwind() {
      if (!set) return;
      for (;;) pause();
    }
    bool set = true;
  } stop;
  body();
  stop.set = false;
}

class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    Interpret([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

inline constexpr py::call_guard<WithoutGil> kUnlocked;

inline py::object Call(const py::handle& function, const py::tuple& arguments = py::tuple()) {
  PyObject* result = nullptr;
  Interpret([&] { result = PyObject_Call(function.ptr(), arguments.ptr(), nullptr); });
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// For an object of the user's, whose end may run any code.
inline void Drop(py::object& object) {
  PyObject* last = object.release().ptr();
  Interpret([&] { Py_XDECREF(last); });
}

// Throws what a signal's handler raises.
inline void CheckSignals() {
  int result = 0;
  Interpret([&] { result = PyErr_CheckSignals(); });
  if (result != 0) throw py::error_already_set();
}

// Another thread has begun to close the engines for the interpreter's exit. An Error then reaches
// this one as SystemExit, which ends it in silence: writing a traceback that late can abort.
// An engine's own thread is waited for, so this is never true there.
bool ExitingOnOtherThread();
inline thread_local bool serves_an_engine = false;
inline void CheckNotExiting() {
  if (ExitingOnOtherThread()) throw Error({Code::kClosed, "the interpreter is exiting"});
}

// Keeps an object's bytes in place. It is made and destroyed with the GIL.
class View {
 public:
  explicit View(const py::handle& object, int order = PyBUF_C_CONTIGUOUS) {
    if (PyObject_GetBuffer(object.ptr(), &buffer_, order) != 0) throw py::error_already_set();
  }
  View(const View&) = delete;
  View& operator=(const View&) = delete;
  ~View() {
    Interpret([&] { PyBuffer_Release(&buffer_); });
  }

  Bytes bytes() const { return {buffer_.buf, static_cast<size_t>(buffer_.len)}; }
  const Py_buffer& buffer() const { return buffer_; }

 private:
  Py_buffer buffer_{};
};

inline void Check(const Status& status) {
  if (!status.ok()) throw Error(status);
}

inline Duration Seconds(double seconds) {
  if (!(seconds >= 0))
    throw Error({Code::kInvalidArgument, "a time is negative or not a number; give seconds"});
  return seconds > 9e9 ? kForever : Duration(static_cast<int64_t>(seconds * 1e9));
}

// Text need not be UTF-8, so all of it goes as bytes.
inline py::object ToPython(const std::string& bytes) { return py::bytes(bytes); }
inline py::object ToPython(const Status& status) {
  return py::make_tuple(static_cast<int>(status.code()), py::bytes(status.message()),
                        static_cast<int>(status.outcome()));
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

// After a fork, a thread that the child lacks may hold any mutex of an inherited object.
class Origin {
 public:
  bool inherited() const { return getpid() != process_; }
  void CheckNotInherited() const {
    if (inherited())
      throw Error({Code::kClosed, "this engine belongs to the parent process; open one here"});
  }

 private:
  pid_t process_ = getpid();
};

}  // namespace fenceline::python
