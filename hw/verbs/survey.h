// Finding NICs, and saying why one cannot be used.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "hw/verbs/gid.h"
#include "hw/verbs/library.h"
#include "hw/verbs/verbs_device.h"

namespace fenceline::internal {

// A port that is active and has an address. Ask again before each use: both may change.
struct PortState {
  ibv_port_attr attributes{};
  GidChoice chosen;
  std::vector<Gid> gids;
  // Those that a link may use: the chosen one, and unless the user chose that, one of each other
  // kind.
  std::vector<Gid> offered;

  // Whether it still has what `other` chose, whatever it would choose now.
  bool HasAddressOf(const PortState& other) const {
    return std::ranges::count(gids, other.chosen.gid) > 0 && attributes.lid == other.attributes.lid;
  }
  size_t mtu_bytes() const { return size_t{128} << attributes.active_mtu; }
};

Result<PortState> QueryPort(ibv_context& context, uint8_t port, const VerbsSettings& settings,
                            GidKeeper* keeper = nullptr);

Result<Owned<ibv_context>> OpenNic(const std::string& name);

struct SurveyedPort {
  std::string nic;
  uint8_t port = 1;
  Attachment attachment;
  bool is_efa = false;
  bool is_mellanox = false;
  bool has_shared_receives = false;
  ibv_port_attr attributes{};  // Zero if the NIC did not open.
  Result<PortState> state = Status();

  // As Open() takes it.
  std::string name(std::string_view family = "verbs") const;
};

// The ports that `settings` allow, best first, and the NICs that only sysfs knows, which without
// libibverbs are all.
Result<std::vector<SurveyedPort>> SurveyPorts(const VerbsSettings& settings);

DeviceInfo Describe(const SurveyedPort& port);

}  // namespace fenceline::internal
