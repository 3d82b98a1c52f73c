// How a function of libc is replaced. The stand-ins are in every process below `fenceline exec`,
// and may run before any constructor and in signal handlers. So for a call that does not concern
// the NIC they take no lock and allocate nothing.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>

namespace fenceline::nic {

template <size_t kSize>
struct SymbolName {
  constexpr SymbolName(const char (&name)[kSize]) {  // NOLINT(*-c-arrays)
    std::copy_n(name, kSize, text.begin());
  }

  std::array<char, kSize> text{};
};

// The definition that the program would have got: libc's, a sanitizer's or an allocator's.
template <typename Function, SymbolName kName>
class Replaced {
 public:
  static Function Get() {
    static_cast<void>(&kEarly);
    if (found_.load(std::memory_order_relaxed) == nullptr) {
      found_ = reinterpret_cast<Function>(dlsym(RTLD_NEXT, kName.text.data()));
    }
    return found_.load(std::memory_order_relaxed);
  }

 private:
  static inline std::atomic<Function> found_ = nullptr;
  // Later, dlsym() could run in a signal handler, or clear an error that the program has yet to
  // read.
  static inline const Function kEarly = Get();
};

}  // namespace fenceline::nic

// Under another name in C++, so that libc's declarations and inline forms do not matter.
#define FL_STAND_IN(Result, name, ...)                  \
  Result StandInFor_##name(__VA_ARGS__) __asm__(#name); \
  Result StandInFor_##name(__VA_ARGS__)
#define FL_REPLACED(name) Replaced<decltype(&StandInFor_##name), #name>::Get()
// For a name with "64", which on a 64-bit system is the same function.
#define FL_ALIAS(name, of) \
  [[gnu::alias(#of)]] decltype(StandInFor_##of) StandInFor_##name __asm__(#name)
