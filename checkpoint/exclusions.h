#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace fenceline::internal::checkpoint {

// Patterns for what is left out of a checkpoint, and left alone where that arrives.
class Exclusions {
 public:
  // If the checkpoint `is_named`, patterns are about what its folder holds. Throws
  // kInvalidArgument.
  Exclusions(const std::vector<std::string>& patterns, bool is_named);
  Exclusions() = default;

  void Add(const Exclusions& others) {
    patterns_.insert(others.patterns_.begin(), others.patterns_.end());
  }
  bool empty() const { return patterns_.empty(); }
  // No pattern hides a marker.
  bool Matches(std::string_view path, bool is_folder) const;

 private:
  struct Pattern {
    std::vector<std::string> names;
    bool only_folders = false;
    auto operator<=>(const Pattern&) const = default;
  };

  void Parse(const std::string& typed, bool is_named);

  std::set<Pattern> patterns_;
};

}  // namespace fenceline::internal::checkpoint
