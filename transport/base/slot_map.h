#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>
#include <vector>

#include "transport/base/check.h"

namespace fenceline::internal {

// An index and a version. The version changes on reuse, so a late event finds nothing. The
// default value names nothing.
template <typename Tag>
struct Id {
  uint32_t index = 0;
  uint32_t version = 0;

  // As one number, so that comparing takes no branch.
  auto operator<=>(const Id& other) const {
    return (uint64_t{index} << 32 | version) <=> (uint64_t{other.index} << 32 | other.version);
  }
  bool operator==(const Id&) const = default;
  explicit operator bool() const { return version != 0; }
  uint64_t Pack() const { return uint64_t{version} << 32 | index; }
  static Id Unpack(uint64_t packed) {
    return {static_cast<uint32_t>(packed), static_cast<uint32_t>(packed >> 32)};
  }
};

// Values by Id. It allocates only while it grows. Insert() moves the values, so hold ids.
template <typename Key, typename T>
class SlotMap {
 public:
  [[gnu::always_inline]] Key Insert(T value) {
    if (free_ == kNone) [[unlikely]]
      Grow();
    const uint32_t index = free_;
    Slot& slot = slots_[index];
    free_ = slot.next_free;
    slot.value = std::move(value);
    ++size_;
    return {index, ++slot.version};
  }

  T* Find(Key key) { return Has(key) && IsLive(key.version) ? &slots_[key.index].value : nullptr; }

  // For a key that must be live.
  T& operator[](Key key) {
    T* value = Find(key);
    FL_CHECK(value != nullptr);
    return *value;
  }

  // For a key that Insert() has returned, and that must be live.
  T Take(Key key) {
    FL_CHECK(Has(key));
    Slot& slot = slots_[key.index];
    T value = std::move(slot.value);
    if constexpr (!std::is_trivially_destructible_v<T>) slot.value = T{};
    ++slot.version;
    slot.next_free = std::exchange(free_, key.index);
    --size_;
    return value;
  }

  // The key now at `index`, or the default key.
  Key KeyAt(uint32_t index) const {
    if (index >= capacity_ || !IsLive(slots_[index].version)) return {};
    return {index, slots_[index].version};
  }

  // A snapshot in index order, so the caller may insert and take as it goes.
  std::vector<Key> Keys() const {
    std::vector<Key> keys;
    keys.reserve(size_);
    for (uint32_t index = 0; index < capacity_; ++index) {
      if (const Key key = KeyAt(index)) keys.push_back(key);
    }
    return keys;
  }

  template <typename Visit>
  void ForEach(const Visit& visit) const {
    for (const Slot& slot : slots_) {
      if (IsLive(slot.version)) visit(slot.value);
    }
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }

 private:
  static constexpr uint32_t kNone = UINT32_MAX;
  static bool IsLive(uint32_t version) { return version % 2 == 1; }

  bool Has(Key key) const {
    return key.index < capacity_ && slots_[key.index].version == key.version;
  }

  [[gnu::noinline]] void Grow() {
    free_ = capacity_++;
    slots_.emplace_back();
  }

  struct Slot {
    T value{};
    uint32_t version = 0;
    uint32_t next_free = kNone;
  };
  std::vector<Slot> slots_;
  uint32_t capacity_ = 0;
  uint32_t free_ = kNone;
  size_t size_ = 0;
};

}  // namespace fenceline::internal
