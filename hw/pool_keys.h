// One key for all peers of a pool, where a key for each would register the pool for each.
//
// To shut out one peer the key is rotated. Its other grants are told that it expires, and their
// successors get the spare. When the last of them is revoked the old key is withdrawn, which is the
// fence, and a new spare is made. Peers that are lost meanwhile share the next rotation.
#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "hw/key.h"
#include "hw/windows.h"

namespace fenceline::internal {

class Adapter;

// A part of the adapter, for its loop. Its calls take note, and Advance() acts.
class PoolKeys {
 public:
  explicit PoolKeys(Adapter& adapter) : adapter_(adapter) {}

  // Remove() it after a failure too.
  void Add(RegionId id, const MemoryRange& memory, size_t max_key_bytes, StatusCallback done);
  bool Has(RegionId id) const { return regions_.contains(id); }
  // It has no grants.
  void Remove(RegionId id, Callback<void()> done);
  // For a NIC that has forgotten them, as after a reset.
  void ExpireAll();
  void Clear() { regions_.clear(); }

  // It ends in Adapter::EndGrant().
  void Lend(GrantId grant, LinkId link, RegionId id, std::span<std::byte> bytes);
  // Fails the link's grants that wait for a key.
  void StopWaiting(LinkId link);
  // With Quiet::kNo its key expires.
  void Revoke(GrantId grant, Quiet quiet);
  // After that, once its endpoint can do without the key. It ends in Adapter::EndRevoke().
  void Return(GrantId grant, Quiet quiet);

  bool can_advance() const { return !changed_.empty(); }
  void Advance();

 private:
  struct SharedKey {
    std::shared_ptr<Key> key;
    std::set<GrantId> unrevoked = {};
    size_t unreturned = 0;
    std::vector<GrantId> fenced = {};  // They wait for its end.
    bool expires = false;
    bool is_ending = false;
  };
  // One window of a region.
  struct Pool {
    RegionId region;
    MemoryRange memory;
    std::list<SharedKey> keys = {};  // The oldest first.
    std::set<GrantId> waiting = {};
    size_t making = 0;
    size_t withdrawing = 0;
    Status refusal = {};  // Of a key, since the last one went.
  };
  struct Region {
    Windows windows;
    std::vector<Pool> pools;
    StatusCallback on_added;
    Callback<void()> on_removed;
  };
  struct Loan {
    LinkId link;
    std::byte* start = nullptr;
    Pool* pool = nullptr;
    SharedKey* key = nullptr;  // Null while it waits.
  };

  void Advance(Pool& pool, bool is_removed);
  void Expire(SharedKey& key);
  void EndWaiting(GrantId grant, const Result<SharedKey*>& key);
  void MakeKey(Pool& pool);
  void Withdraw(Pool& pool, std::list<SharedKey>::iterator key);

  Adapter& adapter_;
  std::map<RegionId, Region> regions_;
  std::set<RegionId> changed_;
  std::map<GrantId, Loan> loans_;
  std::set<std::pair<LinkId, GrantId>> waiting_;
  uint32_t last_tag_ = 0;
  uint64_t resets_ = 0;
};

}  // namespace fenceline::internal
