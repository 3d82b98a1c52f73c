// The empty files that stand while a checkpoint takes the place of another.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "checkpoint/tree.h"

namespace fenceline::internal::checkpoint {

// Each root has its own, and so has each part that is merged into one, so that no other
// checkpoint's success takes it away. `part` is a digest of the part's paths.
std::string MarkerOf(std::string_view root, std::optional<uint64_t> part = {});
// For the marker of a part, that of its root. Any other name is returned as it is.
std::string WithoutPart(std::string_view name);

// The markers that stand in the tree's own folder, each WithoutPart().
std::set<std::string> MarkersAmongRoots(Tree& tree);

// Throws kInvalidArgument, and names the marker.
[[noreturn]] void RefuseMarked(std::string_view marker);

// Looks for markers outside of what is sent. It reads each folder once.
class MarkerCheck {
 public:
  // Refuses `source` if it, or a folder above it, has its marker beside it. With `follow`, the same
  // goes for what it leads to.
  void Require(const std::string& source, bool follow);

 private:
  void RequireUpFrom(std::filesystem::path path);

  // By folder, and then by WithoutPart().
  std::map<std::filesystem::path, std::map<std::string, std::string>> markers_;
};

}  // namespace fenceline::internal::checkpoint
