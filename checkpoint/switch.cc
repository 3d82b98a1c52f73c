#include "checkpoint/switch.h"

#include <cerrno>
#include <cstdio>
#include <set>

#include "checkpoint/catalog.h"
#include "checkpoint/markers.h"
#include "transport/base/errors.h"

namespace fenceline::internal::checkpoint {

Switch::Switch(const Tree& tree, Policy policy)
    : tree_(tree.Twin()),
      partials_(tree_),
      policy_(std::move(policy)),
      listing_(partials_.NewScratchFile()) {}

void Switch::Prepare(std::span<const Listing* const> parts) {
  Survey survey(tree_, policy_);
  Listing::Merge(parts, [&](const Record& record) {
    const Entry& entry = record.entry;
    listing_.Add(record);
    ++entries_;
    if (IsRoot(entry) && entry.kind != EntryKind::kFolderEnd) {
      roots_.push_back({.entry = entry, .part = {}});
      if (entry.kind == EntryKind::kFolder && policy_.Merges(entry)) roots_.back().part = 0;
    }
    if (std::optional<uint64_t>& part = roots_.back().part)
      part = DigestOf(Encode(*part, entry.path))[0];
    survey.Try(entry);
    Check(record);
    const bool is_renamed = entry.kind == EntryKind::kLink ||
                            (entry.kind == EntryKind::kFile && record.staged == Staged::kInPartial);
    if (is_renamed) tree_.RequireRemovable(entry.path);
  });
  listing_.Flush();
}

void Switch::Run(std::span<const Listing* const> parts,
                 const std::function<void(const Listing&)>& on_in_place) {
  Prepare(parts);
  try {
    Mark();
    Survey survey(tree_, policy_);
    bool has_deleted = false;
    bool is_shared = false;
    listing_.ForEach([&](const Record& record) {
      const Entry& entry = record.entry;
      if (IsRoot(entry)) is_shared = entry.kind != EntryKind::kFolder || policy_.Merges(entry);
      for (const std::string& path : survey.Add(entry)) {
        tree_.Remove(path);
        has_deleted = true;
      }
      Apply(record, is_shared);
    });
    listing_.ForEach([&](const Record& record) { Finish(record.entry, has_deleted); });
    // What was recorded of these names no longer holds.
    if (tree_.Find(kCatalogFolder)) {
      for (const Root& root : roots_) {
        tree_.Remove(ReceiptPath(root.entry.path));
        tree_.Remove(RemnantPath(root.entry.path));
      }
    }
    Sync();
    if (on_in_place) on_in_place(listing_);
    Unmark();
  } catch (const Error& error) {
    throw Error(Failure(error.code(),
                        "{}. The checkpoint in {} is incomplete until it is received again",
                        error.what(), Quoted(tree_.path())));
  }
  for (const Root& root : roots_) {
    if (!root.part && root.entry.kind == EntryKind::kFolder) partials_.Sweep(root.entry.path);
  }
}

void Switch::Check(const Record& record) {
  const Entry& entry = record.entry;
  if (entry.kind != EntryKind::kFile) return;
  const bool is_partial = record.staged == Staged::kInPartial;
  const std::string partial = is_partial ? PartialName(entry.path) : "";
  const auto [folder, name] =
      is_partial ? std::pair(partials_.folder(), partial.c_str()) : tree_.Place(entry.path);
  struct stat status{};
  if (fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) != 0 ||
      StampOfStaged(status) != record.stamp ||
      (record.staged == Staged::kInPlace && (status.st_mode & 07777) != entry.mode)) {
    ChangedHere(entry.path);
  }
}

void Switch::Mark() {
  for (const auto& [root, part] : roots_)
    tree_.Open(MarkerOf(root.path, part), O_RDONLY | O_CREAT | kFileFlags);
  Sync();
  for (const auto& [root, part] : roots_) {
    if (root.kind != EntryKind::kFolder) continue;
    const std::optional<struct stat> status = tree_.Find(root.path);
    if (status && !S_ISDIR(status->st_mode) && policy_.extras == Extras::kDelete)
      tree_.Remove(root.path);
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
    for (const auto& [name, is_folder] : tree_.List(root.path)) {
      if (name == marker || WithoutPart(name) == marker) tree_.Remove(root.path + "/" + name);
    }
    // Only now, as its permissions may forbid removing the marker.
    SetMode(root);
  }
  Sync();
  for (const auto& [name, is_folder] : tree_.List(".")) {
    if (ours.contains(name) || ours.contains(WithoutPart(name))) tree_.Remove(name);
  }
  Sync();
}

void Switch::Apply(const Record& record, bool is_shared) {
  const Entry& entry = record.entry;
  if (entry.kind == EntryKind::kFolder) MakeFolder(entry);
  if (entry.kind == EntryKind::kFolder || entry.kind == EntryKind::kFolderEnd) return;
  if (is_shared) {
    // Another receiver may have come for the same file.
    partials_.ReleaseFiles();
    partials_.ClaimFile(entry.path);
    Check(record);
  }
  if (record.staged == Staged::kInPlaceOtherMode) SetMode(entry);
  if (record.staged != Staged::kInPartial) return;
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
void Switch::Finish(const Entry& entry, bool has_deleted) {
  if (entry.kind != EntryKind::kFolderEnd) {
    if (has_deleted && !tree_.Find(entry.path)) FileError("find", entry.path);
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

}  // namespace fenceline::internal::checkpoint
