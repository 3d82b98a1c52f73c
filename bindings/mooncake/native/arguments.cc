#include "bindings/mooncake/native/arguments.h"

#include <cstring>
#include <optional>
#include <string>
#include <string_view>

#include "bindings/python/native/interpreter.h"

namespace fenceline::mooncake {
namespace {

namespace py = pybind11;

std::optional<uint64_t> TryNumber(PyObject* object) {
  uint64_t number = UINT64_MAX;
  // __index__ may run any code, and so drop the list's reference.
  python::Interpret([&] {
    Py_INCREF(object);
    PyObject* index = PyNumber_Index(object);
    if (index != nullptr) number = PyLong_AsSize_t(index);
    Py_XDECREF(index);
    Py_DECREF(object);
  });
  if (number != UINT64_MAX || PyErr_Occurred() == nullptr) return number;
  if (PyErr_ExceptionMatches(PyExc_TypeError) == 0 &&
      PyErr_ExceptionMatches(PyExc_OverflowError) == 0) {
    throw py::error_already_set();
  }
  PyErr_Clear();
  return std::nullopt;
}

[[noreturn]] void NotANumber(const std::string& name) {
  throw py::type_error(name + " must be an integer from 0 to 2**64 - 1");
}

// Nothing for what is not such an array, or has a negative number. The slow way then says which.
std::optional<std::vector<uint64_t>> TryArray(const py::handle& object) {
  if (PyObject_CheckBuffer(object.ptr()) == 0) return std::nullopt;
  const python::View view(object, PyBUF_RECORDS_RO);
  const Py_buffer& array = view.buffer();
  const std::string_view format = array.format != nullptr ? array.format : "B";
  const bool is_signed = format == "l" || format == "q";
  if (array.ndim != 1 || array.itemsize != sizeof(uint64_t) ||
      !(is_signed || format == "L" || format == "Q")) {
    return std::nullopt;
  }
  std::vector<uint64_t> numbers(array.shape[0]);
  const Py_ssize_t stride = array.strides != nullptr ? array.strides[0] : array.itemsize;
  for (Py_ssize_t i = 0; i < array.shape[0]; ++i) {
    std::memcpy(&numbers[i], static_cast<const char*>(array.buf) + i * stride, sizeof(uint64_t));
    if (is_signed && numbers[i] > INT64_MAX) return std::nullopt;
  }
  return numbers;
}

}  // namespace

uint64_t ToNumber(const py::handle& object, const char* name) {
  const std::optional<uint64_t> number = TryNumber(object.ptr());
  if (!number) NotANumber(name);
  return *number;
}

std::vector<uint64_t> ToNumbers(const py::handle& object, const char* name) {
  if (std::optional<std::vector<uint64_t>> numbers = TryArray(object)) return std::move(*numbers);
  if (PyBytes_Check(object.ptr()) ||
      (Py_TYPE(object.ptr())->tp_iter == nullptr && PySequence_Check(object.ptr()) == 0)) {
    throw py::type_error(std::string(name) + " must be a list of integers");
  }
  PyObject* made = nullptr;
  python::Interpret([&] { made = PySequence_Fast(object.ptr(), name); });
  if (made == nullptr) throw py::error_already_set();
  const auto list = py::reinterpret_steal<py::object>(made);
  std::vector<uint64_t> numbers;
  numbers.reserve(PySequence_Fast_GET_SIZE(made));
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(made); ++i) {
    PyObject* item = PySequence_Fast_GET_ITEM(made, i);
    const uint64_t plain = PyLong_CheckExact(item) ? PyLong_AsSize_t(item) : UINT64_MAX;
    if (plain != UINT64_MAX) [[likely]] {
      numbers.push_back(plain);
      continue;
    }
    PyErr_Clear();
    const std::optional<uint64_t> number = TryNumber(item);
    if (!number) NotANumber(std::string(name) + "[" + std::to_string(i) + "]");
    numbers.push_back(*number);
  }
  return numbers;
}

}  // namespace fenceline::mooncake
