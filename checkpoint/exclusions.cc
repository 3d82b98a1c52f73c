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
    if ((bytes += sizeof(uint32_t) + text.size()) > api::kMaxPatternBytes) {
      InvalidArgument(fmt::format("the patterns to exclude are over the limit of {}; use wildcards",
                                  FormatSize(api::kMaxPatternBytes)));
    }
    Pattern pattern{.names = {}, .only_folders = text.ends_with('/')};
    if (is_named) pattern.names.emplace_back("*");
    if (!text.starts_with('/')) pattern.names.emplace_back(kAnyNames);
    const size_t start = pattern.names.size();
    for (const std::string_view name : Split(text, '/')) {
      if (!name.empty() && name != ".") pattern.names.emplace_back(name);
    }
    if (pattern.names.size() == start || text.find('\0') != std::string::npos ||
        std::ranges::count(pattern.names, "..") > 0) {
      InvalidArgument(fmt::format(
          "the pattern {} can match nothing; give one such as '*.tmp' or 'logs/'", Quoted(text)));
    }
    // What a folder holds, and not the folder.
    if (pattern.names.back() == kAnyNames) pattern.names.emplace_back("*");
    patterns_.insert(std::move(pattern));
  }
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
