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

  // A C string, up to its terminator. It is a template so that no array decays to it.
  template <typename Text>
    requires(std::is_convertible_v<const Text&, const char*> && !std::is_bounded_array_v<Text> &&
             !std::is_class_v<Text> && !std::is_null_pointer_v<Text>)
  Bytes(const Text& text) : Bytes(std::string_view(text)) {}

  // A literal, with any zeros in it but without its terminator. C++ cannot tell other const char
  // arrays from literals, so give the size of one whose last byte is data and may be zero.
  template <size_t kSize>
  Bytes(const char (&text)[kSize]) : Bytes(text, text[kSize - 1] == '\0' ? kSize - 1 : kSize) {}
  // It may hold text or binary data. Say which: std::string_view(array), or std::span(array).
  template <size_t kSize>
  Bytes(char (&array)[kSize]) = delete;

  template <std::ranges::contiguous_range Range>
    requires(std::is_trivially_copyable_v<std::ranges::range_value_t<Range>> &&
             !std::is_same_v<std::remove_extent_t<Range>, char>)
  Bytes(const Range& range)
      : Bytes(std::ranges::data(range),
              std::ranges::size(range) * sizeof(std::ranges::range_value_t<Range>)) {}

  std::string_view text() const { return {reinterpret_cast<const char*>(data()), size()}; }
};

}  // namespace fenceline
