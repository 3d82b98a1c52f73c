#include "checkpoint/walk.h"

#include <dirent.h>
#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <set>

#include "checkpoint/feed.h"
#include "transport/base/errors.h"
#include "transport/base/files.h"

namespace fenceline::internal::checkpoint {
namespace {

class Walker {
 public:
  Walker(const Item& item, const WalkOptions& options, const Visit& visit)
      : item_(item), options_(options), visit_(visit) {}

  // The folders that lead to the item, from that many bytes of its path on.
  void Approach(size_t from) {
    const size_t slash = item_.path.find('/', from);
    const bool has_arrived = slash == std::string::npos;
    Found found{.entry = {.path = item_.path.substr(0, slash)}, .item = &item_};
    if (has_arrived && !item_.source.empty()) {
      found.source = item_.source;
      Look(found);
      if (!options_.exclusions.Matches(item_.path, S_ISDIR(found.status.st_mode))) Take(found);
      return;
    }
    const bool is_file = has_arrived && (item_.memory || item_.input);
    // Bytes that are given by name are meant to be sent.
    if (!item_.source.empty() && options_.exclusions.Matches(found.entry.path, true)) return;
    found.entry.mode = (is_file ? 0666 : 0777) & ~options_.umask;
    if (is_file) {
      found.entry.size = item_.memory ? item_.memory->size() : item_.input->ListedSize();
      return visit_(found);
    }
    found.entry.kind = EntryKind::kFolder;
    visit_(found);
    if (!has_arrived) Approach(slash + 1);
    found.entry.kind = EntryKind::kFolderEnd;
    visit_(found);
  }

 private:
  bool follows() const { return options_.links == Links::kFollow; }

  // `name` is its source, as seen from `folder`.
  void Look(Found& found, int folder = AT_FDCWD, const char* name = nullptr) const {
    if (name == nullptr) name = found.source.c_str();
    errno = ENAMETOOLONG;
    if (found.entry.path.size() > kMaxPathBytes ||
        fstatat(folder, name, &found.status, AT_SYMLINK_NOFOLLOW) != 0) {
      FileError("read", found.source);
    }
    found.is_followed = follows() && S_ISLNK(found.status.st_mode);
    if (found.is_followed && fstatat(folder, name, &found.status, 0) != 0)
      CannotFollow(found.source, errno);
  }

  void Take(Found& found) {
    found.entry.mode = found.status.st_mode & kKeptMode;
    if (S_ISDIR(found.status.st_mode)) return Enter(found);
    if (S_ISREG(found.status.st_mode)) {
      found.entry.size = found.status.st_size;
    } else if (S_ISLNK(found.status.st_mode)) {
      found.entry.kind = EntryKind::kLink;
      found.entry.target = ReadLink(found.source);
    } else {
      found.is_left_out = true;
    }
    visit_(found);
  }

  [[noreturn]] static void CannotFollow(const std::string& source, int error) {
    InvalidArgument(SystemFailure("cannot follow the link at " + Quoted(source), error).message() +
                    "; remove it, or give --keep-links to send links as they are");
  }

  // What is excluded may come and go meanwhile, so it is not even looked at.
  std::vector<std::string> NamesIn(const Found& found, DIR* folder) const {
    const Exclusions& excluded = options_.exclusions;
    const auto is_excluded = [&](const std::string& name) {
      const std::string path = found.entry.path + "/" + name;
      if (!excluded.Matches(path, true)) return false;
      struct stat status{};
      return excluded.Matches(path, false) || (fstatat(dirfd(folder), name.c_str(), &status,
                                                       follows() ? 0 : AT_SYMLINK_NOFOLLOW) == 0 &&
                                               S_ISDIR(status.st_mode));
    };
    std::vector<std::string> names;
    while (true) {
      errno = 0;
      const dirent* entry = readdir(folder);  // NOLINT(concurrency-mt-unsafe): it is ours.
      if (entry == nullptr) break;
      std::string name = static_cast<const char*>(entry->d_name);
      if (name != "." && name != ".." && (excluded.empty() || !is_excluded(name)))
        names.push_back(std::move(name));
    }
    if (errno != 0) FileError("read", found.source);
    std::ranges::sort(names);
    return names;
  }

  void Enter(Found& found) {
    const std::string& source = found.source;
    const std::pair identity(found.status.st_dev, found.status.st_ino);
    if (follows() && !entered_.insert(identity).second) CannotFollow(source, ELOOP);
    std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(source.c_str()), closedir);
    if (folder == nullptr) FileError("read", source);
    const std::vector<std::string> names = NamesIn(found, folder.get());
    found.names = names;
    found.entry.kind = EntryKind::kFolder;
    visit_(found);
    const std::string prefix = source.ends_with('/') ? source : source + "/";
    for (const std::string& name : names) {
      Found inner{.entry = {.path = found.entry.path + "/" + name},
                  .item = &item_,
                  .source = prefix + name};
      folder != nullptr ? Look(inner, dirfd(folder.get()), name.c_str()) : Look(inner);
      // One descriptor for each level might be more than we may have.
      if (S_ISDIR(inner.status.st_mode)) folder.reset();
      Take(inner);
    }
    found.entry.kind = EntryKind::kFolderEnd;
    visit_(found);
    entered_.erase(identity);
  }

  const Item& item_;
  const WalkOptions& options_;
  const Visit& visit_;
  std::set<std::pair<dev_t, ino_t>> entered_;
};

}  // namespace

Item ItemAt(const std::string& source, const std::string& path) {
  struct stat status{};
  errno = EINVAL;
  if (source.find('\0') != std::string::npos || lstat(source.c_str(), &status) != 0)
    InvalidArgument(SystemFailure("cannot send " + Quoted(source), errno).message());
  if (!S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode) && !S_ISLNK(status.st_mode)) {
    InvalidArgument(Quoted(source) +
                    " is no file, folder or link; pipe it into `fenceline send -`");
  }
  if (!path.empty()) return {.path = path, .source = source};
  std::string name =
      std::filesystem::path(source.substr(0, source.find_last_not_of('/') + 1)).filename();
  if (name == "." || name == "..") name = std::filesystem::canonical(source).filename();
  if (name.empty() || name == kPartialFolder || name == kCatalogFolder) {
    InvalidArgument(fmt::format("{} cannot arrive under the name {}; send what it holds",
                                Quoted(source), Quoted(name)));
  }
  return {.path = name, .source = source};
}

// umask() can tell it only by changing it, under the feet of other threads.
uint32_t Umask() {
  constexpr std::string_view kField = "\nUmask:";
  const std::string status = ReadFile("/proc/self/status", size_t{1} << 20).value();
  return std::stoul(status.substr(status.find(kField) + kField.size()), nullptr, 8);
}

std::string ReadLink(const std::string& source) {
  std::error_code error;
  std::string target = std::filesystem::read_symlink(source, error);
  errno = error.value();
  if (error) FileError("read", source);
  return target;
}

void Walk(const Item& item, const WalkOptions& options, const Visit& visit) {
  Walker(item, options, visit).Approach(0);
}

}  // namespace fenceline::internal::checkpoint
