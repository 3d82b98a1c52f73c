#include "tools/checkpoint/tree.h"

#include <dirent.h>

#include <cerrno>
#include <filesystem>
#include <memory>

#include "tools/checkpoint/protocol.h"
#include "transport/base/text.h"

namespace fenceline::tools {

using internal::Descriptor;

Tree::Tree(const std::string& path) : path_(path) {
  std::error_code ignored;
  std::filesystem::create_directories(path, ignored);
  root_ = Descriptor(open(path.c_str(), kFolderFlags & ~O_NOFOLLOW));
  struct stat status{};
  if (!root_ || fstat(root(), &status) != 0) FileError("receive into", path);
  device_ = status.st_dev;
}

std::pair<int, const char*> Tree::Reach(const std::string& path) {
  const size_t slash = path.rfind('/');
  if (slash == std::string::npos) return {root(), path.c_str()};
  const std::string_view wanted = std::string_view(path).substr(0, slash);
  if (wanted != parent_path_) {
    Descriptor at;
    for (const std::string_view name : internal::Split(wanted, '/')) {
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

std::set<std::string> Tree::List(const std::string& path) {
  const auto [parent, name] = Place(path);
  const int folder = openat(parent, name, kFolderFlags);
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(folder >= 0 ? fdopendir(folder) : nullptr,
                                                    closedir);
  if (listing == nullptr) FileError("read", path);
  std::set<std::string> names;
  while (true) {
    errno = 0;
    const dirent* entry = readdir(listing.get());  // NOLINT(concurrency-mt-unsafe): it is ours.
    if (entry == nullptr) break;
    names.emplace(static_cast<const char*>(entry->d_name));
  }
  if (errno != 0) FileError("read", path);
  names.erase(".");
  names.erase("..");
  return names;
}

void Tree::OpenUp(const std::string& path, const struct stat& status, mode_t rights) {
  if ((status.st_mode & rights) == rights) return;
  const auto [parent, name] = Place(path);
  if (fchmodat(parent, name, (status.st_mode & 07777) | rights, AT_SYMLINK_NOFOLLOW) != 0)
    FileError("write in", path);
}

void Tree::Remove(const std::string& path) {
  const std::optional<struct stat> status = Find(path);
  if (!status) return;
  const bool is_folder = S_ISDIR(status->st_mode);
  if (is_folder) {
    errno = EXDEV;
    if (!IsOnOurFileSystem(*status)) FileError("remove", path);
    OpenUp(path, *status, 0700);
    for (const std::string& name : List(path)) Remove((path + "/").append(name));
    Forget();
  }
  const auto [parent, name] = Place(path);
  if (unlinkat(parent, name, is_folder ? AT_REMOVEDIR : 0) != 0 && errno != ENOENT)
    FileError("remove", path);
}

}  // namespace fenceline::tools
