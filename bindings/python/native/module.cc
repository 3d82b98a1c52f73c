#include "bindings/python/native/native.h"

namespace fenceline::python {

void Queue::Stop() {
  const std::scoped_lock lock(mutex_);
  stopped_ = true;
  changed_.notify_all();
}

bool Queue::empty() {
  const std::scoped_lock lock(mutex_);
  return events_.empty();
}

py::object Queue::Take(double timeout) {
  if (timeout > 0 && empty()) {
    const WithoutGil released;
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, Seconds(timeout), [&] { return stopped_ || !events_.empty(); });
  }
  std::unique_lock lock(mutex_);
  if (events_.empty()) return stopped_ ? py::object(py::tuple()) : py::none();
  const Later event = std::move(events_.front());
  events_.pop_front();
  lock.unlock();
  return event();
}

namespace {

// NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 chose the type.
void Translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const py::object typed = py::module_::import("fenceline.errors")
                                 .attr("_error_of")(ToPython(Status(error.code(), error.what())));
    PyErr_SetObject(py::type::of(typed).ptr(), typed.ptr());
  }
}

}  // namespace

}  // namespace fenceline::python

PYBIND11_MODULE(_native, module) {
  using namespace fenceline::python;
  module.attr("version") = FENCELINE_VERSION;
  py::register_local_exception_translator(Translate);
  py::class_<Queue, std::shared_ptr<Queue>>(module, "Queue")
      .def(py::init())
      .def("stop", &Queue::Stop)
      .def("take", &Queue::Take);
  py::class_<Port>(module, "Port")
      .def(py::init<std::shared_ptr<Queue>, uint64_t>())
      .def_readonly("accepted", &Port::accepted);
  DefineEngine(module);
  DefineRpc(module);
  DefineTransfer(module);
  DefineMessaging(module);
}
