#pragma once

namespace fenceline::internal {

[[noreturn]] void CheckFailed(const char* condition, const char* file, int line);

}  // namespace fenceline::internal

// Guards our own invariants, in release builds too. Never use it on what a peer or a user sent.
#define FL_CHECK(condition)                          \
  (__builtin_expect(static_cast<bool>(condition), 1) \
       ? static_cast<void>(0)                        \
       : ::fenceline::internal::CheckFailed(#condition, __FILE__, __LINE__))
