// Which of a port's addresses to use. It names no verbs type, and asks nothing of the machine.
#pragma once

#include <fenceline/status.h>

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace fenceline::internal {

// The values travel in link addresses.
enum class GidType : uint8_t { kInfiniBand = 0, kRoceV1 = 1, kRoceV2 = 2 };

std::string_view ToString(GidType type);

struct Gid {
  uint32_t index = 0;
  GidType type = GidType::kInfiniBand;
  std::array<uint8_t, 16> bytes{};

  bool operator==(const Gid&) const = default;
  bool is_ipv4() const;
  bool is_link_local() const;
  std::string ToString() const;
};

struct GidChoice {
  Gid gid;
  std::string_view reason;
};

enum class GidOrder : bool {
  kOwn,       // Routable RoCE v2 comes first, IPv4 before IPv6, and RoCE v1 last.
  kCuObject,  // RoCE v2 before v1, in each IPv6 before IPv4, and link-local ones last.
};

// Among equals the lowest index
// wins. `wanted` is an index that the user chose. The table may have holes and zero entries.
Result<GidChoice> ChooseGid(std::span<const Gid> table, std::optional<uint32_t> wanted = {},
                            GidOrder order = GidOrder::kOwn);

}  // namespace fenceline::internal
