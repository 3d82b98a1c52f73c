#pragma once

#include <fenceline/status.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace fenceline::internal {

// Refuses a file that is larger than `limit`.
Result<std::string> ReadFile(const std::string& path, size_t limit);
Status WriteFile(const std::string& path, std::string_view contents);

// All of it, or false with errno set.
bool WriteAt(int file, uint64_t offset, std::span<const std::byte> bytes);
// Less than all only at the file's end. Negative, with errno set, if it fails.
ptrdiff_t ReadAt(int file, uint64_t offset, std::span<std::byte> into);

}  // namespace fenceline::internal
