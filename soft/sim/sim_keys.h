#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>

#include "hw/retired_keys.h"
#include "soft/sim/nic.h"

namespace fenceline::internal {

// Makes a card's keys, and keeps retired numbers out of use as the adapter for EFA does.
class SimKeys {
 public:
  SimKeys(World& world, Nic& nic, bool guards_numbers) : world_(world), nic_(nic) {
    if (guards_numbers) retired_.emplace([this] { return Add({}, Rights::kRead); });
  }

  Result<std::unique_ptr<Key>> Make(std::span<std::byte> bytes, Rights rights) {
    for (int tries = 0; tries < RetiredKeys::kTries; ++tries) {
      std::unique_ptr<Key> key = Add(bytes, rights);
      if (!retired_ || !retired_->Recurs(key->remote(), bytes.size())) return key;
      if (!key->Retire()) break;
    }
    return KeysRecur();
  }

  // As on verbs, a pool has one key with all rights for every peer, until it is deregistered.
  std::unique_ptr<Key> Borrow(RegionId region, const MemoryRange& pool, const std::byte* start) {
    std::unique_ptr<Key>& key = of_pools_[region];
    if (key == nullptr) key = Add(pool.bytes, pool.all_rights());
    return std::make_unique<BorrowedKey>(
        RemoteKey{key->remote().address + (start - pool.bytes.data()), key->remote().key});
  }
  void Forget(RegionId region) { of_pools_.erase(region); }

 private:
  class SimKey final : public Key {
   public:
    SimKey(SimKeys& keys, RemoteKey key, size_t bytes) : keys_(keys), key_(key), bytes_(bytes) {}
    ~SimKey() override { static_cast<void>(Withdraw()); }
    RemoteKey remote() const override { return key_; }
    bool Withdraw() override {
      const auto lock = keys_.world_.Enter();
      if (std::exchange(is_valid_, false)) keys_.nic_.RemoveKey(key_.key);
      return true;
    }
    bool Retire() override {
      return keys_.retired_ ? keys_.retired_->Retire(*this, bytes_) : Withdraw();
    }

   private:
    SimKeys& keys_;
    const RemoteKey key_;
    const size_t bytes_;
    bool is_valid_ = true;
  };

  std::unique_ptr<Key> Add(std::span<std::byte> bytes, Rights rights) {
    const auto lock = world_.Enter();
    return std::make_unique<SimKey>(*this, nic_.AddKey(bytes, rights), bytes.size());
  }

  World& world_;
  Nic& nic_;
  std::optional<RetiredKeys> retired_;
  std::map<RegionId, std::unique_ptr<Key>> of_pools_;
};

}  // namespace fenceline::internal
