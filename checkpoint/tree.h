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

namespace fenceline::checkpoint {

inline constexpr int kFolderFlags = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
inline constexpr int kFileFlags = O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;

// Whether a chmod has just failed only because the folder is another user's.
bool IsOthersToChmod(const struct stat& status);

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
  // Gives us `rights` to a folder that an earlier run has closed. Another user's may stay as it is.
  void OpenUp(const std::string& path, const struct stat& status, mode_t rights);
  // With all that it holds. It need not exist.
  void Remove(const std::string& path);
  // Throws what Remove(), or a rename over it, can be known to throw. It removes nothing.
  void RequireRemovable(const std::string& path);
  // Throws unless files can move between it and the root.
  void RequireOurMount(const std::string& path);
  // Place() remembers a folder, which somebody may have moved since.
  void Forget() { parent_path_.clear(); }

 private:
  // As Place(), but negative, with errno set, if it cannot be reached.
  std::pair<int, const char*> Reach(const std::string& path);
  struct statx Describe(const std::string& path);

  const std::string path_;
  internal::Descriptor root_;
  struct statx root_status_ = {};
  std::string parent_path_;
  internal::Descriptor parent_;
};

}  // namespace fenceline::checkpoint
