#include "soft/nic/log.h"

#include <unistd.h>

#include <array>
#include <atomic>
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

// It takes no lock, which a fork could leave held.
bool IsFirstMention(std::string_view what) {
  static std::array<std::atomic<size_t>, 512> mentioned;
  const size_t hash = std::hash<std::string_view>()(what) | 1;
  for (std::atomic<size_t>& entry : mentioned) {
    size_t found = 0;
    if (entry.compare_exchange_strong(found, hash)) return true;
    if (found == hash) return false;
  }
  return true;
}

}  // namespace

bool Explains() { return ChosenVerbosity() == Verbosity::kReasons; }

void Say(std::string_view line) {
  if (ChosenVerbosity() == Verbosity::kSilent) return;
  const int error = errno;
  const Uncancellable whole;
  std::fputs(fmt::format("fenceline nic [{}]: {}\n", getpid(), line).c_str(), stderr);
  errno = error;
}

Refused Unsupported(std::string_view what) {
  if (Explains() || IsFirstMention(what)) Say(fmt::format("{} is not supported", what));
  return {EOPNOTSUPP};
}

}  // namespace fenceline::nic
