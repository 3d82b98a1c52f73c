// Which of a port's addresses to use. It names no verbs type, and asks nothing of the machine.
#pragma once

#include <fenceline/status.h>

#include <array>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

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
  bool CanReach(const Gid& other) const {
    return type == other.type && is_ipv4() == other.is_ipv4();
  }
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

// Among equals the lowest index wins. `wanted` is an index that the user chose. The table may have
// holes and zero entries.
Result<GidChoice> ChooseGid(std::span<const Gid> table, std::optional<uint32_t> wanted = {},
                            GidOrder order = GidOrder::kOwn);

// Holds on to a device's first routable GID, so that one which comes later does not part it from
// its peers. While that GID is missing another serves, and when it returns, at any index, it is
// taken again. For any thread.
class GidKeeper {
 public:
  // As ChooseGid().
  Result<GidChoice> Choose(std::span<const Gid> table, std::optional<uint32_t> wanted,
                           GidOrder order);

 private:
  std::mutex mutex_;
  std::optional<Gid> kept_;
};

// Two types of RoCE, two families of IP, and link-local or not.
inline constexpr size_t kMaxGidKinds = 8;

// `chosen`, and then the first GID of each other kind.
std::vector<Gid> OneGidOfEachKind(std::span<const Gid> table, const Gid& chosen);

struct GidPair {
  Gid ours;
  Gid theirs;
};

// The best two that can reach each other, or else the first of each. Neither list is empty, nor has
// two of a kind. The peer, with the lists swapped, finds the same two.
GidPair PairGids(std::span<const Gid> ours, std::span<const Gid> theirs);

}  // namespace fenceline::internal
