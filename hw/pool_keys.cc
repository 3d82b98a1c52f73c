#include "hw/pool_keys.h"

#include <algorithm>

#include "hw/adapter.h"

namespace fenceline::internal {
namespace {

// The one in use, and the spare.
constexpr size_t kKeysAhead = 2;

}  // namespace

void PoolKeys::Add(RegionId id, const MemoryRange& memory, size_t max_key_bytes,
                   StatusCallback done) {
  Region& region = regions_[id];
  region.windows = Windows(memory, max_key_bytes);
  for (size_t index = 0; index < region.windows.count(); ++index) {
    region.pools.push_back({.region = id, .memory = region.windows[index]});
  }
  region.on_added = std::move(done);
  changed_.insert(id);
}

void PoolKeys::Remove(RegionId id, Callback<void()> done) {
  regions_.at(id).on_removed = std::move(done);
  changed_.insert(id);
}

void PoolKeys::ExpireAll() {
  ++resets_;
  for (auto& [id, region] : regions_) {
    changed_.insert(id);
    for (Pool& pool : region.pools) {
      pool.refusal = {};
      for (SharedKey& key : pool.keys) Expire(key);
    }
  }
}

void PoolKeys::Lend(GrantId grant, LinkId link, RegionId id, std::span<std::byte> bytes) {
  Region& region = regions_.at(id);
  Pool& pool = region.pools[region.windows.IndexOf(bytes.data())];
  loans_[grant] = {.link = link, .start = bytes.data(), .pool = &pool};
  pool.waiting.insert(grant);
  waiting_.emplace(link, grant);
  changed_.insert(id);
}

void PoolKeys::StopWaiting(LinkId link) {
  auto next = waiting_.lower_bound({link, GrantId{0, 0}});
  while (next != waiting_.end() && next->first == link) EndWaiting(next++->second, LinkIsDown());
}

void PoolKeys::EndWaiting(GrantId grant, const Result<SharedKey*>& key) {
  Loan& loan = loans_.at(grant);
  loan.pool->waiting.erase(grant);
  waiting_.erase({loan.link, grant});
  if (!key.ok()) {
    loans_.erase(grant);
    return adapter_.EndGrant(grant, key.status());
  }
  loan.key = *key;
  loan.key->unrevoked.insert(grant);
  ++loan.key->unreturned;
  RemoteKey remote = loan.key->key->remote();
  remote.address += loan.start - loan.pool->memory.bytes.data();
  last_tag_ = std::max(last_tag_ + 1, 1U);
  remote.key |= uint64_t{last_tag_} << 32;
  adapter_.EndGrant(grant, remote);
}

void PoolKeys::Revoke(GrantId grant, Quiet quiet) {
  SharedKey& key = *loans_.at(grant).key;
  key.unrevoked.erase(grant);
  if (quiet == Quiet::kNo) Expire(key);
}

void PoolKeys::Expire(SharedKey& key) {
  if (std::exchange(key.expires, true)) return;
  for (const GrantId grant : key.unrevoked) adapter_.KeyExpiring(grant);
}

void PoolKeys::Return(GrantId grant, Quiet quiet) {
  const Loan loan = loans_.extract(grant).mapped();
  quiet == Quiet::kNo ? loan.key->fenced.push_back(grant) : adapter_.EndRevoke(grant);
  if (--loan.key->unreturned == 0) changed_.insert(loan.pool->region);
}

void PoolKeys::Advance() {
  while (!changed_.empty()) {
    const auto found = regions_.find(changed_.extract(changed_.begin()).value());
    if (found == regions_.end()) continue;
    Region& region = found->second;
    Status refusal;
    bool is_settled = true;
    for (Pool& pool : region.pools) {
      Advance(pool, static_cast<bool>(region.on_removed));
      is_settled = is_settled && pool.making == 0 && !(region.on_removed && !pool.keys.empty());
      if (refusal.ok()) refusal = pool.refusal;
    }
    if (is_settled && region.on_added) {
      std::exchange(region.on_added, {})(refusal);
    } else if (is_settled && region.on_removed) {
      regions_.extract(found).mapped().on_removed();
    }
  }
}

void PoolKeys::Advance(Pool& pool, bool is_removed) {
  for (auto next = pool.keys.begin(); next != pool.keys.end();) {
    const auto key = next++;
    if ((key->expires || is_removed) && key->unreturned == 0 && !key->is_ending)
      Withdraw(pool, key);
  }
  if (is_removed) return;
  const auto usable = std::ranges::find(pool.keys, false, &SharedKey::expires);
  while (usable != pool.keys.end() && !pool.waiting.empty()) {
    EndWaiting(*pool.waiting.begin(), &*usable);
  }
  // The NIC may have room for a new key only once the old one has gone. But a grant does not wait
  // for one that is still in use, as that may be in use until the grant has come.
  if (pool.withdrawing > 0) return;
  if (!pool.waiting.empty() && pool.making == 0) MakeKey(pool);
  while (pool.memory.keys_ahead && pool.refusal.ok() &&
         pool.keys.size() + pool.making < kKeysAhead) {
    MakeKey(pool);
  }
}

void PoolKeys::MakeKey(Pool& pool) {
  ++pool.making;
  adapter_.MakeSharedKey(
      pool.memory, [this, &pool, resets = resets_](Result<std::unique_ptr<Key>> key) {
        --pool.making;
        changed_.insert(pool.region);
        if (key.ok())
          return pool.keys.push_back({.key = std::move(*key), .expires = resets != resets_});
        pool.refusal = key.status();
        const bool has_key = !std::ranges::all_of(pool.keys, &SharedKey::expires);
        while (!has_key && pool.making + pool.withdrawing == 0 && !pool.waiting.empty()) {
          EndWaiting(*pool.waiting.begin(), key.status());
        }
      });
}

// No fence rests on a key that nobody was fenced from, so nothing waits for a NIC that keeps it.
void PoolKeys::Withdraw(Pool& pool, std::list<SharedKey>::iterator key) {
  key->expires = key->is_ending = true;
  ++pool.withdrawing;
  adapter_.Withdraw(
      key->key, key->fenced.empty() ? Quiet::kYes : Quiet::kNo, pool.memory.bytes.size(),
      [this, &pool, key, is_first = true, is_forgotten = false](bool is_gone) mutable {
        if (is_forgotten) return;
        if (std::exchange(is_first, false)) --pool.withdrawing;
        changed_.insert(pool.region);
        is_forgotten = is_gone || key->fenced.empty();
        if (!is_forgotten) return;
        for (const GrantId grant : key->fenced) adapter_.EndRevoke(grant);
        pool.keys.erase(key);
        pool.refusal = {};
      });
}

}  // namespace fenceline::internal
