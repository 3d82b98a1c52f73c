#include "hw/verbs/gid.h"

#include <arpa/inet.h>

#include <algorithm>
#include <tuple>
#include <utility>
#include <vector>

#include "transport/base/errors.h"

namespace fenceline::internal {
namespace {

// Lower is better.
std::pair<int, std::string_view> Rank(const Gid& gid) {
  if (gid.type == GidType::kInfiniBand) return {0, "the port's own, as InfiniBand routes by LID"};
  if (gid.type == GidType::kRoceV1) {
    return {gid.is_link_local() ? 5 : 4, "RoCE v1, as the port has no v2 entry; it is not routed"};
  }
  if (gid.is_link_local()) return {3, "link-local RoCE v2, as the port has no routable address"};
  return gid.is_ipv4() ? std::pair(1, "routable RoCE v2 over IPv4")
                       : std::pair(2, "routable RoCE v2 over IPv6");
}

std::pair<int, std::string_view> CuObjectRank(const Gid& gid) {
  const auto [own, reason] = Rank(gid);
  if (gid.type == GidType::kInfiniBand) return {own, reason};
  if (gid.is_link_local()) return {10 + own, reason};
  if (gid.type == GidType::kRoceV2) return {gid.is_ipv4() ? 2 : 1, reason};
  return {gid.is_ipv4() ? 4 : 3, "RoCE v1, as the port has no routable v2 entry"};
}

// An unused InfiniBand entry keeps the subnet's prefix.
bool IsEmpty(const Gid& gid) {
  const size_t first = gid.type == GidType::kInfiniBand || gid.is_link_local() ? 8 : 0;
  return std::all_of(gid.bytes.begin() + first, gid.bytes.end(), [](uint8_t b) { return b == 0; });
}

bool IsSameKind(const Gid& one, const Gid& other) {
  return one.CanReach(other) && one.is_link_local() == other.is_link_local();
}

}  // namespace

std::string_view ToString(GidType type) {
  if (type == GidType::kInfiniBand) return "InfiniBand";
  return type == GidType::kRoceV1 ? "RoCE v1" : "RoCE v2";
}

bool Gid::is_ipv4() const {
  constexpr std::array<uint8_t, 12> kMapped{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
  return std::equal(kMapped.begin(), kMapped.end(), bytes.begin());
}

bool Gid::is_link_local() const {
  if (is_ipv4()) return bytes[12] == 169 && bytes[13] == 254;
  return bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80;
}

std::string Gid::ToString() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(AF_INET6, bytes.data(), text.data(), text.size());
  return text.data();
}

Result<GidChoice> ChooseGid(std::span<const Gid> table, std::optional<uint32_t> wanted,
                            GidOrder order) {
  std::vector<Gid> usable;
  std::ranges::remove_copy_if(table, std::back_inserter(usable), IsEmpty);
  if (usable.empty()) {
    return Status(Code::kUnavailable,
                  "the port has no GID; give its network interface an address with `ip address`");
  }
  if (!wanted) {
    const auto rank = order == GidOrder::kOwn ? Rank : CuObjectRank;
    const Gid best = std::ranges::min(
        usable, {}, [&](const Gid& gid) { return std::pair(rank(gid).first, gid.index); });
    return GidChoice{.gid = best, .reason = rank(best).second};
  }
  std::string indexes;
  for (const Gid& gid : usable) {
    if (gid.index == *wanted) return GidChoice{.gid = gid, .reason = "set by gid="};
    indexes += fmt::format("{}{}", indexes.empty() ? "" : ", ", gid.index);
  }
  return Failure(Code::kUnavailable, "GID index {} is empty; leave gid= out, or give one of {}",
                 *wanted, indexes);
}

Result<GidChoice> GidKeeper::Choose(std::span<const Gid> table, std::optional<uint32_t> wanted,
                                    GidOrder order) {
  Result<GidChoice> best = ChooseGid(table, wanted, order);
  if (!best.ok() || wanted) return best;
  const std::scoped_lock lock(mutex_);
  if (!kept_ && best->gid.type == GidType::kRoceV2 && !best->gid.is_link_local()) kept_ = best->gid;
  if (!kept_) return best;
  const Gid& kept = *kept_;
  auto found = std::ranges::find_if(
      table, [&](const Gid& gid) { return gid.type == kept.type && gid.bytes == kept.bytes; });
  if (found == table.end()) {
    found = std::ranges::find_if(
        table, [&](const Gid& gid) { return IsSameKind(gid, kept) && !IsEmpty(gid); });
  }
  if (found == table.end() || *found == best->gid) return best;
  return GidChoice{.gid = *found, .reason = "it is like the one that the device began with"};
}

std::vector<Gid> OneGidOfEachKind(std::span<const Gid> table, const Gid& chosen) {
  std::vector<Gid> gids{chosen};
  if (chosen.type == GidType::kInfiniBand) return gids;
  for (const Gid& gid : table) {
    const auto is_like = [&](const Gid& other) { return IsSameKind(gid, other); };
    if (!IsEmpty(gid) && std::ranges::none_of(gids, is_like)) gids.push_back(gid);
  }
  return gids;
}

GidPair PairGids(std::span<const Gid> ours, std::span<const Gid> theirs) {
  // It is the same from either end, and no two pairs have the same. The first of each is the one
  // that has worked so far, and a better kind that both have gained may be of another network.
  const auto cost = [&](const GidPair& pair) {
    return std::tuple(!pair.ours.CanReach(pair.theirs), !IsSameKind(pair.ours, pair.theirs),
                      pair.ours != ours.front() || pair.theirs != theirs.front(),
                      Rank(pair.ours).first + Rank(pair.theirs).first, pair.ours.is_ipv4());
  };
  GidPair best{ours.front(), theirs.front()};
  for (const Gid& own : ours) {
    for (const Gid& other : theirs) {
      if (own.CanReach(other) && cost({own, other}) < cost(best)) best = {own, other};
    }
  }
  return best;
}

}  // namespace fenceline::internal
