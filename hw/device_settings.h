// What may follow a hardware device's family: "NAME", "KEY=VALUE", or both, joined by colons.
#pragma once

#include <fenceline/status.h>

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace fenceline::internal {

// The words of settings that both a device and a virtual NIC have.
inline constexpr auto kAnswers = std::to_array<std::string_view>({"no", "yes"});
inline constexpr auto kMtus =
    std::to_array<std::string_view>({"256", "512", "1024", "2048", "4096"});

struct SettingSpec {
  std::string_view key;
  std::optional<uint64_t>* value = nullptr;
  uint64_t min = 0;
  uint64_t max = 0;
  bool is_size = false;
  std::span<const std::string_view> words = {};  // If there are any, the value is the index of one.
};

// Fills in the values that are given, and returns the name, which may be empty.
Result<std::string> ParseDeviceSettings(std::string_view detail,
                                        std::span<const SettingSpec> specs);

}  // namespace fenceline::internal
