#include "tools/checkpoint/folder.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>

#include "transport/base/errors.h"
#include "transport/base/files.h"
#include "transport/base/text.h"

namespace fenceline::tools {
namespace {

using internal::Descriptor;

constexpr std::string_view kPartialVersion = "fenceline partial 1\n";
constexpr int kFolderFlags = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
constexpr int kFileFlags = O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
// With more entries, one sync of the file system is faster than one for each.
constexpr size_t kSyncEachUpTo = 16;

std::string PartialName(const Entry& entry) {
  const Digest digest = DigestOf(entry.path);
  return fmt::format("{:016x}{:016x}", digest[0], digest[1]);
}

// Several receivers may share a folder. Each holds byte 0 of the version file for reading, and for
// each file that it is writing a byte that follows from the file's name. A length of zero is all.
bool LockRange(int file, int type, off_t start, off_t length, int command = F_OFD_SETLK) {
  flock range{.l_type = static_cast<short>(type),
              .l_whence = SEEK_SET,
              .l_start = start,
              .l_len = length,
              .l_pid = 0};
  return fcntl(file, command, &range) == 0 || (errno != EAGAIN && errno != EACCES);
}

void CheckEntry(const Entry& entry) {
  const std::vector<std::string_view> names = internal::Split(entry.path, '/');
  const auto is_odd = [](std::string_view name) {
    return name.empty() || name == "." || name == "..";
  };
  if (names.empty() || names.front() == kPartialFolder || std::ranges::any_of(names, is_odd) ||
      entry.path.size() > kMaxPathBytes ||
      (entry.path + entry.target).find('\0') != std::string::npos ||
      entry.kind > EntryKind::kFolderEnd || entry.mode > 01777 || entry.size > kUnknownSize) {
    throw Error(internal::Failure(
        Code::kRefused, "the sender's entry '{}' is malformed, or leads outside the folder",
        internal::Printable(entry.path)));
  }
}

}  // namespace

Folder::Folder(const std::string& path) : path_(path) {
  std::error_code ignored;
  std::filesystem::create_directories(path, ignored);
  root_ = Descriptor(open(path.c_str(), kFolderFlags & ~O_NOFOLLOW));
  if (!root_) FileError("receive into", path);
  // Another receiver may be removing it just now.
  struct stat status{};
  do {
    OpenPartialFolder();
  } while (!version_ || (fstat(version_.get(), &status) == 0 && status.st_nlink == 0));
  std::array<std::byte, 64> text{};
  const ptrdiff_t count = internal::ReadAt(version_.get(), 0, text);
  if (count == 0 && !internal::WriteAt(version_.get(), 0, Bytes(kPartialVersion)))
    FileError("write in", path);
  if (count == 0 || Bytes(text.data(), std::max<ptrdiff_t>(count, 0)).text() == kPartialVersion)
    return;
  throw Error(internal::Failure(
      Code::kUnsupported,
      "'{}/{}' was left by a newer release; use that, or remove it to start afresh",
      internal::Printable(path), kPartialFolder));
}

void Folder::OpenPartialFolder() {
  if (mkdirat(root_.get(), kPartialFolder, 0700) != 0 && errno != EEXIST)
    FileError("write in", path_);
  const int partials = openat(root_.get(), kPartialFolder, kFolderFlags);
  const int version =
      partials >= 0 ? openat(partials, "version", O_RDWR | O_CREAT | kFileFlags, 0600) : -1;
  const int error = version < 0 ? errno : 0;
  partials_ = Descriptor(partials);
  version_ = Descriptor(version);
  errno = error;
  if (!version_ && error != ENOENT) FileError("use", path_ + "/" + kPartialFolder);
  if (version_) LockRange(version_.get(), F_RDLCK, 0, 1, F_OFD_SETLKW);
}

Folder::~Folder() {
  std::error_code error;
  const std::filesystem::directory_iterator listing(path_ + "/" + kPartialFolder, error);
  if (!LockRange(version_.get(), F_WRLCK, 0, 0)) return;
  size_t count = 0;
  for (auto at = listing; at != decltype(at)() && count < 2; at.increment(error)) ++count;
  if (count != 1) return;
  unlinkat(partials_.get(), "version", 0);
  unlinkat(root_.get(), kPartialFolder, AT_REMOVEDIR);
}

void Folder::Claim(const Entry& entry) const {
  if (LockRange(version_.get(), F_WRLCK, static_cast<off_t>(DigestOf(entry.path)[0] >> 2) + 1, 1))
    return;
  throw Error(internal::Failure(Code::kBusy,
                                "another receiver is writing '{}'; give each its own folder",
                                internal::Printable(entry.path)));
}

std::pair<int, const char*> Folder::Place(const Entry& entry) {
  const size_t slash = entry.path.rfind('/');
  if (slash == std::string::npos) return {root_.get(), entry.path.c_str()};
  const std::string_view wanted = std::string_view(entry.path).substr(0, slash);
  if (wanted != parent_path_) {
    Descriptor at;
    for (const std::string_view name : internal::Split(wanted, '/')) {
      Descriptor next(openat(at ? at.get() : root_.get(), std::string(name).c_str(), kFolderFlags));
      if (!next) FileError("reach the folder of", entry.path);
      at = std::move(next);
    }
    parent_ = std::move(at);
    parent_path_ = wanted;
  }
  return {parent_.get(), &entry.path[slash + 1]};
}

// It stays open to us until it has all its entries, also if an earlier run has closed it.
void Folder::MakeFolder(const Entry& entry) {
  const auto [parent, name] = Place(entry);
  if (mkdirat(parent, name, 0700) == 0) return;
  struct stat status{};
  if (errno != EEXIST || fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW) != 0)
    FileError("make", entry.path);
  if (!S_ISDIR(status.st_mode)) {
    throw Error(internal::Failure(Code::kUnavailable,
                                  "'{}' exists, and is not a folder; move it away",
                                  internal::Printable(entry.path)));
  }
  if ((status.st_mode & 0700) != 0700 &&
      fchmodat(parent, name, (status.st_mode & 07777) | 0700, AT_SYMLINK_NOFOLLOW) != 0) {
    FileError("write in", entry.path);
  }
}

