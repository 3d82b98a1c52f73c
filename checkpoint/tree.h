// The names below the folder that a checkpoint arrives in. Failures are thrown, and name the file.
//
// Every path is walked from the folder's own descriptor, one name at a time, following no link. So
// nothing that a peer sends leads outside.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "transport/base/descriptor.h"

namespace fenceline::internal::checkpoint {

inline constexpr int kFolderFlags = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
inline constexpr int kFileFlags = O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;

// Whether a chmod has just failed only because the folder is another user's.
bool IsOthersToChmod(const struct stat& status);

// Throws for a file that is not as it was when it arrived, or was compared.
[[noreturn]] void ChangedHere(std::string_view path);

// For one thread at a time.
class Tree {
 public:
  // Whether each is a folder.
  using Names = std::map<std::string, bool>;

  // Makes the folder if need be.
  explicit Tree(const std::string& path);
  // The same folder, for another thread. Any thread may ask. One that `only_looks` opens nothing
  // up.
  Tree Twin(bool only_looks = false) const { return {*this, only_looks}; }

  const std::string& path() const { return path_; }
  bool only_looks() const { return only_looks_; }
  int root() const { return root_->get(); }

  // The folder that holds `path`, until the next call, and its name there.
  std::pair<int, const char*> Place(const std::string& path);
  std::optional<struct stat> Find(const std::string& path);
  Descriptor Open(const std::string& path, int flags);
  Names List(const std::string& path);
  std::string ReadLink(const std::string& path);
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
  Tree(const Tree& other, bool only_looks);

  // As Place(), but negative, with errno set, if it cannot be reached.
  std::pair<int, const char*> Reach(const std::string& path);
  struct statx Describe(const std::string& path);

  const std::string path_;
  const bool only_looks_ = false;
  std::shared_ptr<const Descriptor> root_;
  struct statx root_status_ = {};
  std::string parent_path_;
  Descriptor parent_;
};

}  // namespace fenceline::internal::checkpoint
