// One sender's part of a checkpoint, where it arrives. Failures are thrown, and name the file.
//
// Each file is written under a name of ours in the partial folder, and stays there until the whole
// checkpoint has arrived. Those files are the record of progress: what they hold is compared, not
// trusted.
#pragma once

#include <atomic>
#include <optional>
#include <shared_mutex>
#include <string>
#include <vector>

#include "checkpoint/partials.h"
#include "checkpoint/protocol.h"
#include "checkpoint/survey.h"

namespace fenceline::internal::checkpoint {

// Write() and Close() may be called beside the others, which are for one thread at a time.
class Part {
 public:
  struct Options {
    uint32_t rank = kNoRank;
    Extras extras = Extras::kRefuse;
    bool is_dry_run = false;
    // The root whose files may have the blocks of those that are new here.
    std::string previous = {};
  };
  // Of the batch.
  struct Block {
    uint32_t file = 0;
    uint64_t offset = 0;
    uint32_t bytes = 0;
    Fingerprint print = {};
  };

  Part(const Tree& tree, Options options);

  void List(const std::vector<Entry>& entries);
  const Listing& listing() const { return listing_; }
  bool has_committed_all() const {
    return !listing_.is_inside_folder() && committed_ == listing_.end();
  }

  // Starts a batch of the next entries. Returns for each of its files how many bytes there are to
  // compare with.
  std::vector<uint64_t> Begin(uint64_t batch, size_t entries);
  // Returns whether each is here already. If so it must not be written. A file's come in order.
  std::vector<bool> Reuse(std::span<const Block> blocks);
  // `offset` counts through the batch's files, end to end. Returns false if it has ended.
  bool Write(uint64_t batch, uint64_t offset, Bytes bytes);
  // Syncs the batch. `last_size` is for a file whose size was unknown. Returns for each file
  // whether it was in place.
  std::vector<bool> Commit(uint64_t last_size);
  // Nothing is written from now on.
  void Close();

  // Of all that is committed. The same files, once they are in place, give it again.
  uint64_t stamp() const { return stamp_; }
  api::Progress progress() const;

 private:
  struct File {
    uint32_t record = 0;
    uint64_t start = 0;  // In the batch.
    uint64_t partial_bytes = 0;
    // An older version, which may have some of its blocks.
    std::string old_path = {};
    uint64_t old_bytes = 0;
    uint64_t old_stamp = 0;
    uint32_t old_mode = 0;
    // That has its name and size. So its first `same_bytes` are not copied until a block differs.
    bool may_stay = false;
    uint64_t same_bytes = 0;
  };
  struct Opened {
    const File* file = nullptr;
    Descriptor old = {};
    Descriptor partial = {};
  };

  const Entry& EntryOf(const File& file) const { return records_[file.record].entry; }
  void Inspect(File& file, bool has_partials);
  bool ReuseOne(File& file, const Block& block, Opened& opened);
  bool Holds(int descriptor, const Block& block);
  Descriptor OpenPartial(const File& file) const;
  void CopySameStart(const File& file, int partial);
  void Stage(const File& file, uint64_t size, bool syncs);
  [[noreturn]] void OnSyncFailed(std::string_view path) const;

  const Options options_;
  Tree tree_;
  const Partials partials_;
  Listing listing_;
  uint64_t committed_ = 0;  // Where the batch starts in the listing.
  uint64_t batch_end_ = 0;
  bool is_shared_ = false;  // Other receivers may write under the root that is being sent.

  // Begin(), Commit() and Close() exclude the others.
  std::shared_mutex mutex_;
  std::optional<uint64_t> batch_;
  bool is_closed_ = false;
  std::vector<Record> records_;
  std::vector<File> files_;
  std::vector<std::byte> block_;
  uint64_t bytes_before_batch_ = 0;
  uint64_t stamp_ = options_.rank;

  std::atomic<uint64_t> total_bytes_ = 0;
  std::atomic<uint64_t> files_done_ = 0;
  std::atomic<uint64_t> bytes_done_ = 0;
  std::atomic<uint64_t> bytes_written_ = 0;
};

}  // namespace fenceline::internal::checkpoint
