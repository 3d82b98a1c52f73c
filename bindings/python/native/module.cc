#include "bindings/python/native/native.h"

namespace fenceline::python {
namespace {

// fenceline.errors's classes by code. Raising one runs no Python, and works during finalization.
PyObject* error_classes = nullptr;
PyObject* crashed_class = nullptr;

// NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 chose the type.
void Translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    if (ExitingOnOtherThread()) return PyErr_SetNone(PyExc_SystemExit);
    if (RunningFor::IsDead()) return PyErr_SetNone(crashed_class);
    const std::string message = error.what();
    const auto text = py::reinterpret_steal<py::object>(
        PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "backslashreplace"));
    const Py_ssize_t code =
        std::clamp<Py_ssize_t>(static_cast<int>(error.code()), 1, PyTuple_Size(error_classes));
    PyErr_SetObject(PyTuple_GetItem(error_classes, code - 1), text.ptr());
  }
}

void DefineWaiting(py::module_& module) {
  py::class_<Wakeup, std::shared_ptr<Wakeup>>(module, "Wakeup")
      .def(py::init())
      .def("fileno", &Wakeup::descriptor)
      .def("notified", &Wakeup::notified)
      .def("forget", &Wakeup::Forget);
  py::class_<Signal, SignalPtr>(module, "Signal")
      .def(py::init())
      .def_property_readonly("count", &Signal::count)
      .def("fire", &Signal::Fire)
      .def("wait", [](Signal& self, uint64_t seen) { self.Wait(seen, kForever); })
      .def("watch", &Signal::Watch)
      .def("unwatch", &Signal::Unwatch);
  const py::class_<Port, PortPtr> port(module, "Port");
  py::class_<Once, std::shared_ptr<Once>>(module, "Once").def("__call__", &Once::Run);
  py::class_<Hub, std::shared_ptr<Hub>>(module, "Hub")
      .def(py::init(&Hub::Create))
      .def_readwrite("paused", &Hub::paused)
      .def_readwrite("on_error", &Hub::on_error)
      .def_readwrite("create_task", &Hub::create_task)
      .def_property_readonly("simulated", &Hub::simulated)
      .def_property_readonly("stopped", [](const Hub& self) { return self.queue()->stopped; })
      .def("port", &Hub::Keep)
      .def("serve", &Hub::Serve)
      .def("check_can_move", &Hub::CheckCanMove)
      .def("repeat", &Hub::Repeat)
      .def("wait", [](Hub& self, Signal& signal, uint64_t seen, std::optional<double> timeout) {
        return self.Wait(signal, seen, TimeoutOf(timeout));
      });
}

// Methods for Python's classes. Unlike one written in Python, no signal can stop them on entry.
void DefineClosing(py::module_& module) {
  const py::is_method method{py::none()};
  module.attr("close") = py::cpp_function(
      [](const py::handle& self) { Call(self.attr("_native").attr("close")); }, py::name("close"),
      method,
      "Cancels its work, and returns once the memory of that is safe. No callback follows.");
  module.attr("exit") = py::cpp_function(
      [](const py::handle& self, const py::args& /*exception*/) { Call(self.attr("close")); },
      py::name("__exit__"), method);
}

}  // namespace
}  // namespace fenceline::python

PYBIND11_MODULE(_native, module) {
  using namespace fenceline::python;
  module.attr("version") = FENCELINE_VERSION;
  error_classes =
      py::object(py::module_::import("fenceline.errors").attr("_BY_CODE")).release().ptr();
  crashed_class =
      py::object(py::module_::import("fenceline.errors").attr("_Crashed")).release().ptr();
  py::register_local_exception_translator(Translate);
  DefineWaiting(module);
  DefineClosing(module);
  DefineOperation(module);
  DefineEngine(module);
  DefineSim(module);
  DefineRpc(module);
  DefineTransfer(module);
  DefineMessaging(module);
  DefineStream(module);
  DefineCheckpoint(module);
  DefineToken(module);
  DefineDirectory(module);
}
