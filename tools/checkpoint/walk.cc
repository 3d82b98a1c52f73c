#include "tools/checkpoint/walk.h"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <set>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::tools {
namespace {

using Visit = std::function<void(const Entry&, const std::string&)>;
using Skip = std::function<void(const std::string&)>;

// Not set-user-ID or set-group-ID: the file gets another owner.
constexpr mode_t kKeptMode = 01777;

Root RootOf(const std::string& path) {
  struct stat status{};
  if (lstat(path.c_str(), &status) != 0) {
    UsageError(
        internal::SystemFailure(fmt::format("cannot send '{}'", internal::Printable(path)), errno)
            .message());
  }
  if (!S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode) && !S_ISLNK(status.st_mode)) {
    UsageError(fmt::format("'{}' is no file, folder or link; pipe it into `fenceline send -`",
                           internal::Printable(path)));
  }
  std::string name =
      std::filesystem::path(path.substr(0, path.find_last_not_of('/') + 1)).filename();
  if (name == "." || name == "..") name = std::filesystem::canonical(path).filename();
  return {.source = path, .name = name};
}

void WalkFrom(const std::string& source, const std::string& path, const Visit& visit,
              const Skip& skip) {
  struct stat status{};
  errno = ENAMETOOLONG;
  if (path.size() > kMaxPathBytes || lstat(source.c_str(), &status) != 0) FileError("read", source);
  Entry entry{.mode = status.st_mode & kKeptMode, .path = path};
  std::error_code error;
  std::vector<std::string> names;
  if (S_ISREG(status.st_mode)) {
    entry.size = status.st_size;
  } else if (S_ISLNK(status.st_mode)) {
    entry.kind = EntryKind::kLink;
    entry.target = std::filesystem::read_symlink(source, error);
  } else if (S_ISDIR(status.st_mode)) {
    entry.kind = EntryKind::kFolder;
    for (std::filesystem::directory_iterator at(source, error), end; at != end;
         at.increment(error)) {
      names.push_back(at->path().filename());
    }
    std::ranges::sort(names);
  } else {
    skip(source);
    return;
  }
  errno = error.value();
  if (error) FileError("read", source);
  visit(entry, source);
  if (entry.kind != EntryKind::kFolder) return;
  for (const std::string& name : names) {
    WalkFrom(fmt::format("{}{}{}", source, source.ends_with('/') ? "" : "/", name),
             fmt::format("{}/{}", path, name), visit, skip);
  }
  entry.kind = EntryKind::kFolderEnd;
  visit(entry, source);
}

}  // namespace

std::vector<Root> FindRoots(const std::vector<std::string>& paths, const std::string& stdin_name) {
  std::vector<Root> roots;
  std::set<std::string> names;
  for (const std::string& path : paths) {
    const Root& root = roots.emplace_back(path == "-" ? Root{path, stdin_name} : RootOf(path));
    if (root.name.empty() || root.name == "." || root.name == ".." || root.name == kPartialFolder ||
        root.name.find('/') != std::string::npos) {
      UsageError(fmt::format(
          "'{}' cannot arrive under the name '{}'; send what it holds, or give a plain --name",
          internal::Printable(path), internal::Printable(root.name)));
    }
    if (!names.insert(root.name).second) {
      UsageError(fmt::format("two paths would both arrive as '{}'; send a folder that holds them",
                             internal::Printable(root.name)));
    }
  }
  return roots;
}

void Walk(const std::vector<Root>& roots, const Visit& visit, const Skip& skip) {
  for (const Root& root : roots) {
    if (root.source != "-") {
      WalkFrom(root.source, root.name, visit, skip);
      continue;
    }
    // As a shell would make it.
    const mode_t mask = umask(0);
    umask(mask);
    visit({.mode = 0666 & ~mask, .size = kUnknownSize, .path = root.name}, root.source);
  }
}

}  // namespace fenceline::tools
