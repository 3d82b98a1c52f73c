#pragma once

#include <fenceline/token.h>

#include <string>

namespace fenceline::internal {

// Leaves the window out. docs/token.md has both forms.
std::string FormatToken(const token::Fields& fields);

}  // namespace fenceline::internal
