// The names below the folder that a checkpoint arrives in. Failures are thrown, and name the file.
//
// Every path is walked from the folder's own descriptor, one name at a time, following no link. So
// nothing that a peer sends leads outside.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <optional>
#include <set>
#include <string>

#include "transport/base/descriptor.h"

namespace fenceline::tools {

inline constexpr int kFolderFlags = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
inline constexpr int kFileFlags = O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;

class Tree {
 public:
  // Makes the folder if need be.
  explicit Tree(const std::string& path);

  const std::string& path() const { return path_; }
  int root() const { return root_.get(); }

  // The folder that holds `path`, until the next call, and its name there.
  std::pair<int, const char*> Place(const std::string& path);
  std::optional<struct stat> Find(const std::string& path);
  internal::Descriptor Open(const std::string& path, int flags);
  std::set<std::string> List(const std::string& path);
  // Gives us `rights` to a folder that an earlier run has closed.
  void OpenUp(const std::string& path, const struct stat& status, mode_t rights);
  // With all that it holds. It need not exist.
  void Remove(const std::string& path);
  // Place() remembers a folder, which somebody may have moved since.
  void Forget() { parent_path_.clear(); }
  // Whether a file can move there from the root.
  bool IsOnOurFileSystem(const struct stat& status) const { return status.st_dev == device_; }

 private:
  // As Place(), but negative, with errno set, if it cannot be reached.
  std::pair<int, const char*> Reach(const std::string& path);

  const std::string path_;
  internal::Descriptor root_;
  dev_t device_ = 0;
  std::string parent_path_;
  internal::Descriptor parent_;
};

}  // namespace fenceline::tools
