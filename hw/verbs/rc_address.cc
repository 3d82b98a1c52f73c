#include "hw/verbs/rc_address.h"

#include <algorithm>

#include "hw/verbs/path.h"
#include "transport/base/wire.h"

namespace fenceline::internal {

std::optional<RcAddress> RcAddress::Parse(std::string_view bytes) {
  RcAddress address;
  uint8_t count = 0;
  Reader read(bytes);
  read(address.mtu, address.reads_served, address.lid, address.number, address.first_sequence,
       address.ece_vendor, address.ece_options, count);
  if (count == 0 || count > kMaxGidKinds) return std::nullopt;
  address.gids.resize(count);
  for (Gid& gid : address.gids) {
    read(gid.type);
    for (uint8_t& byte : gid.bytes) read(byte);
    if (gid.type > GidType::kRoceV2) return std::nullopt;
  }
  if (!read.complete() || address.mtu < IBV_MTU_256 || address.mtu > IBV_MTU_4096 ||
      std::max(address.number, address.first_sequence) > kLow24Bits) {
    return std::nullopt;
  }
  return address;
}

std::string RcAddress::ToString() const {
  std::string bytes;
  Writer write(bytes);
  write(mtu, reads_served, lid, number, first_sequence, ece_vendor, ece_options,
        static_cast<uint8_t>(gids.size()));
  for (const Gid& gid : gids) {
    write(gid.type);
    for (const uint8_t byte : gid.bytes) write(byte);
  }
  return bytes;
}

}  // namespace fenceline::internal
