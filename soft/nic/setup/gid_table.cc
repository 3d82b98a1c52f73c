#include "soft/nic/setup/gid_table.h"

namespace fenceline::nic {
namespace {

constexpr size_t kEthernetGidSlots = 16;

}  // namespace

GidTable::GidTable(const Profile& profile, int nic)
    : profile_(profile), nic_(nic), entries_(profile.is_ethernet() ? kEthernetGidSlots : 1) {
  Add(AddressKind::kLinkLocal);
  Add(profile.address);
}

uint8_t GidTable::kinds() const {
  unsigned kinds = 0;
  for (const std::optional<GidEntry>& entry : entries_) {
    if (entry) kinds |= BitOf(KindOf(entry->bytes));
  }
  return static_cast<uint8_t>(kinds);
}

bool GidTable::Add(AddressKind kind) {
  if ((kinds() & BitOf(kind)) != 0) return false;
  size_t index = 0;
  const std::vector<GidEntry> added = profile_.GidsOf(nic_, kind);
  for (const GidEntry& entry : added) {
    while (entries_[index] || (emptied_ >> index & 1) != 0) ++index;
    entries_[index] = entry;
  }
  return !added.empty();
}

bool GidTable::RemoveRoutable() {
  uint32_t emptied = 0;
  for (size_t index = 0; index < slots(); ++index) {
    const GidEntry* entry = At(index);
    if (entry == nullptr || KindOf(entry->bytes) == AddressKind::kLinkLocal) continue;
    entries_[index].reset();
    emptied |= 1U << index;
  }
  if (emptied != 0) emptied_ = emptied;
  return emptied != 0;
}

}  // namespace fenceline::nic
