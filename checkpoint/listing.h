// A checkpoint's entries, kept in a file so that memory does not grow with their number. Failures
// are thrown.
#pragma once

#include <sys/stat.h>

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/entry.h"
#include "transport/base/descriptor.h"

namespace fenceline::internal::checkpoint {

// Where the checked and synced bytes of a file wait.
enum class Staged : uint8_t {
  kInPartial,
  kInPlace,           // The file that is there is the same.
  kInPlaceOtherMode,  // But for its permissions.
};

struct Record {
  Entry entry;
  uint32_t rank = kNoRank;  // Of its sender. A folder that several have sent has none.
  Staged staged = Staged::kInPartial;
  uint64_t stamp = 0;
};

using VisitRecord = std::function<void(const Record&)>;

// Tells whether somebody else has written to a file. It leaves out ctime, which we change
// ourselves.
uint64_t StampOfStaged(const struct stat& status);

// Reads the records between two offsets of a file.
class RecordReader {
 public:
  RecordReader(int file, uint64_t begin, uint64_t end) : file_(file), next_(begin), end_(end) {}

  // Returns false at the end.
  bool Next();
  const Record& record() const { return record_; }
  // Of the record that Next() reads.
  uint64_t offset() const { return next_; }

 private:
  std::string_view Take(size_t bytes);

  const int file_;
  uint64_t next_;
  const uint64_t end_;
  std::string buffer_;
  size_t taken_ = 0;
  Record record_;
};

// It is a series of trees, each of one root. A folder's names are in order, and a root may come
// again with others.
class Listing {
 public:
  // The records start at `begin`.
  explicit Listing(Descriptor file, uint64_t begin = 0)
      : file_(std::move(file)), begin_(begin), end_(begin) {}

  // Throws if it is out of its place. Call Flush() before reading.
  void Add(const Record& record);
  void Flush();
  bool is_inside_folder() const { return !open_.empty(); }

  int file() const { return file_.get(); }
  uint64_t end() const { return end_; }
  RecordReader From(uint64_t offset) const { return {file_.get(), offset, end_}; }
  void ForEach(const VisitRecord& visit) const;
  // For records that were read from `offset`, and whose paths are as they were.
  void Rewrite(uint64_t offset, std::span<const Record> records) const;

  // Visits them all as one series, in which each root comes once. Only a folder may be in several.
  static void Merge(std::span<const Listing* const> listings, const VisitRecord& visit);

 private:
  struct OpenFolder {
    std::string path;
    std::string last;  // Of the paths in it.
  };

  void Place(const Entry& entry);

  const Descriptor file_;
  const uint64_t begin_;
  uint64_t end_;
  std::string unwritten_;
  std::vector<OpenFolder> open_;
  std::vector<uint64_t> trees_;  // Where each starts.
};

Descriptor NewMemoryFile();

// The error for a path that two senders, or one twice, would bring.
Status SentTwice(std::string_view path, uint32_t rank, uint32_t other_rank);

}  // namespace fenceline::internal::checkpoint
