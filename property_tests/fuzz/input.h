// What the fuzzers share: reading their input and their flag, and failing.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace fenceline::internal {

// Zero once the input has run out.
inline unsigned char NextByte(std::string_view& input) {
  if (input.empty()) return 0;
  const auto byte = static_cast<unsigned char>(input.front());
  input.remove_prefix(1);
  return byte;
}

// Splits off a piece whose length is in its first byte.
inline std::string_view NextPiece(std::string_view& input) {
  const size_t size = NextByte(input);
  const std::string_view piece = input.substr(0, size);
  input.remove_prefix(piece.size());
  return piece;
}

inline void AbortOn(const std::vector<std::string>& violations) {
  for (const std::string& violation : violations) std::fprintf(stderr, "%s\n", violation.c_str());
  if (!violations.empty()) std::abort();
}

// libFuzzer leaves flags with two dashes to the target.
inline std::string_view ModeFlag(std::span<char* const> words) {
  constexpr std::string_view kFlag = "--mode=";
  for (const std::string_view word : words) {
    if (word.starts_with(kFlag)) return word.substr(kFlag.size());
  }
  AbortOn({"give --mode=MODE; ci/fuzz lists the modes"});
  return {};
}

}  // namespace fenceline::internal
