// What happened in a run: always as a hash, and as text if that is wanted.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "transport/base/clock.h"

namespace fenceline::internal {

// Folds `values` into `hash`.
uint64_t Mix(uint64_t hash, std::initializer_list<uint64_t> values);
uint64_t HashOf(std::string_view text);

class Trace {
 public:
  enum class Sort : uint8_t {
    kStep,   // What was done to the cluster.
    kFault,  // A rule of a device has struck.
    kEvent,
    kWork,
    kBegin,
    kEnd,
    kViolation,
    kDetail,  // No story has it.
  };
  enum class Text : uint8_t { kNone, kKept, kPrinted };

  struct Entry {
    Duration time{};
    uint32_t node = 0;  // Zero for the whole cluster.
    Sort sort = Sort::kStep;
    uint64_t span = 0;     // Pairs a kBegin with its kEnd.
    Duration length = {};  // Of a step that lasts.
    std::string text = {};
  };

  // What is printed goes to standard error as it happens, and is kept too.
  explicit Trace(Text text) : text_(text) {}

  bool keeps_text() const { return text_ != Text::kNone; }
  // Nodes count from 1.
  void Name(uint32_t node, std::string_view name);

  // The hash covers the entry and `facts`, never the text, so `describe` runs only if that is
  // kept.
  template <typename Describe>
  void Note(Entry entry, std::initializer_list<uint64_t> facts, const Describe& describe) {
    hash_ = Mix(Mix(hash_, {static_cast<uint64_t>(entry.time.count()), entry.node,
                            static_cast<uint64_t>(entry.sort), entry.span}),
                facts);
    if (!keeps_text()) return;
    entry.text = describe();
    Keep(std::move(entry));
  }
  // The hash leaves it out.
  void Keep(Entry entry);

  uint64_t hash() const { return hash_; }
  // A line for each entry.
  std::string Timeline() const;
  // The few lines that matter, up to the first violation.
  std::string Story() const;
  // In the Trace Event format, which Perfetto opens.
  std::string Json() const;
  // The first line in which they differ, as each has it.
  std::optional<std::string> Difference(const Trace& other) const;

 private:
  std::string_view Who(uint32_t node) const;
  std::string LineOf(const Entry& entry) const;

  Text text_;
  uint64_t hash_ = 0;
  std::vector<std::string> names_;
  size_t longest_name_ = 0;
  std::vector<Entry> entries_;
};

}  // namespace fenceline::internal
