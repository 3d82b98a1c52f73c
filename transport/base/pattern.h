// Bytes for checked runs, which differ for every seed and every position.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace fenceline::internal {

// The first word is the seed itself, so a receiver can tell which pattern to expect.
inline uint64_t PatternWord(uint64_t seed, size_t index) {
  return seed + index * (seed * 0xbf58476d1ce4e5b9 | 1);
}

inline void FillPattern(std::span<std::byte> bytes, uint64_t seed) {
  const size_t words = bytes.size() / 8;
  for (size_t i = 0; i < words; ++i) {
    const uint64_t word = PatternWord(seed, i);
    std::memcpy(&bytes[i * 8], &word, 8);
  }
  const uint64_t last = PatternWord(seed, words);
  if (bytes.size() % 8 != 0) std::memcpy(&bytes[words * 8], &last, bytes.size() % 8);
}

inline bool HasPattern(std::span<const std::byte> bytes, uint64_t seed) {
  const size_t words = bytes.size() / 8;
  uint64_t differences = 0;
  for (size_t i = 0; i < words; ++i) {
    uint64_t word = 0;
    std::memcpy(&word, &bytes[i * 8], 8);
    differences |= word ^ PatternWord(seed, i);
  }
  const uint64_t last = PatternWord(seed, words);
  return differences == 0 &&
         (bytes.size() % 8 == 0 || std::memcmp(&bytes[words * 8], &last, bytes.size() % 8) == 0);
}

}  // namespace fenceline::internal
