#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

#include "transport/base/clock.h"

namespace fenceline::internal {

// Folds `values` into `hash`.
uint64_t Mix(uint64_t hash, std::initializer_list<uint64_t> values);

// What happened in a run: always as a hash, and as text if that is wanted.
class Trace {
 public:
  enum class Sort : uint8_t { kStep, kFault, kEvent, kWork, kBegin, kEnd, kViolation };

  struct Entry {
    Duration time{};
    uint32_t node = 0;  // Zero for the whole cluster.
    Sort sort = Sort::kStep;
    uint64_t span = 0;  // Pairs a kBegin with its kEnd.
    std::string text;
  };

  explicit Trace(bool keeps_text) : keeps_text_(keeps_text) {}

  // The hash covers the entry and `facts`, never the text, so `describe` runs only if that is
  // kept.
  template <typename Describe>
  void Note(Entry entry, std::initializer_list<uint64_t> facts, const Describe& describe) {
    hash_ = Mix(Mix(hash_, {static_cast<uint64_t>(entry.time.count()), entry.node,
                            static_cast<uint64_t>(entry.sort), entry.span}),
                facts);
    if (!keeps_text_) return;
    entry.text = describe();
    entries_.push_back(std::move(entry));
  }

  uint64_t hash() const { return hash_; }
  // A line for each entry.
  std::string Timeline() const;
  // In the Trace Event format, which Perfetto opens.
  std::string Json() const;

 private:
  bool keeps_text_;
  uint64_t hash_ = 0;
  std::vector<Entry> entries_;
};

}  // namespace fenceline::internal
