#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>
#include <vector>

#include "transport/base/descriptor.h"

namespace fenceline::tools {

// This program again, as a second process that ends when we do.
class Child {
 public:
  // `input` is its whole standard input, which keeps secrets off the command line.
  Child(const std::vector<std::string>& arguments, std::string_view input);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  // The next line of its standard output, or nothing once it has ended.
  std::string ReadLine();

 private:
  pid_t process_ = -1;
  internal::Descriptor output_;
};

}  // namespace fenceline::tools