Held Folder::Inspect(const Entry& entry, const std::string& partial) {
  const auto [parent, name] = Place(entry);
  struct stat whole{};
  const bool exists = fstatat(parent, name, &whole, AT_SYMLINK_NOFOLLOW) == 0;
  if (exists && S_ISDIR(whole.st_mode)) errno = EISDIR;
  if (exists ? S_ISDIR(whole.st_mode) : errno != ENOENT) FileError("write", entry.path);
  struct stat status{};
  if (fstatat(partials_.get(), partial.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0) {
    // A run may have ended between giving it its permissions and its name.
    if (fchmodat(partials_.get(), partial.c_str(), 0600, 0) != 0) FileError("resume", entry.path);
    return {.bytes = std::min<uint64_t>(status.st_size, entry.size), .is_whole = 0};
  }
  const bool may_match = exists && S_ISREG(whole.st_mode) &&
                         static_cast<uint64_t>(whole.st_size) == entry.size &&
                         whole.st_uid == geteuid() && (whole.st_mode & S_IRUSR) != 0;
  return may_match ? Held{.bytes = entry.size, .is_whole = 1} : Held();
}

std::vector<Held> Folder::Begin(std::vector<Entry> entries) {
  LockRange(version_.get(), F_UNLCK, 1, 0);
  entries_ = std::move(entries);
  files_.clear();
  std::vector<Held> held;
  uint64_t base = 0;
  for (uint32_t index = 0; index < entries_.size(); ++index) {
    const Entry& entry = entries_[index];
    CheckEntry(entry);
    if (entry.kind == EntryKind::kFolder) MakeFolder(entry);
    if (entry.kind <= EntryKind::kLink) Claim(entry);
    if (entry.kind != EntryKind::kFile) continue;
    errno = EFBIG;
    if (entry.size > kUnknownSize - base) FileError("write", entry.path);
    const std::string partial = PartialName(entry);
    held.push_back(Inspect(entry, partial));
    files_.push_back({.entry = index, .base = base, .partial = partial, .held = held.back()});
    base += entry.size;
  }
  return held;
}

Descriptor Folder::OpenFile(const File& file, bool whole) {
  const Entry& entry = entries_[file.entry];
  const auto [parent, name] =
      whole ? Place(entry) : std::pair(partials_.get(), file.partial.c_str());
  Descriptor opened(openat(parent, name, (whole ? O_RDONLY : O_RDWR | O_CREAT) | kFileFlags, 0600));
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
        openat(partials_.get(), file->partial.c_str(), O_WRONLY | O_CREAT | kFileFlags, 0600));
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
  std::vector<bool> in_place(entries_.size());
  for (size_t i = 0; i < files_.size(); ++i) {
    const Entry& entry = entries_[files_[i].entry];
    const bool whole = outcomes[i].unchanged != 0 && files_[i].held.is_whole != 0;
    in_place[files_[i].entry] = whole;
    const Descriptor file = OpenFile(files_[i], whole);
    if ((!whole && ftruncate(file.get(), static_cast<off_t>(outcomes[i].size)) != 0) ||
        fchmod(file.get(), entry.mode) != 0) {
      FileError("write", entry.path);
    }
    if (sync_each && fsync(file.get()) != 0) OnSyncFailed(entry.path);
  }
  if (!sync_each && syncfs(partials_.get()) != 0) OnSyncFailed(path_);
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (!in_place[i]) Publish(entries_[i], sync_each);
    if (sync_each && fsync(Place(entries_[i]).first) != 0)
      FileError("sync the folder of", entries_[i].path);
  }
  if (!sync_each && syncfs(root_.get()) != 0) FileError("sync", path_);
  entries_.clear();
  files_.clear();
}

// The kernel says it only once, and keeps the lost pages in its cache, where they would match.
void Folder::OnSyncFailed(std::string_view path) const {
  const int error = errno;
  for (const File& file : files_) unlinkat(partials_.get(), file.partial.c_str(), 0);
  errno = error;
  FileError("sync", path);
}

void Folder::Publish(const Entry& entry, bool sync_each) {
  if (entry.kind == EntryKind::kFolder) return;
  const auto [parent, name] = Place(entry);
  if (entry.kind == EntryKind::kFolderEnd) {
    const Descriptor folder(openat(parent, name, kFolderFlags));
    if (!folder || fchmod(folder.get(), entry.mode) != 0 ||
        (sync_each && fsync(folder.get()) != 0)) {
      FileError("set the permissions of", entry.path);
    }
    return;
  }
  // A link has a name of its own, so that a partial file is never one.
  const std::string partial = PartialName(entry) + (entry.kind == EntryKind::kLink ? ".link" : "");
  if (entry.kind == EntryKind::kLink) {
    unlinkat(partials_.get(), partial.c_str(), 0);
    if (symlinkat(entry.target.c_str(), partials_.get(), partial.c_str()) != 0)
      FileError("make", entry.path);
  }
  if (renameat(partials_.get(), partial.c_str(), parent, name) != 0) FileError("write", entry.path);
}

}  // namespace fenceline::tools
