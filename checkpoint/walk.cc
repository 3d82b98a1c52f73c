#include "checkpoint/walk.h"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <set>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::checkpoint {
namespace {

// Not set-user-ID or set-group-ID: the file gets another owner.
constexpr mode_t kKeptMode = 01777;

Root RootOf(const std::string& path) {
  struct stat status{};
  if (lstat(path.c_str(), &status) != 0) {
    InvalidArgument(
        internal::SystemFailure(fmt::format("cannot send '{}'", internal::Printable(path)), errno)
            .message());
  }
  if (!S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode) && !S_ISLNK(status.st_mode)) {
    InvalidArgument(fmt::format("'{}' is no file, folder or link; pipe it into `fenceline send -`",
                                internal::Printable(path)));
  }
  std::string name =
      std::filesystem::path(path.substr(0, path.find_last_not_of('/') + 1)).filename();
  if (name == "." || name == "..") name = std::filesystem::canonical(path).filename();
  return {.source = path, .name = name};
}

class Walker {
 public:
  Walker(Links links, const Visit& visit) : follow_(links == Links::kFollow), visit_(visit) {}

  void From(const std::string& source, const std::string& path) {
    Found found{.entry = {.path = path}, .source = source};
    errno = ENAMETOOLONG;
    if (path.size() > kMaxPathBytes || lstat(source.c_str(), &found.status) != 0)
      FileError("read", source);
    found.is_followed = follow_ && S_ISLNK(found.status.st_mode);
    if (found.is_followed && stat(source.c_str(), &found.status) != 0) CannotFollow(source, errno);
    found.entry.mode = found.status.st_mode & kKeptMode;
    if (S_ISDIR(found.status.st_mode)) {
      Enter(found);
      return;
    }
    if (S_ISREG(found.status.st_mode)) {
      found.entry.size = found.status.st_size;
    } else if (S_ISLNK(found.status.st_mode)) {
      found.entry.kind = EntryKind::kLink;
      found.entry.target = ReadLink(source);
    } else {
      found.is_left_out = true;
    }
    visit_(found);
  }

 private:
  [[noreturn]] static void CannotFollow(const std::string& source, int error) {
    const std::string what =
        fmt::format("cannot follow the link at '{}'", internal::Printable(source, kMaxPathBytes));
    InvalidArgument(internal::SystemFailure(what, error).message() +
                    "; remove it, or give --keep-links to send links as they are");
  }

  void Enter(Found& found) {
    const std::string& source = found.source;
    const std::pair identity(found.status.st_dev, found.status.st_ino);
    if (follow_ && !entered_.insert(identity).second) CannotFollow(source, ELOOP);
    std::error_code error;
    std::vector<std::string> names;
    for (std::filesystem::directory_iterator at(source, error), end; at != end;
         at.increment(error)) {
      names.push_back(at->path().filename());
    }
    errno = error.value();
    if (error) FileError("read", source);
    std::ranges::sort(names);
    found.names = names;
    found.entry.kind = EntryKind::kFolder;
    visit_(found);
    for (const std::string& name : names) {
      From(fmt::format("{}{}{}", source, source.ends_with('/') ? "" : "/", name),
           fmt::format("{}/{}", found.entry.path, name));
    }
    found.entry.kind = EntryKind::kFolderEnd;
    visit_(found);
    entered_.erase(identity);
  }

  const bool follow_;
  const Visit& visit_;
  std::set<std::pair<dev_t, ino_t>> entered_;
};

}  // namespace

std::vector<Root> FindRoots(const std::vector<std::string>& paths, const std::string& stdin_name) {
  std::vector<Root> roots;
  std::set<std::string> names;
  for (const std::string& path : paths) {
    const Root& root = roots.emplace_back(path == "-" ? Root{path, stdin_name} : RootOf(path));
    if (root.name.empty() || root.name == "." || root.name == ".." || root.name == kPartialFolder ||
        root.name.find('/') != std::string::npos) {
      InvalidArgument(fmt::format(
          "'{}' cannot arrive under the name '{}'; send what it holds, or give a plain --name",
          internal::Printable(path), internal::Printable(root.name)));
    }
    if (!names.insert(root.name).second) {
      InvalidArgument(
          fmt::format("two paths would both arrive as '{}'; send a folder that holds them",
                      internal::Printable(root.name)));
    }
  }
  return roots;
}

std::string ReadLink(const std::string& source) {
  std::error_code error;
  std::string target = std::filesystem::read_symlink(source, error);
  errno = error.value();
  if (error) FileError("read", source);
  return target;
}

void Walk(const std::vector<Root>& roots, Links links, const Visit& visit) {
  for (const Root& root : roots) {
    if (root.source != "-") {
      Walker(links, visit).From(root.source, root.name);
      continue;
    }
    // As a shell would make it.
    const mode_t mask = umask(0);
    umask(mask);
    visit({.entry = {.mode = 0666 & ~mask, .size = kUnknownSize, .path = root.name},
           .source = root.source});
  }
}

}  // namespace fenceline::checkpoint
