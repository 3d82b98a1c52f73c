#include "soft/nic/setup/bugs.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::nic {
namespace {

// In the order of Bug, from its second.
constexpr auto kBugNames = std::to_array<std::string_view>(
    {"buffer-reuse", "freed-memory", "local-key", "remote-key", "overrun", "state", "request"});

}  // namespace

std::string_view NameOf(Bug bug) { return kBugNames.at(static_cast<size_t>(bug) - 1); }

Result<unsigned> ParseBugs(std::string_view names) {
  std::string text = internal::Lowercase(names);
  std::ranges::replace(text, '_', '-');
  std::ranges::replace(text, ' ', ',');
  unsigned bits = 0;
  for (const std::string_view word : internal::Split(text, ',')) {
    const std::string_view name = internal::Trim(word);
    if (name.empty()) continue;
    const auto* found = std::ranges::find(kBugNames, name);
    if (found == kBugNames.end()) {
      return internal::Failure(Code::kInvalidArgument, "'{}' is no kind of bug; use any of {}",
                               internal::Printable(name, 64), fmt::join(kBugNames, ", "));
    }
    bits |= BitOf(static_cast<Bug>(1 + (found - kBugNames.begin())));
  }
  return bits;
}

}  // namespace fenceline::nic
