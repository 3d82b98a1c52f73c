#include "checkpoint/part.h"

#include <algorithm>
#include <cerrno>
#include <map>
#include <mutex>

#include "checkpoint/switch.h"
#include "transport/base/files.h"

namespace fenceline::internal::checkpoint {
namespace {

// A smaller block costs no more to read than its sample.
constexpr size_t kSampleFromBytes = size_t{32} << 10;

}  // namespace

Part::Part(const Tree& tree, Options options)
    : options_(std::move(options)),
      tree_(tree.Twin(options_.is_dry_run)),
      partials_(tree_),
      listing_(options_.is_dry_run ? NewMemoryFile() : partials_.NewScratchFile()) {}

void Part::List(const std::vector<Entry>& entries) {
  for (const Entry& entry : entries) {
    listing_.Add({.entry = entry, .rank = options_.rank});
    if (entry.size != kUnknownSize) total_bytes_ += entry.size;
  }
  listing_.Flush();
}

void Part::Inspect(File& file, bool has_partials) {
  const Entry& entry = EntryOf(file);
  struct stat status{};
  const std::string partial = has_partials ? PartialName(entry.path) : "";
  if (has_partials &&
      fstatat(partials_.folder(), partial.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0) {
    // It has its own permissions if an earlier run had all of it.
    if (!options_.is_dry_run && fchmodat(partials_.folder(), partial.c_str(), 0600, 0) != 0)
      FileError("resume", entry.path);
    file.partial_bytes = status.st_size;
  }
  std::string path = entry.path;
  std::optional<struct stat> old = tree_.Find(path);
  file.may_stay = old && S_ISREG(old->st_mode) && old->st_uid == geteuid() &&
                  static_cast<uint64_t>(old->st_size) == entry.size &&
                  (old->st_mode & S_IRUSR) != 0;
  if (!old && !options_.previous.empty()) {
    path.replace(0, RootOf(path).size(), options_.previous);
    // That only saves work, so nothing that is wrong with it matters.
    static_cast<void>(Caught([&] { old = tree_.Find(path); }));
  }
  if (!old || !S_ISREG(old->st_mode)) return;
  file.old_path = std::move(path);
  file.old_bytes = old->st_size;
  file.old_stamp = StampOfStaged(*old);
  file.old_mode = old->st_mode & 07777;
}

std::vector<uint64_t> Part::Begin(uint64_t batch, size_t entries) {
  const std::scoped_lock lock(mutex_);
  if (is_closed_ || batch_ || entries > kMaxBatchEntries) ProtocolError();
  RecordReader reader = listing_.From(committed_);
  records_.clear();
  while (records_.size() < entries) {
    if (!reader.Next()) ProtocolError();
    records_.push_back(reader.record());
  }
  batch_end_ = reader.offset();
  tree_.Forget();
  files_.clear();
  const bool has_partials = partials_.has_files();
  std::map<std::string, std::string> notes;
  std::vector<uint64_t> held;
  uint64_t start = 0;
  for (uint32_t index = 0; index < records_.size(); ++index) {
    const Entry& entry = records_[index].entry;
    if (IsRoot(entry))
      is_shared_ = entry.kind != EntryKind::kFolder || Policy{options_.extras}.Merges(entry);
    if (entry.kind != EntryKind::kFile) continue;
    // A partial file of a shared root that we have no use for may be another receiver's.
    if (!is_shared_) notes[std::string(RootOf(entry.path))] += PartialName(entry.path);
    if (is_shared_ && !options_.is_dry_run) partials_.ClaimFile(entry.path);
    errno = EFBIG;
    if (entry.size > kUnknownSize - start) FileError("write", entry.path);
    File& file = files_.emplace_back(File{.record = index, .start = start});
    Inspect(file, has_partials);
    held.push_back(std::max(file.partial_bytes, file.old_bytes));
    start += entry.size;
  }
  for (const auto& [root, names] : notes) {
    if (!options_.is_dry_run) partials_.Note(root, names);
  }
  batch_ = batch;
  bytes_before_batch_ = bytes_done_;
  return held;
}

Descriptor Part::OpenPartial(const File& file) const {
  const std::string& path = EntryOf(file).path;
  const int flags = options_.is_dry_run ? O_RDONLY : O_RDWR | O_CREAT;
  Descriptor opened(
      openat(partials_.folder(), PartialName(path).c_str(), flags | kFileFlags, 0600));
  if (!opened && !options_.is_dry_run) FileError("write", path);
  return opened;
}

// What cannot be read is sent. If it holds the block, that is then in `block_`.
bool Part::Holds(int descriptor, const Block& block) {
  if (block.bytes >= kSampleFromBytes) {
    uint64_t sample = 0;
    ReadAt(descriptor, block.offset + Fingerprint::SampleOffset(block.bytes),
           std::as_writable_bytes(std::span(&sample, 1)));
    if (sample != block.print.sample) return false;
  }
  if (block_.size() < block.bytes) block_.resize(block.bytes);
  const std::span bytes = std::span(block_).first(block.bytes);
  return ReadAt(descriptor, block.offset, bytes) == block.bytes &&
         DigestOf(bytes) == block.print.digest;
}

bool Part::ReuseOne(File& file, const Block& block, Opened& opened) {
  if (opened.file != &file) opened = {.file = &file};
  const uint64_t end = block.offset + block.bytes;
  const auto is_in_old = [&] {
    if (end > file.old_bytes) return false;
    if (!opened.old) {
      static_cast<void>(
          Caught([&] { opened.old = tree_.Open(file.old_path, O_RDONLY | kFileFlags); }));
    }
    return opened.old && Holds(opened.old.get(), block);
  };
  const auto partial = [&] {
    if (!opened.partial) opened.partial = OpenPartial(file);
    return opened.partial.get();
  };
  const bool goes_on = file.may_stay && block.offset == file.same_bytes;
  if (goes_on && is_in_old()) {
    file.same_bytes = end;
    return true;
  }
  if (end <= file.partial_bytes && Holds(partial(), block)) return true;
  if (goes_on || !is_in_old()) return false;
  if (!options_.is_dry_run && !WriteAt(partial(), block.offset, Bytes(block_).first(block.bytes)))
    FileError("write", EntryOf(file).path);
  return true;
}

std::vector<bool> Part::Reuse(std::span<const Block> blocks) {
  const std::shared_lock lock(mutex_);
  if (!batch_) ProtocolError();
  Opened opened;
  std::vector<bool> reused;
  for (const Block& block : blocks) {
    if (block.file >= files_.size() || block.bytes > kBlockBytes) ProtocolError();
    File& file = files_[block.file];
    const uint64_t size = EntryOf(file).size;
    if (block.offset > size || block.bytes > size - block.offset) ProtocolError();
    reused.push_back(ReuseOne(file, block, opened));
    if (reused.back()) bytes_done_ += block.bytes;
  }
  return reused;
}

bool Part::Write(uint64_t batch, uint64_t offset, Bytes bytes) {
  const std::shared_lock lock(mutex_);
  if (batch_ != batch) return false;
  if (options_.is_dry_run) ProtocolError();
  while (!bytes.empty()) {
    // The last that starts here or before, which passes over empty files.
    const auto after = std::ranges::upper_bound(files_, offset, {}, &File::start);
    if (after == files_.begin()) ProtocolError();
    const File& file = *std::prev(after);
    const Entry& entry = EntryOf(file);
    if (offset - file.start >= entry.size) ProtocolError();
    const size_t count = std::min<uint64_t>(bytes.size(), entry.size - (offset - file.start));
    const Descriptor opened = OpenPartial(file);
    if (!WriteAt(opened.get(), offset - file.start, bytes.first(count)))
      FileError("write", entry.path);
    offset += count;
    bytes = bytes.subspan(count);
    bytes_done_ += count;
    bytes_written_ += count;
  }
  return true;
}

void Part::CopySameStart(const File& file, int partial) {
  const Descriptor old = tree_.Open(file.old_path, O_RDONLY | kFileFlags);
  block_.resize(kBlockBytes);
  for (uint64_t offset = 0; offset < file.same_bytes; offset += kBlockBytes) {
    const auto bytes = std::span(block_).first(std::min(kBlockBytes, file.same_bytes - offset));
    const ptrdiff_t count = ReadAt(old.get(), offset, bytes);
    if (count < 0) FileError("read", file.old_path);
    if (!WriteAt(partial, offset, bytes.first(count))) FileError("write", file.old_path);
  }
  struct stat status{};
  if (fstat(old.get(), &status) != 0 || StampOfStaged(status) != file.old_stamp)
    ChangedHere(file.old_path);
}

void Part::Stage(const File& file, uint64_t size, bool syncs) {
  const Record& record = records_[file.record];
  const std::string& path = record.entry.path;
  Descriptor opened;
  if (record.staged != Staged::kInPartial) {
    if (file.partial_bytes > 0) unlinkat(partials_.folder(), PartialName(path).c_str(), 0);
    if (syncs) opened = tree_.Open(path, O_RDONLY | kFileFlags);
  } else {
    opened = OpenPartial(file);
    if (file.same_bytes > 0) CopySameStart(file, opened.get());
    if ((file.partial_bytes > size && ftruncate(opened.get(), static_cast<off_t>(size)) != 0) ||
        fchmod(opened.get(), record.entry.mode) != 0) {
      FileError("write", path);
    }
  }
  if (syncs && fsync(opened.get()) != 0) OnSyncFailed(path);
}

std::vector<bool> Part::Commit(uint64_t last_size) {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(batch_, std::nullopt) || last_size >= kUnknownSize) ProtocolError();
  uint64_t bytes = 0;
  std::vector<bool> in_place;
  for (const File& file : files_) {
    Record& record = records_[file.record];
    if (record.entry.size == kUnknownSize) total_bytes_ += record.entry.size = last_size;
    bytes += record.entry.size;
    in_place.push_back(file.may_stay && file.same_bytes == record.entry.size);
    if (!in_place.back()) continue;
    record.staged =
        file.old_mode == record.entry.mode ? Staged::kInPlace : Staged::kInPlaceOtherMode;
    record.stamp = file.old_stamp;
  }
  const uint64_t start = std::exchange(committed_, batch_end_);
  if (options_.is_dry_run) return in_place;
  if (bytes != bytes_done_ - bytes_before_batch_) ProtocolError();
  const bool sync_each = files_.size() <= kSyncEachUpTo;
  for (const File& file : files_) Stage(file, EntryOf(file).size, sync_each);
  if (!sync_each && syncfs(partials_.folder()) != 0) OnSyncFailed(tree_.path());
  // Only now, as a file server sets the times when the bytes reach it.
  for (const File& file : files_) {
    Record& record = records_[file.record];
    if (record.staged != Staged::kInPartial) continue;
    struct stat status{};
    const std::string partial = PartialName(record.entry.path);
    if (fstatat(partials_.folder(), partial.c_str(), &status, AT_SYMLINK_NOFOLLOW) != 0)
      FileError("write", record.entry.path);
    if (static_cast<uint64_t>(status.st_size) != record.entry.size) ChangedHere(record.entry.path);
    record.stamp = StampOfStaged(status);
  }
  listing_.Rewrite(start, records_);
  for (const Record& record : records_) {
    std::string text = Encode(stamp_, record.stamp);
    EncodeEntry(record.entry, text);
    stamp_ = DigestOf(text)[0];
  }
  partials_.ReleaseFiles();
  files_done_ += files_.size();
  // There may be thousands of parts that wait for the last.
  records_ = std::vector<Record>();
  files_ = std::vector<File>();
  block_ = std::vector<std::byte>();
  return in_place;
}

// The kernel says it only once, and keeps the lost pages in its cache, where they would match.
void Part::OnSyncFailed(std::string_view path) const {
  const int error = errno;
  for (const File& file : files_)
    unlinkat(partials_.folder(), PartialName(EntryOf(file).path).c_str(), 0);
  errno = error;
  FileError("sync", path);
}

void Part::Close() {
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
  batch_.reset();
  partials_.ReleaseFiles();
}

api::Progress Part::progress() const {
  return {.files = files_done_,
          .bytes = bytes_done_,
          .total_bytes = total_bytes_,
          .bytes_sent = bytes_written_};
}

}  // namespace fenceline::internal::checkpoint
