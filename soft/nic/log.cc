#include "soft/nic/log.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#include "transport/base/text.h"

namespace fenceline::nic {
namespace {

enum class Verbosity : uint8_t { kSilent, kPlain, kReasons };

Verbosity ChosenVerbosity() {
  static const Verbosity verbosity = [] {
    const char* text = secure_getenv("FENCELINE_LOG");
    const std::string level = internal::Lowercase(internal::Trim(text != nullptr ? text : ""));
    if (level.empty() || level == "error" || level == "warning") return Verbosity::kPlain;
    return level == "off" ? Verbosity::kSilent : Verbosity::kReasons;
  }();
  return verbosity;
}

}  // namespace

bool Explains() { return ChosenVerbosity() == Verbosity::kReasons; }

bool IsSilent() { return ChosenVerbosity() == Verbosity::kSilent; }

void Say(std::string_view line) {
  if (IsSilent()) return;
  const int error = errno;
  const Uncancellable whole;
  std::fprintf(stderr, "fenceline nic [%d]: %.*s\n", getpid(), static_cast<int>(line.size()),
               line.data());
  errno = error;
}

Refused Unsupported(std::string_view what) {
  return Refuse(EOPNOTSUPP, "{} is not supported", what);
}

}  // namespace fenceline::nic
