#include "checkpoint/folder.h"

#include <algorithm>
#include <cerrno>
#include <map>

#include "transport/base/files.h"

namespace fenceline::checkpoint {

using internal::Descriptor;

Folder::Folder(const std::string& path, Extras extras)
    : extras_(extras), tree_(path), partials_(tree_) {}

void Folder::Start() {
  partials_.ReleaseFiles();
  partials_.ReleaseRoots();
  entries_.clear();
  files_.clear();
  preview_.emplace(tree_, extras_);
  switch_.emplace(tree_, partials_, extras_);
}

void Folder::Preview(const std::vector<Entry>& entries) {
  for (const Entry& entry : entries) {
    if (IsRoot(entry) && entry.kind == EntryKind::kFolder)
      partials_.ClaimRoot(entry.path, extras_ == Extras::kKeep);
    preview_.value().Try(entry);
  }
}

void Folder::Inspect(File& file) {
  const Entry& entry = entries_[file.entry];
  struct stat status{};
  if (fstatat(partials_.folder(), file.partial.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0) {
    // It has its own permissions if an earlier run had all of it.
    if (fchmodat(partials_.folder(), file.partial.c_str(), 0600, 0) != 0)
      FileError("resume", entry.path);
    file.held = {.bytes = std::min<uint64_t>(status.st_size, entry.size), .is_whole = 0};
    return;
  }
  const std::optional<struct stat> whole = tree_.Find(entry.path);
  if (whole && S_ISREG(whole->st_mode) && static_cast<uint64_t>(whole->st_size) == entry.size &&
      whole->st_uid == geteuid() && (whole->st_mode & S_IRUSR) != 0) {
    file.held = {.bytes = entry.size, .is_whole = 1};
    file.whole_stamp = StampOfStaged(*whole);
  }
}

void Folder::NotePartials() const {
  std::map<std::string, std::string> names;
  for (const File& file : files_) {
    const Entry& entry = entries_[file.entry];
    if (!IsRoot(entry)) names[entry.path.substr(0, entry.path.find('/'))] += file.partial;
  }
  for (const auto& [root, joined] : names) partials_.Note(root, joined);
}

std::vector<Held> Folder::Begin(std::vector<Entry> entries) {
  partials_.ReleaseFiles();
  entries_ = std::move(entries);
  files_.clear();
  std::vector<Held> held;
  uint64_t base = 0;
  for (uint32_t index = 0; index < entries_.size(); ++index) {
    const Entry& entry = entries_[index];
    if (entry.kind != EntryKind::kFile) continue;
    partials_.ClaimFile(entry.path);
    errno = EFBIG;
    if (entry.size > kUnknownSize - base) FileError("write", entry.path);
    files_.push_back({.entry = index, .base = base, .partial = PartialName(entry.path)});
    Inspect(files_.back());
    held.push_back(files_.back().held);
    base += entry.size;
  }
  // In a folder that is merged, a partial file that we have no use for may be another sender's.
  if (extras_ != Extras::kKeep) NotePartials();
  return held;
}

Descriptor Folder::OpenFile(const File& file, bool whole) {
  const Entry& entry = entries_[file.entry];
  if (whole) return tree_.Open(entry.path, O_RDONLY | kFileFlags);
  Descriptor opened(
      openat(partials_.folder(), file.partial.c_str(), O_RDWR | O_CREAT | kFileFlags, 0600));
  if (!opened) FileError("open", entry.path);
  return opened;
}

std::string Folder::Digests(uint32_t entry, uint64_t first_block) {
  const auto file = std::ranges::lower_bound(files_, entry, {}, &File::entry);
  if (file == files_.end() || first_block > file->held.bytes / kBlockBytes) return {};
  const Descriptor opened = OpenFile(*file, file->held.is_whole != 0);
  std::vector<std::byte> block(std::min(kBlockBytes, file->held.bytes));
  std::string digests;
  for (uint64_t offset = first_block * kBlockBytes;
       offset < std::min(file->held.bytes, (first_block + kMaxDigestsPerCall) * kBlockBytes);
       offset += kBlockBytes) {
    const ptrdiff_t count =
        internal::ReadAt(opened.get(), offset,
                         std::span(block).first(std::min(kBlockBytes, file->held.bytes - offset)));
    if (count < 0) FileError("read", entries_[file->entry].path);
    digests += Bytes(DigestOf({block.data(), static_cast<size_t>(count)})).text();
  }
  return digests;
}

void Folder::Write(uint64_t offset, Bytes bytes) const {
  while (!bytes.empty()) {
    // The last that starts here or before, which passes over empty files.
    const auto after = std::ranges::upper_bound(files_, offset, {}, &File::base);
    const File* file = after == files_.begin() ? nullptr : &*std::prev(after);
    if (file == nullptr || offset - file->base >= entries_[file->entry].size) {
      throw Error({Code::kRefused, "the sender wrote beyond its files"});
    }
    const Entry& entry = entries_[file->entry];
    const size_t count = std::min<uint64_t>(bytes.size(), entry.size - (offset - file->base));
    const Descriptor opened(
        openat(partials_.folder(), file->partial.c_str(), O_WRONLY | O_CREAT | kFileFlags, 0600));
    if (!opened || !internal::WriteAt(opened.get(), offset - file->base, bytes.first(count)))
      FileError("write", entry.path);
    offset += count;
    bytes = bytes.subspan(count);
  }
}

void Folder::Commit(const std::vector<Outcome>& outcomes) {
  if (outcomes.size() != files_.size())
    throw Error({Code::kRefused, "the sender's batch is malformed"});
  const bool sync_each = entries_.size() <= kSyncEachUpTo;
  std::vector<Staged> staged(entries_.size());
  for (size_t i = 0; i < files_.size(); ++i) {
    const Entry& entry = entries_[files_[i].entry];
    const bool whole = outcomes[i].unchanged != 0 && files_[i].held.is_whole != 0;
    const Descriptor file = OpenFile(files_[i], whole);
    if (!whole && (ftruncate(file.get(), static_cast<off_t>(outcomes[i].size)) != 0 ||
                   fchmod(file.get(), entry.mode) != 0)) {
      FileError("write", entry.path);
    }
    if (sync_each && fsync(file.get()) != 0) OnSyncFailed(entry.path);
    staged[files_[i].entry] = {.is_in_place = static_cast<uint8_t>(whole),
                               .stamp = files_[i].whole_stamp};
  }
  if (!sync_each && syncfs(partials_.folder()) != 0) OnSyncFailed(tree_.path());
  // Only now, as a file server sets the times when the bytes reach it.
  for (const File& file : files_) {
    if (staged[file.entry].is_in_place != 0) continue;
    struct stat status{};
    if (fstatat(partials_.folder(), file.partial.c_str(), &status, AT_SYMLINK_NOFOLLOW) != 0)
      FileError("write", entries_[file.entry].path);
    staged[file.entry].stamp = StampOfStaged(status);
  }
  switch_.value().Add(entries_, staged);
  entries_.clear();
  files_.clear();
}

// The kernel says it only once, and keeps the lost pages in its cache, where they would match.
void Folder::OnSyncFailed(std::string_view path) const {
  const int error = errno;
  for (const File& file : files_) unlinkat(partials_.folder(), file.partial.c_str(), 0);
  errno = error;
  FileError("sync", path);
}

void Folder::Publish() {
  switch_.value().Run();
  // Another receiver may have them while this one takes its leave.
  partials_.ReleaseFiles();
  partials_.ReleaseRoots();
}

}  // namespace fenceline::checkpoint
