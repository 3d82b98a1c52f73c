#include "checkpoint/links.h"

#include <optional>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::checkpoint {
namespace {

// As many as the kernel follows in one path.
constexpr int kMaxLinksFollowed = 40;

// Nothing if the path dangles or loops.
std::optional<std::pair<dev_t, ino_t>> IdentityOf(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return std::nullopt;
  return std::pair(status.st_dev, status.st_ino);
}

void PushNames(std::string_view path, std::vector<std::string>& stack) {
  const std::vector<std::string_view> names = internal::Split(path, '/');
  for (size_t i = names.size(); i > 0; --i) stack.emplace_back(names[i - 1]);
}

}  // namespace

LinkCheck::LinkCheck(const std::vector<Root>& roots) {
  for (const Root& root : roots) {
    if (root.source != "-") sources_[root.name] = root.source;
  }
}

void LinkCheck::Require(const Found& link) const {
  if (StaysInside(link)) return;
  InvalidArgument(fmt::format(
      "the link '{}' leads out of what is sent, to '{}'; give --follow-links (-L) to send what "
      "links lead to, or --keep-links to send them as they are",
      internal::Printable(link.source, kMaxPathBytes),
      internal::Printable(link.entry.target, kMaxPathBytes)));
}

// Resolves it as the receiver's kernel will, where the roots lie side by side under their names.
bool LinkCheck::StaysInside(const Found& link) const {
  std::vector<std::string> ahead;
  PushNames(link.entry.path, ahead);
  std::vector<std::string> reached;  // The path here of each step down.
  const auto identity = IdentityOf(link.source);
  for (int followed = 0; !ahead.empty();) {
    const std::string name = std::move(ahead.back());
    ahead.pop_back();
    if (name.empty() || name == ".") continue;
    if (reached.empty() && !sources_.contains(name)) return false;
    if (name == "..") {
      reached.pop_back();
      continue;
    }
    const std::string source = reached.empty() ? sources_.at(name) : reached.back() + "/" + name;
    struct stat status{};
    if (lstat(source.c_str(), &status) != 0) return !identity;
    if (S_ISLNK(status.st_mode)) {
      if (++followed > kMaxLinksFollowed) return !identity;
      const std::string target = ReadLink(source);
      if (target.starts_with('/')) return false;
      PushNames(target, ahead);
    } else if (S_ISDIR(status.st_mode) || S_ISREG(status.st_mode)) {
      reached.push_back(source);
    } else {
      return false;
    }
  }
  // Two roots need not be neighbours here.
  return !reached.empty() && IdentityOf(reached.back()) == identity;
}

}  // namespace fenceline::checkpoint
