// Text that people type and read.
#pragma once

#include <fenceline/status.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "transport/base/clock.h"

namespace fenceline::internal {

std::string Lowercase(std::string_view text);
std::string_view Trim(std::string_view text);
// Empty text has no parts.
std::vector<std::string_view> Split(std::string_view text, char separator);

// For text from a peer or a user: control characters become \xNN, and it is cut at `limit` bytes.
std::string Printable(std::string_view text, size_t limit = 1024);

// As one word of a shell command.
std::string ShellQuoted(std::string_view text);

// The word of `words` with the smallest edit distance to `typed`.
std::string_view Nearest(std::string_view typed, std::span<const std::string_view> words);

// "4096", "4k", "4KiB", "1 MB". A bare k, m or g is binary; kB, MB and GB are decimal.
Result<uint64_t> ParseSize(std::string_view text);
// "200ms", "1.5 s"; also ns, us, min and h.
Result<Duration> ParseDuration(std::string_view text);
// Decimal digits only.
Result<uint64_t> ParseCount(std::string_view text);

// Exact, so that parsing gives the value back.
std::string FormatSize(uint64_t bytes);
std::string FormatDuration(Duration duration);
// For messages: three digits at most, as in "2.99s".
std::string RoundDuration(Duration duration);

}  // namespace fenceline::internal
