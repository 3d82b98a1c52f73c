// Addresses, lengths and ids from Python. All of it needs the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <vector>

namespace fenceline::mooncake {

// An int, or anything with __index__, as NumPy's integers have. What is no integer of 64 bits
// without a sign raises TypeError, as in Mooncake. The message has `name`.
uint64_t ToNumber(const pybind11::handle& object, const char* name);

// An iterable of those. An array of 64-bit integers is read with no object for each.
std::vector<uint64_t> ToNumbers(const pybind11::handle& object, const char* name);

}  // namespace fenceline::mooncake
