#include "checkpoint/listing.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <deque>
#include <map>

#include "transport/base/errors.h"
#include "transport/base/files.h"

namespace fenceline::internal::checkpoint {
namespace {

constexpr size_t kListingBufferBytes = size_t{16} << 10;
constexpr const char* kListOfFiles = "the list of the checkpoint's files";

void EncodeRecord(const Record& record, std::string& to) {
  const size_t start = to.size();
  Writer{to}(uint32_t{0}, record.rank, record.staged, record.stamp);
  EncodeEntry(record.entry, to);
  Store(&to[start], static_cast<uint32_t>(to.size() - start - sizeof(uint32_t)));
}

[[noreturn]] void DamagedListing() {
  errno = EBADMSG;
  FileError("read", kListOfFiles);
}

[[noreturn]] void OutOfPlace(std::string_view path) {
  throw Error(Failure(Code::kRefused, "the peer's entry {} is out of its place", Quoted(path)));
}

using Readers = std::vector<RecordReader*>;

// Each is at one and the same path. It is left at the last record of that.
void MergeOnePath(const Readers& readers, const VisitRecord& visit) {
  Record first = readers.front()->record();
  for (const RecordReader* reader : std::span(readers).subspan(1)) {
    const Record& other = reader->record();
    if (first.entry.kind != EntryKind::kFolder || other.entry.kind != EntryKind::kFolder)
      throw Error(SentTwice(first.entry.path, readers.front()->record().rank, other.rank));
    if (other.rank != first.rank) first.rank = kNoRank;
  }
  visit(first);
  if (first.entry.kind != EntryKind::kFolder) return;
  if (readers.size() == 1) {
    RecordReader& only = *readers.front();
    do {
      if (!only.Next()) DamagedListing();
      visit(only.record());
    } while (only.record().entry.path != first.entry.path);
    return;
  }
  std::map<std::string, Readers> ahead;
  for (Readers advancing = readers;;) {
    for (RecordReader* reader : advancing) {
      if (!reader->Next()) DamagedListing();
      const Entry& entry = reader->record().entry;
      if (entry.kind != EntryKind::kFolderEnd) ahead[entry.path].push_back(reader);
    }
    if (ahead.empty()) break;
    advancing = std::move(ahead.extract(ahead.begin()).mapped());
    MergeOnePath(advancing, visit);
  }
  first.entry.kind = EntryKind::kFolderEnd;
  visit(first);
}

}  // namespace

uint64_t StampOfStaged(const struct stat& status) {
  const std::array<int64_t, 4> fields{static_cast<int64_t>(status.st_ino), status.st_size,
                                      status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
  return DigestOf(fields)[0];
}

Descriptor NewMemoryFile() {
  Descriptor file(memfd_create("fenceline-listing", MFD_CLOEXEC));
  if (!file) FileError("make", kListOfFiles);
  return file;
}

Status SentTwice(std::string_view path, uint32_t rank, uint32_t other_rank) {
  std::string who = "two senders, or one twice, send";
  if (rank != kNoRank && other_rank != kNoRank) {
    who = rank == other_rank ? fmt::format("rank {} twice sends", rank)
                             : fmt::format("ranks {} and {} both send", std::min(rank, other_rank),
                                           std::max(rank, other_rank));
  }
  return Failure(Code::kRefused,
                 "{} {}; send each path once, and give the others names of their own or exclude it",
                 who, Quoted(path));
}

std::string_view RecordReader::Take(size_t bytes) {
  if (bytes > end_ - next_ || bytes > 3 * kMaxPathBytes) DamagedListing();
  if (buffer_.size() - taken_ < bytes) {
    buffer_.resize(std::min<uint64_t>(kListingBufferBytes, end_ - next_));
    taken_ = 0;
    const ptrdiff_t count = ReadAt(file_, next_, std::as_writable_bytes(std::span(buffer_)));
    if (count < 0) FileError("read", kListOfFiles);
    if (count < std::ssize(buffer_)) DamagedListing();
  }
  next_ += bytes;
  return std::string_view(buffer_).substr(std::exchange(taken_, taken_ + bytes), bytes);
}

bool RecordReader::Next() {
  if (next_ == end_) return false;
  Reader fields(Take(Load<uint32_t>(Take(sizeof(uint32_t)).data())));
  fields(record_.rank, record_.staged, record_.stamp);
  DecodeEntry(fields, record_.entry);
  if (!fields.complete()) DamagedListing();
  return true;
}

void Listing::Place(const Entry& entry) {
  const std::string_view inside = open_.empty() ? std::string_view() : open_.back().path;
  if (entry.kind == EntryKind::kFolderEnd) {
    if (entry.path != inside) OutOfPlace(entry.path);
    open_.pop_back();
    return;
  }
  const size_t slash = IsRoot(entry) ? 0 : entry.path.rfind('/');
  if (std::string_view(entry.path).substr(0, slash) != inside) OutOfPlace(entry.path);
  if (open_.empty()) {
    trees_.push_back(end_ + unwritten_.size());
  } else {
    if (entry.path <= open_.back().last) OutOfPlace(entry.path);
    open_.back().last = entry.path;
  }
  if (entry.kind == EntryKind::kFolder) open_.push_back({.path = entry.path, .last = {}});
}

void Listing::Add(const Record& record) {
  Place(record.entry);
  EncodeRecord(record, unwritten_);
  if (unwritten_.size() >= kListingBufferBytes) Flush();
}

void Listing::Flush() {
  if (!WriteAt(file_.get(), end_, Bytes(unwritten_))) FileError("write", kListOfFiles);
  end_ += unwritten_.size();
  unwritten_.clear();
}

void Listing::ForEach(const VisitRecord& visit) const {
  for (RecordReader reader = From(begin_); reader.Next();) visit(reader.record());
}

void Listing::Rewrite(uint64_t offset, std::span<const Record> records) const {
  std::string encoded;
  for (const Record& record : records) EncodeRecord(record, encoded);
  if (!WriteAt(file_.get(), offset, Bytes(encoded))) FileError("write", kListOfFiles);
}

void Listing::Merge(std::span<const Listing* const> listings, const VisitRecord& visit) {
  struct Extent {
    int file = -1;
    uint64_t begin = 0;
    uint64_t end = 0;
  };
  // Roots keep the order in which they were sent.
  std::vector<std::vector<Extent>> roots;
  std::map<std::string, size_t> places;
  for (const Listing* listing : listings) {
    const std::vector<uint64_t>& trees = listing->trees_;
    for (size_t i = 0; i < trees.size(); ++i) {
      const uint64_t end = i + 1 < trees.size() ? trees[i + 1] : listing->end_;
      RecordReader reader(listing->file(), trees[i], end);
      reader.Next();
      const auto [place, is_new] = places.try_emplace(reader.record().entry.path, roots.size());
      if (is_new) roots.emplace_back();
      roots[place->second].push_back({listing->file(), trees[i], end});
    }
  }
  for (const std::vector<Extent>& extents : roots) {
    std::deque<RecordReader> storage;
    Readers readers;
    for (const auto& [file, begin, end] : extents) {
      readers.push_back(&storage.emplace_back(file, begin, end));
      readers.back()->Next();
    }
    MergeOnePath(readers, visit);
  }
}

}  // namespace fenceline::internal::checkpoint
