#pragma once

#include <functional>
#include <vector>

#include "fault/language.h"

namespace fenceline::internal {

// Calls `visit` with lists that are smaller than `lines`, boldest first, until it returns true:
// each without a stretch of lines, then each with one line made plainer.
bool AnySmaller(const std::vector<Line>& lines,
                const std::function<bool(std::vector<Line>)>& visit);

// A list for which `fails` is still true, and is true for none that is smaller.
std::vector<Line> Shrink(std::vector<Line> lines,
                         const std::function<bool(const std::vector<Line>&)>& fails);

}  // namespace fenceline::internal
