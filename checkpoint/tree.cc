#include "checkpoint/tree.h"

#include <dirent.h>

#include <cerrno>
#include <filesystem>
#include <memory>

#include "checkpoint/entry.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal::checkpoint {

namespace {

constexpr unsigned kDescribed = STATX_TYPE | STATX_MNT_ID;

// In a sticky folder, only its owner may remove another user's name.
bool ProtectsNamesOfOthers(int folder) {
  struct stat status{};
  if (fstat(folder, &status) != 0 || (status.st_mode & S_ISVTX) == 0) return false;
  // O_NOATIME takes the same right: to be the owner, or to have CAP_FOWNER.
  return !Descriptor(openat(folder, ".", kFolderFlags | O_NOATIME));
}

bool IsFolder(int folder, const dirent& entry) {
  struct stat status{};
  if (entry.d_type != DT_UNKNOWN) return entry.d_type == DT_DIR;
  const auto* name = static_cast<const char*>(entry.d_name);
  return fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) == 0 && S_ISDIR(status.st_mode);
}

}  // namespace

bool IsOthersToChmod(const struct stat& status) {
  return errno == EPERM && S_ISDIR(status.st_mode) && status.st_uid != geteuid();
}

void ChangedHere(std::string_view path) {
  throw Error(Failure(Code::kBusy,
                      "another program or receiver changed {} after it had arrived; stop that, and "
                      "send it again",
                      Quoted(path)));
}

Tree::Tree(const std::string& path) : path_(path) {
  if (path.empty() || path.find('\0') != std::string::npos)
    InvalidArgument(Quoted(path) + " names no folder; give a path");
  std::error_code ignored;
  std::filesystem::create_directories(path, ignored);
  root_ = std::make_shared<Descriptor>(open(path.c_str(), kFolderFlags & ~O_NOFOLLOW));
  if (!*root_ || statx(root(), "", AT_EMPTY_PATH, kDescribed, &root_status_) != 0)
    FileError("receive into", path);
}

Tree::Tree(const Tree& other, bool only_looks)
    : path_(other.path_),
      only_looks_(only_looks),
      root_(other.root_),
      root_status_(other.root_status_) {}

std::pair<int, const char*> Tree::Reach(const std::string& path) {
  const size_t slash = path.rfind('/');
  if (slash == std::string::npos) return {root(), path.c_str()};
  const std::string_view wanted = std::string_view(path).substr(0, slash);
  if (wanted != parent_path_) {
    Descriptor at;
    for (const std::string_view name : Split(wanted, '/')) {
      Descriptor next(openat(at ? at.get() : root(), std::string(name).c_str(), kFolderFlags));
      if (!next) return {-1, nullptr};
      at = std::move(next);
    }
    parent_ = std::move(at);
    parent_path_ = wanted;
  }
  return {parent_.get(), &path[slash + 1]};
}

std::pair<int, const char*> Tree::Place(const std::string& path) {
  const auto place = Reach(path);
  if (place.first < 0) FileError("reach the folder of", path);
  return place;
}

std::optional<struct stat> Tree::Find(const std::string& path) {
  const auto [parent, name] = Reach(path);
  struct stat status{};
  if (parent >= 0 && fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW) == 0) return status;
  if (errno != ENOENT && errno != ENOTDIR && errno != ELOOP) FileError("write", path);
  return std::nullopt;
}

Descriptor Tree::Open(const std::string& path, int flags) {
  const auto [parent, name] = Place(path);
  Descriptor opened(openat(parent, name, flags, 0644));
  if (!opened) FileError("open", path);
  return opened;
}

Tree::Names Tree::List(const std::string& path) {
  const auto [parent, name] = Place(path);
  const int folder = openat(parent, name, kFolderFlags);
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(folder >= 0 ? fdopendir(folder) : nullptr,
                                                    closedir);
  if (listing == nullptr) FileError("read", path);
  Names names;
  while (true) {
    errno = 0;
    const dirent* entry = readdir(listing.get());  // NOLINT(concurrency-mt-unsafe): it is ours.
    if (entry == nullptr) break;
    names.emplace(static_cast<const char*>(entry->d_name), IsFolder(folder, *entry));
  }
  if (errno != 0) FileError("read", path);
  names.erase(".");
  names.erase("..");
  return names;
}

std::string Tree::ReadLink(const std::string& path) {
  const auto [parent, name] = Place(path);
  std::string target(kMaxPathBytes, '\0');
  const ssize_t bytes = readlinkat(parent, name, target.data(), target.size());
  if (bytes < 0) FileError("read", path);
  return target.substr(0, bytes);
}

void Tree::OpenUp(const std::string& path, const struct stat& status, mode_t rights) {
  if (only_looks_ || (status.st_mode & rights) == rights) return;
  const auto [parent, name] = Place(path);
  if (fchmodat(parent, name, (status.st_mode & 07777) | rights, AT_SYMLINK_NOFOLLOW) != 0 &&
      !IsOthersToChmod(status)) {
    FileError("write in", path);
  }
}

struct statx Tree::Describe(const std::string& path) {
  const auto [parent, name] = Place(path);
  struct statx status{};
  if (statx(parent, name, AT_SYMLINK_NOFOLLOW | AT_NO_AUTOMOUNT, kDescribed, &status) != 0)
    FileError("look at", path);
  return status;
}

// A bind mount may have our device, and a Btrfs subvolume has our mount. On overlayfs only folders
// tell the device.
void Tree::RequireOurMount(const std::string& path) {
  const struct statx status = Describe(path);
  const bool has_our_device = status.stx_dev_major == root_status_.stx_dev_major &&
                              status.stx_dev_minor == root_status_.stx_dev_minor;
  if (status.stx_mnt_id == root_status_.stx_mnt_id && (has_our_device || !S_ISDIR(status.stx_mode)))
    return;
  throw Error(Failure(Code::kUnavailable,
                      "{} is a mount point, or on another file system; unmount it, or "
                      "receive into another folder",
                      Quoted(path)));
}

void Tree::RequireRemovable(const std::string& path) {
  const std::optional<struct stat> status = Find(path);
  if (!status) return;
  RequireOurMount(path);
  const bool is_ours = status->st_uid == geteuid();
  if ((Describe(path).stx_attributes & (STATX_ATTR_IMMUTABLE | STATX_ATTR_APPEND)) != 0 ||
      (!is_ours && ProtectsNamesOfOthers(Place(path).first))) {
    errno = EPERM;
    FileError("remove", path);
  }
  if (!S_ISDIR(status->st_mode)) return;
  OpenUp(path, *status, 0500);
  const Names names = List(path);
  const auto [parent, name] = Place(path);
  if (!is_ours && !names.empty() && faccessat(parent, name, W_OK | X_OK, AT_EACCESS) != 0)
    FileError("remove", path);
  for (const auto& each : names) RequireRemovable((path + "/").append(each.first));
}

void Tree::Remove(const std::string& path) {
  const std::optional<struct stat> status = Find(path);
  if (!status) return;
  const bool is_folder = S_ISDIR(status->st_mode);
  if (is_folder) {
    RequireOurMount(path);
    OpenUp(path, *status, 0700);
    for (const auto& each : List(path)) Remove((path + "/").append(each.first));
    Forget();
  }
  const auto [parent, name] = Place(path);
  if (unlinkat(parent, name, is_folder ? AT_REMOVEDIR : 0) != 0 && errno != ENOENT)
    FileError("remove", path);
}

}  // namespace fenceline::internal::checkpoint
