#include "checkpoint/markers.h"

#include <climits>

#include "checkpoint/entry.h"
#include "checkpoint/partials.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPartTag = ".fenceline-part-";
constexpr size_t kPartDigits = 16;
constexpr size_t kLongestEnding = kPartTag.size() + kPartDigits + kMarkerSuffix.size();

std::map<std::string, std::string> MarkersIn(const fs::path& folder) {
  std::map<std::string, std::string> markers;
  std::error_code error;
  for (fs::directory_iterator at(folder, error), end; at != end; at.increment(error)) {
    const std::string name = at->path().filename();
    if (name.ends_with(kMarkerSuffix)) markers.emplace(WithoutPart(name), name);
  }
  return markers;
}

}  // namespace

std::string MarkerOf(std::string_view root, std::optional<uint64_t> part) {
  std::string name =
      root.size() + kLongestEnding <= NAME_MAX ? std::string(root) : PartialName(root);
  if (part) name += fmt::format("{}{:0{}x}", kPartTag, *part, kPartDigits);
  return name.append(kMarkerSuffix);
}

std::string WithoutPart(std::string_view name) {
  if (name.size() > kLongestEnding && name.ends_with(kMarkerSuffix)) {
    const size_t tag = name.size() - kLongestEnding;
    if (name.substr(tag).starts_with(kPartTag))
      return std::string(name.substr(0, tag)).append(kMarkerSuffix);
  }
  return std::string(name);
}

std::set<std::string> MarkersAmongRoots(Tree& tree) {
  std::set<std::string> markers;
  for (const auto& [name, is_folder] : tree.List(".")) {
    if (name.ends_with(kMarkerSuffix)) markers.insert(WithoutPart(name));
  }
  return markers;
}

void RefuseMarked(std::string_view marker) {
  InvalidArgument(fmt::format("'{}' marks a checkpoint that is incomplete; receive that one again",
                              Printable(marker, kMaxPathBytes)));
}

// What has no canonical path, such as a file in memory, has nothing beside it.
void MarkerCheck::Require(const std::string& source, bool follow) {
  std::error_code error;
  const fs::path path = fs::path(".") / source.substr(0, source.find_last_not_of('/') + 1);
  if (path.filename() != "." && path.filename() != "..") {
    const fs::path folder = fs::canonical(path.parent_path(), error);
    if (!error) RequireUpFrom(folder / path.filename());
  }
  if (follow) RequireUpFrom(fs::canonical(source, error));
}

void MarkerCheck::RequireUpFrom(fs::path path) {
  for (; path.has_relative_path(); path = path.parent_path()) {
    const fs::path folder = path.parent_path();
    const auto [known, is_new] = markers_.try_emplace(folder);
    if (is_new) known->second = MarkersIn(folder);
    const std::string marker = MarkerOf(path.filename().native());
    if (const auto found = known->second.find(marker); found != known->second.end())
      RefuseMarked((folder / found->second).native());
    // We may be allowed to pass through a folder, but not to read it.
    std::error_code ignored;
    if (fs::exists(folder / marker, ignored)) RefuseMarked((folder / marker).native());
  }
}

}  // namespace fenceline::internal::checkpoint
