#include "soft/nic/keys.h"

#include <fmt/core.h>

#include <algorithm>

#include "soft/nic/direct.h"

namespace fenceline::nic {
namespace {

// Records rest this long, so that a stale key is refused rather than mistaken for a new one.
constexpr size_t kRestingKeys = 1024;

}  // namespace

uint32_t Keys::Allocate(KeyRecord::Kind kind, uint32_t domain) {
  std::deque<uint32_t>& free = FreeList(kind);
  uint32_t index = unused_;
  if (free.size() <= (reuses_at_once_ ? 0 : kRestingKeys) && unused_ < kMaxKeys) {
    // So that one process's key is seldom valid in another.
    At(unused_++ << 8).variant = static_cast<uint8_t>(fabric_.slot() + index * 37);
  } else if (!free.empty()) {
    index = free.front();
    free.pop_front();
  } else {
    return 0;
  }
  KeyRecord& record = At(index << 8);
  record.kind = kind;
  record.domain = domain;
  if (!reuses_at_once_) {
    ++record.variant;
  } else if (kind != KeyRecord::kRegion) {
    // The driver counts through all new keys, whatever this number's last one was.
    record.variant = ++windows_made_;
  }
  return index << 8 | record.variant;
}

void Keys::Publish(uint32_t key, uint32_t domain, const Range& range) {
  KeyRecord& record = At(key);
  record.domain = domain;
  record.access = range.access;
  record.first = range.first;
  record.length = range.length;
  record.host = range.host;
  record.lost_end.store(0, std::memory_order_relaxed);
  record.is_released.store(false, std::memory_order_relaxed);
  record.variant = static_cast<uint8_t>(key);
  record.key.store(key, std::memory_order_release);
}

void Keys::Withdraw(uint32_t key) {
  KeyRecord& record = At(key);
  if (const uint32_t valid = record.key.exchange(0); valid != 0) {
    record.last_withdrawn = valid;
    FenceCopies(fabric_, 0, valid);
  }
  if (record.region != 0) --At(std::exchange(record.region, 0) << 8).windows;
  record.pair = 0;
}

void Keys::Free(uint32_t key) {
  Withdraw(key);
  std::deque<uint32_t>& free = FreeList(std::exchange(At(key).kind, KeyRecord::kFree));
  free.insert(reuses_at_once_ ? free.begin() : free.end(), key >> 8);
}

void Keys::FreeAllOf(uint32_t domain) {
  for (uint32_t index = 1; index < unused_; ++index) {
    const KeyRecord& record = At(index << 8);
    if (record.kind != KeyRecord::kFree && record.domain == domain) Free(index << 8);
  }
}

bool Keys::MarkUnmapped(uint32_t key, uint64_t first, uint64_t end) const {
  KeyRecord& record = At(key);
  if (record.lost_end != 0) {
    if (first >= record.lost_first && end <= record.lost_end) return false;
    first = std::min<uint64_t>(first, record.lost_first);
    end = std::max<uint64_t>(end, record.lost_end);
  }
  record.lost_first = first;
  record.lost_end = end;
  return true;
}

std::string Keys::Bind(const Binding& binding, uint32_t domain, uint32_t pair) {
  const uint32_t key = binding.window << 8 | (binding.key & 0xff);
  KeyRecord& window = At(key);
  const bool type2 = window.kind == KeyRecord::kWindow2;
  if (!type2 && window.kind != KeyRecord::kWindow1) return "the window was deallocated";
  if (window.domain != domain) return "the window is of another protection domain";
  if (type2 && window.key != 0)
    return "a type 2 window must be invalidated before it is bound again";
  if (binding.length == 0) {
    if (type2) return "a type 2 window cannot be bound to no bytes";
    Withdraw(key);
    return {};
  }
  const bool zero_based = (binding.access & IBV_ACCESS_ZERO_BASED) != 0;
  if (zero_based && !type2) return "a type 1 window cannot be zero-based";
  const bool writes = (binding.access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) != 0;
  const auto judge = [&](unsigned access) {
    return AuthorizeLocal(fabric_.tables(), domain, binding.region_key, binding.address,
                          binding.length, access);
  };
  Judgement memory = judge(IBV_ACCESS_MW_BIND);
  if (memory.ok() && writes) memory = judge(IBV_ACCESS_LOCAL_WRITE);
  if (!memory.ok()) return memory.reason;
  Withdraw(key);
  window.region = binding.region_key >> 8;
  ++At(binding.region_key).windows;
  window.pair = type2 ? pair : 0;
  Publish(key, domain,
          {.first = zero_based ? 0 : binding.address,
           .length = binding.length,
           .host = memory.host,
           .access = binding.access});
  return {};
}

std::string Keys::Invalidate(uint32_t key, uint32_t domain) {
  const KeyRecord& record = At(key);
  const bool known = record.key == key || (record.key == 0 && record.variant == (key & 0xff));
  if (record.kind != KeyRecord::kWindow2 || record.domain != domain || !known) {
    return fmt::format("{:#x} is not the key of a type 2 window of this protection domain", key);
  }
  Withdraw(key);
  return {};
}

Judgement Keys::Resolve(std::span<const ibv_sge> list, uint32_t domain, unsigned access,
                        uint64_t offset, uint64_t bytes) {
  parts_.clear();
  for (const ibv_sge& entry : list) {
    if (entry.length == 0) continue;
    Judgement memory =
        AuthorizeLocal(fabric_.tables(), domain, entry.lkey, entry.addr, entry.length, access);
    if (!memory.ok()) return memory;
    const uint64_t skipped = std::min<uint64_t>(offset, entry.length);
    const uint64_t taken = std::min(bytes, entry.length - skipped);
    // NOLINTNEXTLINE(*-int-to-ptr)
    if (taken > 0) parts_.push_back({reinterpret_cast<void*>(memory.host + skipped), taken});
    offset -= skipped;
    bytes -= taken;
  }
  return {};
}

void Keys::Gather(std::byte* to) const {
  for (const iovec& part : parts_) {
    std::memcpy(to, part.iov_base, part.iov_len);
    to += part.iov_len;
  }
}

void Keys::Scatter(const std::byte* from) const {
  for (const iovec& part : parts_) {
    std::memcpy(part.iov_base, from, part.iov_len);
    from += part.iov_len;
  }
}

}  // namespace fenceline::nic
