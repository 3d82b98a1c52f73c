#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/partials.h"
#include "checkpoint/survey.h"

namespace fenceline::checkpoint {

// With more entries, one sync of the file system is faster than one for each.
inline constexpr size_t kSyncEachUpTo = 16;

// Where the checked and synced bytes of a file wait.
struct Staged {
  uint8_t is_in_place = 0;  // The file that is there is the same.
  uint64_t stamp = 0;
};

// Tells whether somebody else has written to a file. It leaves out ctime, which we change
// ourselves.
uint64_t StampOfStaged(const struct stat& status);

// Collects a checkpoint's entries as they arrive, and then puts them in the place of the old one.
// Markers stand from before the first change until the last is synced. Failures are thrown.
class Switch {
 public:
  Switch(Tree& tree, const Partials& partials, Extras extras);

  // `staged` has an element for each entry.
  void Add(const std::vector<Entry>& entries, const std::vector<Staged>& staged);
  void Run();

 private:
  struct Root {
    Entry entry;
    // Of a folder that is merged: a digest of the paths that we bring.
    std::optional<uint64_t> part;
  };

  void ForEach(const std::function<void(const Entry&, const Staged&)>& visit) const;
  void Check(const Entry& entry, const Staged& staged);
  void Mark();
  void Unmark();
  void Apply(const Entry& entry, const Staged& staged);
  void Finish(const Entry& entry);
  void MakeFolder(const Entry& entry);
  void SetMode(const Entry& entry);
  // Syncs the markers, and whatever has happened to the entries.
  void Sync();

  Tree& tree_;
  const Partials& partials_;
  const Extras extras_;
  // The entries wait in a file, so that memory does not grow with their number.
  const internal::Descriptor file_;
  std::vector<size_t> batch_bytes_;
  uint64_t file_bytes_ = 0;
  size_t entries_ = 0;
  std::vector<Root> roots_;
  // For a small checkpoint: what Sync() syncs, besides the folder itself.
  std::vector<internal::Descriptor> touched_;
};

}  // namespace fenceline::checkpoint
