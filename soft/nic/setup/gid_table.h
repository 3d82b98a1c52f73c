// One port's table of GIDs, which changes as its network interface gains and loses addresses.
#pragma once

#include <optional>
#include <vector>

#include "soft/nic/setup/profile.h"

namespace fenceline::nic {

class GidTable {
 public:
  GidTable(const Profile& profile, int nic);

  size_t slots() const { return entries_.size(); }
  // Null if the slot is empty, or beyond the table.
  const GidEntry* At(size_t index) const {
    return index < slots() && entries_[index] ? &*entries_[index] : nullptr;
  }
  // A bit for each AddressKind that it has.
  uint8_t kinds() const;

  // Both return whether anything changed. An address takes the first free slots, but never those
  // that were emptied last, so one that goes and comes back has moved.
  bool Add(AddressKind kind);
  bool RemoveRoutable();

 private:
  const Profile& profile_;
  const int nic_;
  std::vector<std::optional<GidEntry>> entries_;
  uint32_t emptied_ = 0;  // A bit for each slot.
};

}  // namespace fenceline::nic
