#pragma once

#include <array>
#include <climits>
#include <cstdlib>
#include <string_view>

namespace fenceline::nic {

// A path from the environment, copied when the library loads, as a program may clear that later.
class KeptVariable {
 public:
  explicit KeptVariable(const char* name) noexcept {
    const char* value = secure_getenv(name);
    if (value != nullptr) std::string_view(value).copy(text_.data(), text_.size() - 1);
  }

  // Null if it is unset, and before a static one is constructed.
  const char* get() const { return text_.front() != '\0' ? text_.data() : nullptr; }

 private:
  std::array<char, PATH_MAX> text_{};
};

}  // namespace fenceline::nic
