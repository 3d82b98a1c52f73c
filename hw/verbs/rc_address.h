// What the two ends of a reliable connection tell each other. docs/formats.md has the layout.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "hw/verbs/gid.h"

namespace fenceline::internal {

struct RcAddress {
  // Nothing if it is malformed.
  static std::optional<RcAddress> Parse(std::string_view bytes);
  std::string ToString() const;

  uint8_t mtu = 0;  // As ibv_mtu.
  uint8_t reads_served = 0;
  uint16_t lid = 0;
  uint32_t number = 0;
  uint32_t first_sequence = 0;
  // Of enhanced connection establishment. Both are zero if the end has none.
  uint32_t ece_vendor = 0;
  uint32_t ece_options = 0;
  std::vector<Gid> gids;  // One at least. Their indexes do not travel.
};

}  // namespace fenceline::internal
