// What the workloads of messaging and of publish and subscribe share.
#pragma once

#include <fenceline/messaging.h>

#include <array>
#include <cstdint>
#include <string_view>

#include "chaos/harness.h"

namespace fenceline::internal {

inline constexpr auto kSendModes =
    std::to_array<std::string_view>({"copied", "coalesced", "zero-copy"});

inline constexpr KeySpec kBuffersKey{.name = "buffers", .fallback = 2, .min = 1, .max = 32};
inline constexpr KeySpec kBufferSizeKey{.name = "buffer-size",
                                        .type = KeySpec::Type::kSize,
                                        .fallback = 4608,
                                        .min = 64,
                                        .max = 1 << 20};
inline constexpr KeySpec kSendModeKey{
    .name = "mode", .type = KeySpec::Type::kWord, .words = kSendModes};

constexpr KeySpec MessageSizeKey(uint64_t min_bytes) {
  return {.name = "size",
          .type = KeySpec::Type::kSize,
          .fallback = 16,
          .min = min_bytes,
          .max = 1 << 20};
}

// `setup` has kBuffersKey and kBufferSizeKey.
inline messaging::Options MessagingOptionsOf(const Harness& harness, const Line& setup) {
  return {.buffers = setup.Get("buffers"),
          .buffer_bytes = setup.Get("buffer-size"),
          .flush_after = harness.Scaled(std::chrono::microseconds(50)),
          .connect_timeout = harness.Scaled(kScenarioPeerTimeout * 2),
          .send_timeout = harness.Scaled(kScenarioPeerTimeout * 3)};
}

}  // namespace fenceline::internal
