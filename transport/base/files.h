#pragma once

#include <fenceline/status.h>

#include <cstddef>
#include <string>
#include <string_view>

namespace fenceline::internal {

// Refuses a file that is larger than `limit`.
Result<std::string> ReadFile(const std::string& path, size_t limit);
Status WriteFile(const std::string& path, std::string_view contents);

}  // namespace fenceline::internal
