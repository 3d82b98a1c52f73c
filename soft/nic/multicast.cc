#include "soft/nic/multicast.h"

#include <algorithm>

#include "soft/nic/machine.h"
#include "soft/nic/reports.h"

namespace fenceline::nic {

SocketName Multicast::NameOf(uint32_t slot) const {
  return {settings_, fmt::format("multicast/{}", slot)};
}

int Multicast::Attach(uint32_t pair, const GidBytes& group) {
  if (groups_.size() == kMaxGroups && !groups_.contains(group)) {
    return Refuse(ENOMEM, "the process has its {} multicast groups", kMaxGroups);
  }
  if (!sign_) {
    Descriptor sign = NewSocket(SOCK_DGRAM);
    if (!sign || !NameOf(fabric_.slot()).Bind(sign)) return Refuse(errno, "cannot make a socket");
    sign_ = std::move(sign);
    known_at_ = Machine::Now() + kLease;
  }
  groups_[group].insert(pair);
  return 0;
}

int Multicast::Detach(uint32_t pair, const GidBytes& group) {
  const auto found = groups_.find(group);
  if (found == groups_.end() || found->second.erase(pair) == 0) {
    return Refuse(EINVAL, "ibv_detach_mcast: queue pair {:#x} is not attached to that group", pair);
  }
  if (found->second.empty()) groups_.erase(found);
  return 0;
}

void Multicast::DetachAll(uint32_t pair) {
  for (auto& [group, pairs] : groups_) pairs.erase(pair);
  std::erase_if(groups_, [](const auto& entry) { return entry.second.empty(); });
}

bool Multicast::IsAttached(uint32_t pair) const {
  return std::ranges::any_of(groups_,
                             [&](const auto& entry) { return entry.second.contains(pair); });
}

std::vector<uint32_t> Multicast::PairsOf(const GidBytes& group) const {
  const auto found = groups_.find(group);
  if (found == groups_.end()) return {};
  return {found->second.begin(), found->second.end()};
}

uint32_t Multicast::NextSlot(uint32_t slot, TimePoint now) {
  if (now >= slots_expire_at_) {
    slots_expire_at_ = now + kLease;
    slots_.clear();
    const Descriptor probe = NewSocket(SOCK_DGRAM);
    for (uint32_t each = 1; each <= settings_.profile.slots; ++each) {
      if (NameOf(each).Dial(probe)) slots_.insert(each);
    }
  }
  const auto next = slots_.upper_bound(slot);
  return next != slots_.end() ? *next : 0;
}

}  // namespace fenceline::nic
