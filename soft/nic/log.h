// The reasons that a real NIC keeps to itself. Lines go to standard error.
#pragma once

#include <fmt/core.h>
#include <pthread.h>

#include <array>
#include <cerrno>
#include <string_view>
#include <utility>

namespace fenceline::nic {

// Real posts and polls are no cancellation points, and ours must not be left half done.
class Uncancellable {
 public:
  Uncancellable() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
  Uncancellable(const Uncancellable&) = delete;
  Uncancellable& operator=(const Uncancellable&) = delete;
  ~Uncancellable() { pthread_setcancelstate(before_, nullptr); }

 private:
  int before_ = 0;
};

// Text that allocates nothing, because a report may come from within the program's allocator. What
// does not fit is cut off.
class StackText {
 public:
  template <typename... Args>
  explicit StackText(fmt::format_string<Args...> format, Args&&... args) {
    fmt::format_to_n(text_.data(), text_.size() - 1, format, std::forward<Args>(args)...);
  }

  const char* c_str() const { return text_.data(); }
  std::string_view view() const { return text_.data(); }

 private:
  std::array<char, 768> text_{};
};

// Whether FENCELINE_LOG is set, and not to off.
bool Explains();
// Whether it is off.
bool IsSilent();
// Unless it is.
void Say(std::string_view line);

template <typename... Args>
void Explain(fmt::format_string<Args...> format, Args&&... args) {
  if (Explains()) Say(fmt::format(format, std::forward<Args>(args)...));
}

// The result of a call that failed, whether it returns an error number or a pointer.
struct Refused {
  operator int() const { return errno = error; }
  template <typename Object>
  operator Object*() const {
    errno = error;
    return nullptr;
  }
  // For a call that returns -1.
  int MinusOne() const {
    errno = error;
    return -1;
  }

  int error = 0;
};

template <typename... Args>
Refused Refuse(int error, fmt::format_string<Args...> format, Args&&... args) {
  Explain(format, std::forward<Args>(args)...);
  return {error};
}

// What real NICs do and this one does not. Correct programs probe for such things, so it is no bug.
Refused Unsupported(std::string_view what);

}  // namespace fenceline::nic
