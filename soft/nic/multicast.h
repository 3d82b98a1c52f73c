// Multicast groups. A datagram goes to each process that has ever joined any group, and there to
// the queue pairs that are attached to its own.
#pragma once

#include <bit>
#include <map>
#include <set>
#include <vector>

#include "soft/nic/fabric.h"

namespace fenceline::nic {

inline constexpr uint32_t kMulticastPair = 0xffffff;
inline constexpr uint16_t kFirstMulticastLid = 0xc000;
inline constexpr int kMaxGroups = 8192;

constexpr bool IsMulticast(const GidBytes& gid) {
  return gid[0] == 0xff ||
         (gid[10] == 0xff && gid[11] == 0xff && gid[12] >> 4 == 0xe && gid[0] == 0);
}

// A packet carries its group in the two operands that a datagram has no use for.
inline std::pair<uint64_t, uint64_t> SplitGid(const GidBytes& gid) {
  const auto halves = std::bit_cast<std::array<uint64_t, 2>>(gid);
  return {halves[0], halves[1]};
}
inline GidBytes GroupOf(const Packet& packet) {
  return std::bit_cast<GidBytes>(std::array{packet.operand, packet.swap});
}

class Multicast {
 public:
  // Senders look for members this often. A process's first attachment waits that long, so that it
  // misses nothing which is sent after it.
  static constexpr Duration kLease = std::chrono::milliseconds(20);

  Multicast(const Settings& settings, const Fabric& fabric)
      : settings_(settings), fabric_(fabric) {}

  // These return an error number.
  int Attach(uint32_t pair, const GidBytes& group);
  int Detach(uint32_t pair, const GidBytes& group);
  void DetachAll(uint32_t pair);
  bool IsAttached(uint32_t pair) const;
  // When every sender knows of this process.
  TimePoint known_at() const { return known_at_; }
  std::vector<uint32_t> PairsOf(const GidBytes& group) const;

  // The first process after the one in `slot` that may have members, or zero.
  uint32_t NextSlot(uint32_t slot, TimePoint now);
  // In the child of a fork.
  void Abandon() { sign_ = {}; }

 private:
  SocketName NameOf(uint32_t slot) const;

  const Settings& settings_;
  const Fabric& fabric_;
  std::map<GidBytes, std::set<uint32_t>> groups_;
  Descriptor sign_;
  TimePoint known_at_;
  std::set<uint32_t> slots_;
  TimePoint slots_expire_at_;
};

}  // namespace fenceline::nic
