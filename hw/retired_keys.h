// For a NIC that may give a withdrawn key's number out again, and knows memory by its pointers. A
// fenced peer's late write would then fit the next key to the same bytes.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "hw/key.h"

namespace fenceline::internal {

// For jobs, on any thread.
class RetiredKeys {
 public:
  // A number may come back after this many further ones were retired.
  static constexpr size_t kRemembered = 4096;
  // How often to register memory again whose key Recurs().
  static constexpr int kTries = 8;

  // `make_decoy` gives a key that reaches nothing of value, or null.
  explicit RetiredKeys(std::function<std::unique_ptr<Key>()> make_decoy)
      : make_decoy_(std::move(make_decoy)) {}

  // Withdraws a key of that many bytes, and occupies its number. As Key::Retire().
  [[nodiscard]] bool Retire(Key& key, size_t bytes);
  // Whether a retired key fits this new one. Then retire that too, and make another.
  bool Recurs(RemoteKey key, size_t bytes);

 private:
  struct Record {
    uint64_t address = 0;
    size_t bytes = 0;
    std::unique_ptr<Key> decoy;
  };
  using Records = std::multimap<uint64_t, Record>;

  static bool Overlaps(const Record& record, uint64_t address, size_t bytes) {
    return record.address < address + bytes && address < record.address + record.bytes;
  }

  // Keeps a decoy under that number, if the NIC gives it out at once.
  void Occupy(uint64_t number);

  const std::function<std::unique_ptr<Key>()> make_decoy_;
  std::mutex mutex_;  // It is never held during a command.
  Records records_;
  std::deque<Records::iterator> by_age_;
};

Status KeysRecur();

}  // namespace fenceline::internal
