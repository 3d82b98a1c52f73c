#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "transport/base/wire.h"

namespace fenceline::internal {

// The address of a public link; see LinkOptions::public_key. Unlike other addresses it is not
// opaque, because it travels in a format that is not ours.
struct PublicTarget {
  static std::optional<PublicTarget> FromAddress(std::string_view address) {
    PublicTarget target;
    uint8_t has_gid = 0;
    std::string_view gid;
    if (!Decode(address, target.lid, target.number, has_gid, gid) ||
        gid.size() != target.gid.size()) {
      return std::nullopt;
    }
    target.has_gid = has_gid != 0;
    std::memcpy(target.gid.data(), gid.data(), gid.size());
    return target;
  }

  std::string ToAddress() const {
    return Encode(lid, number, static_cast<uint8_t>(has_gid),
                  std::string_view(reinterpret_cast<const char*>(gid.data()), gid.size()));
  }

  uint16_t lid = 0;
  uint32_t number = 0;
  bool has_gid = false;
  std::array<uint8_t, 16> gid{};
};

}  // namespace fenceline::internal
