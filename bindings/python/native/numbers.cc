#include "bindings/python/native/numbers.h"

#include <bit>
#include <cstring>
#include <limits>
#include <string_view>

namespace fenceline::python {
namespace {

constexpr const char* kMask = "is a mask; give the numbers, as nonzero() does";

[[noreturn]] void RefuseNumbers(const char* name, const std::string& why) {
  throw Error({Code::kInvalidArgument, std::string(name) + " " + why});
}

template <typename Wanted, typename Given>
Wanted Narrowed(Given number, const char* name) {
  if (std::in_range<Wanted>(number)) return static_cast<Wanted>(number);
  RefuseNumbers(name, "has " + std::to_string(number) + "; give 0 to " +
                          std::to_string(std::numeric_limits<Wanted>::max()));
}

// Returns false if the array's items are of another type.
template <typename Given, typename Wanted>
bool ReadItems(const Py_buffer& array, bool is_signed, const char* name, Wanted* to) {
  if (array.itemsize != sizeof(Given) || is_signed != std::is_signed_v<Given>) return false;
  const Py_ssize_t columns = array.ndim == 2 ? array.shape[1] : 1;
  const Py_ssize_t row_step =
      array.strides != nullptr ? array.strides[0] : columns * array.itemsize;
  const Py_ssize_t step = array.strides != nullptr ? array.strides[array.ndim - 1] : array.itemsize;
  for (Py_ssize_t row = 0; row < array.shape[0]; ++row) {
    for (Py_ssize_t column = 0; column < columns; ++column) {
      Given number = 0;
      std::memcpy(&number, static_cast<const char*>(array.buf) + row * row_step + column * step,
                  sizeof number);
      *to++ = Narrowed<Wanted>(number, name);
    }
  }
  return true;
}

template <typename Wanted>
std::vector<Wanted> ReadArray(const py::handle& object, Py_ssize_t columns, const char* name) {
  const View view(object, PyBUF_RECORDS_RO);
  const Py_buffer& array = view.buffer();
  if (array.len == 0) return {};
  if (columns == 1 ? array.ndim != 1 : array.ndim != 2 || array.shape[1] != columns) {
    RefuseNumbers(name, columns == 1 ? "is not of one dimension; flatten it"
                                     : "is not of shape (N, 3); give a row for each block");
  }
  std::string_view format = array.format != nullptr ? array.format : "B";
  const char native_order = std::endian::native == std::endian::little ? '<' : '>';
  if (format.starts_with('@') || format.starts_with('=') || format.starts_with(native_order)) {
    format.remove_prefix(1);
  }
  const auto is_one_of = [&](std::string_view codes) {
    return format.size() == 1 && codes.find(format) != std::string_view::npos;
  };
  std::vector<Wanted> numbers(array.shape[0] * columns);
  const auto read = [&]<typename... Given>() {
    return (ReadItems<Given>(array, is_one_of("bhilqn"), name, numbers.data()) || ...);
  };
  if (is_one_of("bhilqnBHILQN") &&
      read.template
      operator()<int64_t, int32_t, int16_t, int8_t, uint64_t, uint32_t, uint16_t, uint8_t>()) {
    return numbers;
  }
  RefuseNumbers(
      name, is_one_of("?") ? kMask : "does not hold this machine's integers; convert it to int64");
}

// A tuple, as an item's __index__ could change a list.
py::tuple ItemsOf(const py::handle& sequence) {
  if (PySequence_Check(sequence.ptr()) == 0) {
    throw py::type_error("give a sequence or an array, and not " +
                         std::string(Py_TYPE(sequence.ptr())->tp_name));
  }
  return {py::reinterpret_borrow<py::object>(sequence)};
}

template <typename Wanted>
Wanted ReadNumber(const py::handle& item, const char* name) {
  if (PyBool_Check(item.ptr())) RefuseNumbers(name, kMask);
  const int64_t number = PyLong_AsLongLong(item.ptr());
  if (number == -1 && PyErr_Occurred() != nullptr) {
    if (PyErr_ExceptionMatches(PyExc_OverflowError) == 0) throw py::error_already_set();
    PyErr_Clear();
    RefuseNumbers(name, "has a number of more than 63 bits; correct it");
  }
  return Narrowed<Wanted>(number, name);
}

}  // namespace

std::vector<uint32_t> PageNumbersOf(const py::handle& numbers, const char* name) {
  if (PyObject_CheckBuffer(numbers.ptr()) != 0) return ReadArray<uint32_t>(numbers, 1, name);
  const py::tuple items = ItemsOf(numbers);
  std::vector<uint32_t> pages;
  pages.reserve(items.size());
  for (const py::handle& item : items) pages.push_back(ReadNumber<uint32_t>(item, name));
  return pages;
}

std::vector<transfer::Block> BlocksOf(const py::handle& rows) {
  static constexpr const char* kName = "`blocks`";
  std::vector<transfer::Block> blocks;
  if (PyObject_CheckBuffer(rows.ptr()) != 0) {
    const std::vector<uint64_t> all = ReadArray<uint64_t>(rows, 3, kName);
    blocks.reserve(all.size() / 3);
    for (size_t at = 0; at < all.size(); at += 3)
      blocks.push_back({all[at], all[at + 1], all[at + 2]});
    return blocks;
  }
  for (const py::handle& row : ItemsOf(rows)) {
    const py::tuple three = ItemsOf(row);
    if (three.size() != 3) throw py::type_error("give each block as (local, remote, size)");
    const auto at = [&](size_t index) {
      return ReadNumber<uint64_t>(PyTuple_GET_ITEM(three.ptr(), index), kName);
    };
    blocks.push_back({at(0), at(1), at(2)});
  }
  return blocks;
}

}  // namespace fenceline::python
