// From the names that a program uses to the files that `fenceline exec` made, and back.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <array>
#include <string_view>

namespace fenceline::nic {

// A path as it should be given to the system. It stays as it is unless it is in a virtual folder.
// It has no destructor: a thread may be cancelled in the call, and our copy of the unwinder cannot
// run one then.
class Redirected {
 public:
  explicit Redirected(const char* path, int folder = AT_FDCWD);
  Redirected(const Redirected&) = delete;
  Redirected& operator=(const Redirected&) = delete;

  operator const char*() const { return is_virtual() ? real_.data() : given_; }
  bool is_virtual() const { return !meant_.empty(); }
  // For a virtual one: the absolute name that the program meant.
  std::string_view meant() const { return meant_; }

 private:
  const char* given_;
  std::string_view meant_;
  // Not PATH_MAX, for the sake of small stacks.
  std::array<char, 1024> real_;
};

// Takes our root off the front of an absolute path, in place. Null stays null.
char* HideRoot(char* path);

// The number of the character device that a file stands for, or zero.
dev_t DeviceNumberOf(mode_t mode, off_t size);

}  // namespace fenceline::nic
