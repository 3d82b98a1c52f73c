#include "hw/retired_keys.h"

#include <algorithm>
#include <vector>

namespace fenceline::internal {
namespace {

// Other jobs free keys at the same time, and theirs may come out first.
constexpr int kDecoysToTry = 4;

}  // namespace

// It is noted first, as another job may get the number before the decoy does.
bool RetiredKeys::Retire(Key& key, size_t bytes) {
  const RemoteKey remote = key.remote();
  if (!Recurs(remote, bytes)) {
    Records::node_type forgotten;
    const std::scoped_lock lock(mutex_);
    by_age_.push_back(records_.emplace(remote.key, Record{remote.address, bytes, nullptr}));
    if (by_age_.size() > kRemembered) {
      forgotten = records_.extract(by_age_.front());
      by_age_.pop_front();
    }
  }
  if (!key.Withdraw()) return false;
  Occupy(remote.key);
  return true;
}

bool RetiredKeys::Recurs(RemoteKey key, size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto [first, end] = records_.equal_range(key.key);
  return std::any_of(first, end,
                     [&](const auto& entry) { return Overlaps(entry.second, key.address, bytes); });
}

void RetiredKeys::Occupy(uint64_t number) {
  std::vector<std::unique_ptr<Key>> misses;
  for (int tries = 0; tries < kDecoysToTry; ++tries) {
    std::unique_ptr<Key> decoy = make_decoy_();
    if (decoy == nullptr) return;
    const uint64_t got = decoy->remote().key;
    const std::scoped_lock lock(mutex_);
    // The newest record of that number is the last to be forgotten.
    if (const auto [first, end] = records_.equal_range(got); first != end) {
      std::swap(std::prev(end)->second.decoy, decoy);
    }
    misses.push_back(std::move(decoy));
    if (got == number) return;
  }
}

Status KeysRecur() {
  return {Code::kUnavailable,
          "the NIC keeps giving out a key that a fenced peer still has; register the memory at "
          "another address, or restart the process"};
}

}  // namespace fenceline::internal
