// The language of fault plans and scenarios: lines of a kind and key=value pairs.
#pragma once

#include <fenceline/status.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "transport/base/clock.h"

namespace fenceline::internal {

inline constexpr size_t kMaxTextBytes = size_t{4} << 20;
inline constexpr size_t kMaxNameLength = 64;
// A probability is held as a number of these parts.
inline constexpr uint64_t kCertain = 1'000'000'000'000;

struct KeySpec {
  enum class Type : uint8_t { kCount, kSize, kTime, kProbability, kWord, kName };

  std::string_view name;
  Type type = Type::kCount;
  uint64_t fallback = 0;  // The value if the key is left out. For a word, its index.
  uint64_t min = 0;
  uint64_t max = UINT64_MAX;
  std::span<const std::string_view> words = {};
};

struct KindSpec {
  std::string_view name;
  // A key with no name is written as the bare value, as in "seed 7".
  std::vector<KeySpec> keys;
};

class Line {
 public:
  static constexpr size_t kMaxKeys = 16;

  explicit Line(const KindSpec& kind, size_t number = 0) : kind_(&kind), number_(number) {}

  const KindSpec& kind() const { return *kind_; }
  bool Is(std::string_view name) const { return kind_->name == name; }
  // In the text that it was read from, or zero.
  size_t number() const { return number_; }

  // Has() takes any name. For the rest, the kind must have the key.
  bool Has(std::string_view key) const { return (given_ >> IndexOf(key) & 1) != 0; }
  uint64_t Get(std::string_view key) const { return ValueAt(IndexOf(key)); }
  Duration Time(std::string_view key) const { return Duration(Get(key)); }
  std::string_view Word(std::string_view key) const;
  // Empty if it is left out.
  std::string_view Name(std::string_view key) const;
  Line& Set(std::string_view key, uint64_t value);
  Line& Set(std::string_view key, Duration value) {
    return Set(key, static_cast<uint64_t>(value.count()));
  }
  Line& SetWord(std::string_view key, std::string_view word);
  Line& SetName(std::string_view key, std::string_view name);
  Line& Unset(std::string_view key);

  // Parsing it gives the line back.
  std::string ToString() const;
  // "line N: CAUSE".
  Status Error(std::string_view cause) const;

 private:
  // A run looks up thousands of keys. Inline, each comparison is of a known length.
  [[gnu::always_inline]] size_t IndexOf(std::string_view key) const {
    for (const KeySpec& spec : kind_->keys) {
      if (spec.name == key) return &spec - kind_->keys.data();
    }
    return kMaxKeys;
  }
  uint64_t ValueAt(size_t index) const;

  const KindSpec* kind_;
  size_t number_;
  uint32_t given_ = 0;
  std::array<uint64_t, kMaxKeys> values_{};
  std::vector<std::string> names_;  // A name's value is its index here.
};

// As a line holds it, or an error unless it has 1 to kMaxNameLength letters, digits and ".-_".
Result<std::string> ParseName(std::string_view typed);

// Lines end at a line end or ';', and '#' starts a comment. Letter case, spacing, '_' for '-' and a
// byte-order mark change nothing. It reads only the first `max_lines`, if that is given.
Result<std::vector<Line>> ParseLines(std::string_view text,
                                     std::span<const KindSpec* const> vocabulary,
                                     size_t max_lines = SIZE_MAX);

std::string ToString(std::span<const Line> lines);

}  // namespace fenceline::internal
