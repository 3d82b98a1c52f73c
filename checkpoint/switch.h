#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/partials.h"
#include "checkpoint/survey.h"

namespace fenceline::internal::checkpoint {

// With more entries, one sync of the file system is faster than one for each.
inline constexpr size_t kSyncEachUpTo = 16;

// Puts a checkpoint that has arrived in the place of the old one. Markers stand from before the
// first change until the last is synced. Failures are thrown.
class Switch {
 public:
  Switch(const Tree& tree, Policy policy);

  // The caller holds the claims to their roots.
  // `on_in_place` gets all of them as one, while the markers still stand.
  void Run(std::span<const Listing* const> parts,
           const std::function<void(const Listing&)>& on_in_place = {});

 private:
  struct Root {
    Entry entry;
    // Of a folder that is merged: a digest of the paths that we bring.
    std::optional<uint64_t> part;
  };

  void Prepare(std::span<const Listing* const> parts);
  void Check(const Record& record);
  void Mark();
  void Unmark();
  void Apply(const Record& record, bool is_shared);
  void Finish(const Entry& entry, bool has_deleted);
  void MakeFolder(const Entry& entry);
  void SetMode(const Entry& entry);
  // Syncs the markers, and whatever has happened to the entries.
  void Sync();

  Tree tree_;
  const Partials partials_;
  const Policy policy_;
  Listing listing_;
  size_t entries_ = 0;
  std::vector<Root> roots_;
  // For a small checkpoint: what Sync() syncs, besides the folder itself.
  std::vector<Descriptor> touched_;
};

}  // namespace fenceline::internal::checkpoint
