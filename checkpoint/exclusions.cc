#include "checkpoint/exclusions.h"

#include <fnmatch.h>

#include <algorithm>
#include <optional>

#include "checkpoint/entry.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal::checkpoint {
namespace {

constexpr std::string_view kAnyNames = "**";
constexpr size_t kMostWays = 16;

// Only the last "**" ever has to take more names.
bool NamesMatch(const std::vector<std::string>& globs, const std::vector<std::string>& names) {
  std::optional<std::pair<size_t, size_t>> retry;
  size_t glob = 0;
  for (size_t name = 0; name < names.size();) {
    if (glob < globs.size() && globs[glob] == kAnyNames) {
      retry = {++glob, name};
    } else if (glob < globs.size() && fnmatch(globs[glob].c_str(), names[name].c_str(), 0) == 0) {
      ++glob;
      ++name;
    } else if (retry) {
      glob = retry->first;
      name = ++retry->second;
    } else {
      return false;
    }
  }
  return glob == globs.size();
}

}  // namespace

Exclusions::Exclusions(const std::vector<std::string>& patterns, bool is_named) {
  size_t bytes = 0;
  for (const std::string& text : patterns) {
    bytes += sizeof(uint32_t) + text.size();
    if (bytes > api::kMaxPatternBytes) {
      InvalidArgument(fmt::format("the patterns to exclude are over the limit of {}; use wildcards",
                                  FormatSize(api::kMaxPatternBytes)));
    }
    Parse(text, is_named);
  }
}

void Exclusions::Parse(const std::string& typed, bool is_named) {
  std::string text = typed.substr(typed.starts_with("- ") ? 2 : 0);
  if (text.ends_with("/***")) text.resize(text.size() - 3);
  while (text.starts_with("**/")) text.erase(0, 3);
  std::vector<std::string_view> names = Split(text, '/');
  std::erase(names, "");
  const auto is_dots = [](std::string_view name) { return name == "." || name == ".."; };
  const auto spans = [](std::string_view name) { return name.find(kAnyNames) != name.npos; };
  if (names.empty() || text.find('\0') != std::string::npos || text.starts_with("+ ") ||
      std::ranges::any_of(names, is_dots)) {
    InvalidArgument(
        fmt::format("the pattern {} can match nothing; give one such as '*.tmp', 'logs/' or "
                    "'/model/cache'",
                    Quoted(typed)));
  }
  Pattern start{.names = {}, .only_folders = text.ends_with('/')};
  if (is_named) start.names.emplace_back("*");
  if (!text.starts_with('/')) start.names.emplace_back(kAnyNames);
  std::vector<Pattern> ways{start};
  for (const std::string_view name : names) {
    // "a**b" is one name, or goes on from a name that starts with "a" to one that ends in "b".
    const size_t stars = name.find(kAnyNames);
    const size_t rest = std::min(name.find_first_not_of('*', stars), name.size());
    if (spans(name) && (spans(name.substr(rest)) || ways.size() == kMostWays))
      InvalidArgument(fmt::format("the pattern {} has too many '**'; split it", Quoted(typed)));
    for (size_t i = 0, count = ways.size(); i < count; ++i) {
      if (!spans(name)) {
        ways[i].names.emplace_back(name);
        continue;
      }
      const std::string before(name.substr(0, stars));
      const std::string after = "*" + std::string(name.substr(rest));
      Pattern longer = ways[i];
      longer.names.insert(longer.names.end(), {before + "*", std::string(kAnyNames), after});
      ways[i].names.push_back(before + after);
      ways.push_back(std::move(longer));
    }
  }
  patterns_.insert(ways.begin(), ways.end());
}

bool Exclusions::Matches(std::string_view path, bool is_folder) const {
  if (patterns_.empty() || path.ends_with(kMarkerSuffix)) return false;
  const std::vector<std::string_view> views = Split(path, '/');
  const std::vector<std::string> names(views.begin(), views.end());
  return std::ranges::any_of(patterns_, [&](const Pattern& pattern) {
    return (is_folder || !pattern.only_folders) && NamesMatch(pattern.names, names);
  });
}

}  // namespace fenceline::internal::checkpoint
