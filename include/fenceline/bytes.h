#pragma once

#include <cstddef>
#include <ranges>
#include <span>
#include <string_view>
#include <type_traits>

namespace fenceline {

// A read-only view of bytes. It converts from text and from any contiguous range of plain values,
// and owns nothing.
class Bytes : public std::span<const std::byte> {
 public:
  Bytes() = default;
  Bytes(const void* data, size_t size) : span(static_cast<const std::byte*>(data), size) {}
  Bytes(const char* text) : Bytes(std::string_view(text)) {}

  // A char array is left to the constructor above, which leaves out a literal's terminator.
  template <std::ranges::contiguous_range Range>
    requires(std::is_trivially_copyable_v<std::ranges::range_value_t<Range>> &&
             !std::is_same_v<std::remove_extent_t<Range>, char>)
  Bytes(const Range& range)
      : Bytes(std::ranges::data(range),
              std::ranges::size(range) * sizeof(std::ranges::range_value_t<Range>)) {}

  std::string_view text() const { return {reinterpret_cast<const char*>(data()), size()}; }
};

}  // namespace fenceline
