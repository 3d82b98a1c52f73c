#pragma once

#include <fenceline/status.h>

#include <cstddef>
#include <cstring>
#include <span>

namespace fenceline::internal {

inline constexpr size_t kCacheLineBytes = 64;

constexpr size_t RoundUp(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// GCC 12 compiles std::ranges::copy of bytes to a loop over single bytes.
inline void CopyBytes(std::span<const std::byte> from, std::byte* to) {
  if (!from.empty()) std::memcpy(to, from.data(), from.size());
}

// The same, without a call for 32 to 96 bytes, where that would cost more than the copy.
[[gnu::always_inline]] inline void CopyShort(std::span<const std::byte> from, std::byte* to) {
  constexpr size_t kStep = 32;
  const size_t rest = from.size() - kStep;
  if (rest > 2 * kStep) return CopyBytes(from, to);
  std::memcpy(to, from.data(), kStep);
  std::memcpy(to + rest, from.data() + rest, kStep);
  if (rest > kStep) std::memcpy(to + kStep, from.data() + kStep, kStep);
}

// Zeroed memory that shares no page with anything else, because old kernels take registered pages
// away from a forked child. A large block costs only the pages that are touched.
class Pages {
 public:
  static Result<Pages> Allocate(size_t bytes);

  Pages() = default;
  Pages(Pages&& other) noexcept;
  Pages& operator=(Pages&& other) noexcept;
  ~Pages();

  std::span<std::byte> bytes() const { return bytes_; }
  void Leak() { bytes_ = {}; }

 private:
  std::span<std::byte> bytes_;
};

}  // namespace fenceline::internal
