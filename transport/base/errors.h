#pragma once

#include <fenceline/status.h>
#include <fmt/core.h>

#include <string_view>
#include <utility>

namespace fenceline::internal {

template <typename... Args>
Status Failure(Code code, fmt::format_string<Args...> format, Args&&... args) {
  return {code, fmt::format(format, std::forward<Args>(args)...)};
}

// A failed system call: "WHAT: the system's words", and the remedy where the cause is a limit.
Status SystemFailure(std::string_view what, int error);

}  // namespace fenceline::internal
