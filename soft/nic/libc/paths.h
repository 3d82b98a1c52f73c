// From the names that a program uses to the files that `fenceline exec` made, and back.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <string>

namespace fenceline::nic {

// A path as it should be given to the system. It stays as it is unless it is in a virtual folder.
class Redirected {
 public:
  explicit Redirected(const char* path, int folder = AT_FDCWD);

  operator const char*() const { return is_virtual() ? real_.c_str() : given_; }
  bool is_virtual() const { return !real_.empty(); }
  // For a virtual one: the absolute name that the program meant.
  const std::string& meant() const { return meant_; }

 private:
  const char* given_;
  std::string meant_;
  std::string real_;
};

// Takes our root off the front of an absolute path, in place. Null stays null.
char* HideRoot(char* path);

// The number of the character device that a file stands for, or zero.
dev_t DeviceNumberOf(mode_t mode, off_t size);

}  // namespace fenceline::nic
