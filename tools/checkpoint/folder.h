// The folder that a checkpoint arrives in. Failures are thrown, and name the file.
//
// Every path is walked from the folder's own descriptor, one name at a time, following no link. So
// nothing that a peer sends leads outside. A file is written under a name of ours in the partial
// folder, and those files are the whole record of progress: what they hold is compared, not
// trusted.
#pragma once

#include <string>
#include <vector>

#include "tools/checkpoint/protocol.h"
#include "transport/base/descriptor.h"

namespace fenceline::tools {

class Folder {
 public:
  struct Outcome {
    uint64_t size = 0;
    uint8_t unchanged = 0;
  };

  explicit Folder(const std::string& path);
  // Removes the partial folder, if it is empty and no other receiver uses it.
  ~Folder();

  // Starts a batch: makes its folders, and returns what is held of each of its files.
  std::vector<Held> Begin(std::vector<Entry> entries);
  std::string Digests(uint32_t entry, uint64_t first_block);
  // Any number of threads may call this at once, while nothing else is called.
  void Write(uint64_t offset, Bytes bytes) const;
  // Syncs the batch and gives its files their names. There is an outcome for each file.
  void Commit(const std::vector<Outcome>& outcomes);

 private:
  struct File {
    uint32_t entry = 0;
    uint64_t base = 0;
    std::string partial;
    Held held;
  };

  void OpenPartialFolder();
  void Claim(const Entry& entry) const;
  // The folder that holds the entry, and its name there.
  std::pair<int, const char*> Place(const Entry& entry);
  void MakeFolder(const Entry& entry);
  Held Inspect(const Entry& entry, const std::string& partial);
  internal::Descriptor OpenFile(const File& file, bool whole);
  [[noreturn]] void OnSyncFailed(std::string_view path) const;
  void Publish(const Entry& entry, bool sync_each);

  const std::string path_;
  internal::Descriptor root_;
  internal::Descriptor partials_;
  internal::Descriptor version_;
  std::string parent_path_;
  internal::Descriptor parent_;
  std::vector<Entry> entries_;
  std::vector<File> files_;
};

}  // namespace fenceline::tools
