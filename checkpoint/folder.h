// The folder that a checkpoint arrives in. Failures are thrown, and name the file.
//
// Each file is written under a name of ours in the partial folder, and stays there until the whole
// checkpoint has arrived. Those files are the record of progress: what they hold is compared, not
// trusted.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/switch.h"

namespace fenceline::checkpoint {

class Folder {
 public:
  struct Outcome {
    uint64_t size = 0;
    uint8_t unchanged = 0;
  };

  Folder(const std::string& path, Extras extras);

  // Starts a checkpoint, and gives up any that was under way.
  void Start();
  // Looks at entries that are to come, so that a refusal comes before any bytes do.
  void Preview(const std::vector<Entry>& entries);

  // Starts a batch, and returns what is held of each of its files.
  std::vector<Held> Begin(std::vector<Entry> entries);
  std::string Digests(uint32_t entry, uint64_t first_block);
  // Any number of threads may call this at once, while nothing else is called.
  void Write(uint64_t offset, Bytes bytes) const;
  // Syncs the batch. There is an outcome for each file.
  void Commit(const std::vector<Outcome>& outcomes);

  // Gives all that was committed its names.
  void Publish();

 private:
  struct File {
    uint32_t entry = 0;
    uint64_t base = 0;
    std::string partial;
    Held held = {};
    uint64_t whole_stamp = 0;  // From before it was compared.
  };

  void Inspect(File& file);
  void NotePartials() const;
  internal::Descriptor OpenFile(const File& file, bool whole);
  [[noreturn]] void OnSyncFailed(std::string_view path) const;

  const Extras extras_;
  Tree tree_;
  Partials partials_;
  std::optional<Survey> preview_;
  std::optional<Switch> switch_;
  std::vector<Entry> entries_;
  std::vector<File> files_;
};

}  // namespace fenceline::checkpoint
