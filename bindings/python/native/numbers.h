// Lists of whole numbers, from an array or any sequence, with no Python run for each. It needs the
// GIL.
#pragma once

#include <cstdint>
#include <vector>

#include "bindings/python/native/interpreter.h"

namespace fenceline::python {

// `name` is for errors.
std::vector<uint32_t> PageNumbersOf(const py::handle& numbers, const char* name);
// Each row has a local offset, a remote offset and a size.
std::vector<transfer::Block> BlocksOf(const py::handle& rows);

}  // namespace fenceline::python
