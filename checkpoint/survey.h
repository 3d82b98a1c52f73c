#pragma once

#include <string>
#include <vector>

#include "checkpoint/exclusions.h"
#include "checkpoint/listing.h"
#include "checkpoint/tree.h"

namespace fenceline::internal::checkpoint {

// What becomes of the names that a checkpoint lacks.
struct Policy {
  // Others may then write in that folder too.
  bool Merges(const Entry& folder) const { return extras == Extras::kKeep || folder.is_part != 0; }

  Extras extras = Extras::kRefuse;
  Exclusions spared = {};
};

// Compares a checkpoint's entries with what is there, and throws if they cannot take its place.
class Survey {
 public:
  Survey(Tree& tree, const Policy& policy) : tree_(tree), policy_(policy) { tree.Forget(); }

  // For each entry of a merged listing. Returns the paths that have to be deleted for it.
  std::vector<std::string> Add(const Entry& entry);
  // The same before anything is changed. It also throws if those paths cannot be deleted.
  std::vector<std::string> Try(const Entry& entry);

 private:
  struct OpenFolder {
    std::string path;
    bool exists = false;
    bool merges = false;
    Tree::Names unclaimed = {};
  };

  // Nothing if it is not there.
  std::optional<bool> FindWhetherFolder(const Entry& entry);
  std::vector<std::string> Replace(const Entry& entry);
  void Look(const Entry& entry);
  std::vector<std::string> Leave();
  // Adds the path, or if it holds anything that is spared, the rest. Returns whether it was all.
  bool AddExtra(const std::string& path, bool is_folder, std::vector<std::string>& extras);

  Tree& tree_;
  const Policy& policy_;
  std::vector<OpenFolder> open_;
};

// Tries them all. Each path that would be deleted goes to `on_deletion`.
void Preview(Tree& tree, const Policy& policy, std::span<const Listing* const> listings,
             const std::function<void(const std::string&)>& on_deletion = {});

}  // namespace fenceline::internal::checkpoint
