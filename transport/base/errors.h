#pragma once

#include <fenceline/status.h>
#include <fmt/core.h>

#include <cstddef>
#include <string_view>
#include <utility>

namespace fenceline::internal {

template <typename... Args>
Status Failure(Code code, fmt::format_string<Args...> format, Args&&... args) {
  return {code, fmt::format(format, std::forward<Args>(args)...)};
}

inline Status EmptyCallback(std::string_view name) {
  return Failure(Code::kInvalidArgument, "{} is empty; give a callback", name);
}

// A failed system call: "WHAT: the system's words", and the remedy where the cause is a limit.
Status SystemFailure(std::string_view what, int error);

// Fails, as `what` would, unless this many more descriptors could be opened now.
Status CheckRoomForDescriptors(size_t count, std::string_view what);

}  // namespace fenceline::internal
