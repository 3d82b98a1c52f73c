#pragma once

#include <set>
#include <string>
#include <vector>

#include "checkpoint/protocol.h"
#include "checkpoint/tree.h"

namespace fenceline::checkpoint {

// What becomes of the names in a folder that its new version lacks.
enum class Extras : uint8_t { kRefuse, kDelete, kKeep };

// Compares a checkpoint's entries with what is there, and throws if they cannot take its place.
class Survey {
 public:
  Survey(Tree& tree, Extras extras) : tree_(tree), extras_(extras) { tree.Forget(); }

  // For each entry in turn. Returns the paths that have to be deleted for it.
  std::vector<std::string> Add(const Entry& entry);
  // In the place of Add(), for a dry run. It also throws if those paths cannot be deleted.
  void Try(const Entry& entry);
  // After the last.
  void End() const;

 private:
  struct OpenFolder {
    std::string path;
    std::set<std::string> unclaimed;
  };

  void Look(const Entry& entry, const struct stat& status);
  std::vector<std::string> Leave();

  Tree& tree_;
  const Extras extras_;
  std::vector<OpenFolder> open_;
};

}  // namespace fenceline::checkpoint
