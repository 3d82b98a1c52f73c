#include "checkpoint/switch.h"

#include <cerrno>
#include <cstdio>
#include <set>

#include "checkpoint/markers.h"
#include "transport/base/errors.h"
#include "transport/base/files.h"
#include "transport/base/text.h"
#include "transport/base/wire.h"

namespace fenceline::checkpoint {

using internal::Descriptor;

uint64_t StampOfStaged(const struct stat& status) {
  return DigestOf(internal::Encode(status.st_ino, status.st_size, status.st_mtim.tv_sec,
                                   status.st_mtim.tv_nsec))[0];
}

Switch::Switch(Tree& tree, const Partials& partials, Extras extras)
    : tree_(tree), partials_(partials), extras_(extras), file_(partials.NewScratchFile()) {}

void Switch::Add(const std::vector<Entry>& entries, const std::vector<Staged>& staged) {
  std::string encoded;
  for (const Entry& entry : entries) {
    EncodeEntry(entry, encoded);
    if (IsRoot(entry) && entry.kind != EntryKind::kFolderEnd) {
      const bool is_merged = extras_ == Extras::kKeep && entry.kind == EntryKind::kFolder;
      roots_.push_back({.entry = entry, .part = {}});
      if (is_merged) roots_.back().part = 0;
    }
    if (roots_.empty()) continue;
    if (std::optional<uint64_t>& part = roots_.back().part)
      part = DigestOf(internal::Encode(*part, entry.path))[0];
  }
  std::string batch = internal::Encode(encoded);
  for (const Staged& each : staged) internal::Writer{batch}(each.is_in_place, each.stamp);
  if (!internal::WriteAt(file_.get(), file_bytes_, Bytes(batch)))
    FileError("write in", tree_.path());
  batch_bytes_.push_back(batch.size());
  file_bytes_ += batch.size();
  entries_ += entries.size();
}

void Switch::ForEach(const std::function<void(const Entry&, const Staged&)>& visit) const {
  uint64_t offset = 0;
  for (const size_t bytes : batch_bytes_) {
    std::vector<std::byte> batch(bytes);
    if (internal::ReadAt(file_.get(), offset, batch) != std::ssize(batch))
      FileError("read in", tree_.path());
    offset += bytes;
    internal::Reader reader(Bytes(batch).text());
    std::string_view encoded;
    reader(encoded);
    for (const Entry& entry : DecodeEntries(encoded)) {
      Staged staged;
      reader(staged.is_in_place, staged.stamp);
      visit(entry, staged);
    }
  }
}

void Switch::Run() {
  Survey before(tree_, extras_);
  ForEach([&](const Entry& entry, const Staged& staged) {
    before.Try(entry);
    Check(entry, staged);
    const bool is_renamed = entry.kind == EntryKind::kLink ||
                            (entry.kind == EntryKind::kFile && staged.is_in_place == 0);
    if (is_renamed) tree_.RequireRemovable(entry.path);
  });
  before.End();
  try {
    Mark();
    Survey survey(tree_, extras_);
    ForEach([&](const Entry& entry, const Staged& staged) {
      for (const std::string& path : survey.Add(entry)) tree_.Remove(path);
      Apply(entry, staged);
    });
    ForEach([&](const Entry& entry, const Staged& /*staged*/) { Finish(entry); });
    Sync();
    Unmark();
  } catch (const Error& error) {
    throw Error(internal::Failure(
        error.code(), "{}. The checkpoint in '{}' is incomplete until it is received again",
        error.what(), internal::Printable(tree_.path(), kMaxPathBytes)));
  }
  for (const Root& root : roots_) {
    if (extras_ != Extras::kKeep) partials_.Sweep(root.entry.path);
  }
}

void Switch::Check(const Entry& entry, const Staged& staged) {
  if (entry.kind != EntryKind::kFile) return;
  const std::string partial = PartialName(entry.path);
  const auto [folder, name] = staged.is_in_place != 0
                                  ? tree_.Place(entry.path)
                                  : std::pair(partials_.folder(), partial.c_str());
  struct stat status{};
  if (fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
      StampOfStaged(status) == staged.stamp) {
    return;
  }
  throw Error(internal::Failure(Code::kBusy,
                                "another program or receiver changed '{}' after it had arrived; "
                                "stop that, and send it again",
                                internal::Printable(entry.path, kMaxPathBytes)));
}

void Switch::Mark() {
  for (const auto& [root, part] : roots_)
    tree_.Open(MarkerOf(root.path, part), O_RDONLY | O_CREAT | kFileFlags);
  Sync();
  for (const auto& [root, part] : roots_) {
    if (root.kind != EntryKind::kFolder) continue;
    const std::optional<struct stat> status = tree_.Find(root.path);
    if (status && !S_ISDIR(status->st_mode) && extras_ == Extras::kDelete) tree_.Remove(root.path);
    MakeFolder(root);
    // For a reader that is given only that folder.
    tree_.Open(root.path + "/" + MarkerOf(root.path, part), O_RDONLY | O_CREAT | kFileFlags);
    if (entries_ <= kSyncEachUpTo) touched_.push_back(tree_.Open(root.path, kFolderFlags));
  }
  Sync();
}

// A part answers only for itself. A whole root has also replaced whatever any part left half done.
void Switch::Unmark() {
  std::set<std::string> ours;
  for (const auto& [root, part] : roots_) ours.insert(MarkerOf(root.path, part));
  for (const auto& [root, part] : roots_) {
    if (root.kind != EntryKind::kFolder) continue;
    const std::string marker = MarkerOf(root.path, part);
    for (const std::string& name : tree_.List(root.path)) {
      if (name == marker || WithoutPart(name) == marker) tree_.Remove(root.path + "/" + name);
    }
    // Only now, as its permissions may forbid removing the marker.
    SetMode(root);
  }
  Sync();
  for (const std::string& name : tree_.List(".")) {
    if (ours.contains(name) || ours.contains(WithoutPart(name))) tree_.Remove(name);
  }
  Sync();
}

void Switch::Apply(const Entry& entry, const Staged& staged) {
  if (entry.kind == EntryKind::kFolder) MakeFolder(entry);
  if (entry.kind == EntryKind::kFolder || entry.kind == EntryKind::kFolderEnd) return;
  // A receiver that merges into the same folder may have come for the same file.
  partials_.ReleaseFiles();
  partials_.ClaimFile(entry.path);
  Check(entry, staged);
  if (staged.is_in_place != 0) {
    SetMode(entry);
    return;
  }
  // A link has a name of its own, so that a partial file is never one.
  const bool is_link = entry.kind == EntryKind::kLink;
  const std::string partial = PartialName(entry.path) + (is_link ? ".link" : "");
  if (is_link) {
    unlinkat(partials_.folder(), partial.c_str(), 0);
    if (symlinkat(entry.target.c_str(), partials_.folder(), partial.c_str()) != 0)
      FileError("make", entry.path);
  }
  const auto [parent, name] = tree_.Place(entry.path);
  if (renameat(partials_.folder(), partial.c_str(), parent, name) != 0)
    FileError("write", entry.path);
}

// After the last deletion. A folder gets its permissions once we have looked at all that it holds.
void Switch::Finish(const Entry& entry) {
  if (entry.kind != EntryKind::kFolderEnd) {
    if (!tree_.Find(entry.path)) FileError("find", entry.path);
  } else if (!IsRoot(entry)) {
    SetMode(entry);
  } else if (entries_ <= kSyncEachUpTo) {
    touched_.push_back(tree_.Open(entry.path, kFolderFlags));
  }
}

// It stays open to us until it has all its entries.
void Switch::MakeFolder(const Entry& entry) {
  const auto [parent, name] = tree_.Place(entry.path);
  if (mkdirat(parent, name, 0700) == 0) return;
  if (errno != EEXIST) FileError("make", entry.path);
  const std::optional<struct stat> status = tree_.Find(entry.path);
  errno = ENOTDIR;
  if (!status || !S_ISDIR(status->st_mode)) FileError("make", entry.path);
  tree_.OpenUp(entry.path, *status, 0700);
}

void Switch::SetMode(const Entry& entry) {
  Descriptor opened =
      tree_.Open(entry.path, entry.kind == EntryKind::kFile ? O_RDONLY | kFileFlags : kFolderFlags);
  struct stat status{};
  if (fstat(opened.get(), &status) != 0 ||
      ((status.st_mode & 07777) != entry.mode && fchmod(opened.get(), entry.mode) != 0 &&
       !IsOthersToChmod(status))) {
    FileError("set the permissions of", entry.path);
  }
  if (entries_ <= kSyncEachUpTo) touched_.push_back(std::move(opened));
}

void Switch::Sync() {
  for (const Descriptor& each : std::exchange(touched_, {})) {
    if (fsync(each.get()) != 0) FileError("sync", tree_.path());
  }
  if ((entries_ <= kSyncEachUpTo ? fsync(tree_.root()) : syncfs(tree_.root())) != 0)
    FileError("sync", tree_.path());
}

}  // namespace fenceline::checkpoint
