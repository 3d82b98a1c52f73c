#include "checkpoint/links.h"

#include <optional>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal::checkpoint {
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
  const std::vector<std::string_view> names = Split(path, '/');
  for (size_t i = names.size(); i > 0; --i) stack.emplace_back(names[i - 1]);
}

}  // namespace

LinkCheck::LinkCheck(const std::vector<Item>& items) {
  for (const Item& item : items) {
    if (item.source.empty()) continue;
    sources_[item.path] = item.source;
    for (size_t slash = 0; (slash = item.path.find('/', slash + 1)) != std::string::npos;)
      sources_.try_emplace(item.path.substr(0, slash));
  }
}

void LinkCheck::Require(const Found& link) const {
  if (StaysInside(link)) return;
  InvalidArgument(fmt::format(
      "the link '{}' leads out of what is sent, to '{}'; give --follow-links (-L) to send what "
      "links lead to, or --keep-links to send them as they are",
      Printable(link.source, kMaxPathBytes), Printable(link.entry.target, kMaxPathBytes)));
}

// Resolves it as the receiver's kernel will, where the items lie under their paths.
bool LinkCheck::StaysInside(const Found& link) const {
  std::vector<std::string> ahead;
  PushNames(link.entry.path, ahead);
  // Of each step down: the path there, and the path here.
  std::vector<std::pair<std::string, std::string>> reached;
  const auto identity = IdentityOf(link.source);
  for (int followed = 0; !ahead.empty();) {
    const std::string name = std::move(ahead.back());
    ahead.pop_back();
    if (name.empty() || name == ".") continue;
    if (name == "..") {
      if (reached.empty()) return false;
      reached.pop_back();
      continue;
    }
    const std::string path = reached.empty() ? name : reached.back().first + "/" + name;
    const bool is_in_item = !reached.empty() && !reached.back().second.empty();
    if (!is_in_item && !sources_.contains(path)) return false;
    const std::string source = is_in_item ? reached.back().second + "/" + name : sources_.at(path);
    if (source.empty()) {
      reached.emplace_back(path, source);
      continue;
    }
    struct stat status{};
    if (lstat(source.c_str(), &status) != 0) return !identity;
    if (S_ISLNK(status.st_mode)) {
      if (++followed > kMaxLinksFollowed) return !identity;
      const std::string target = ReadLink(source);
      if (target.starts_with('/')) return false;
      PushNames(target, ahead);
    } else if (S_ISDIR(status.st_mode) || S_ISREG(status.st_mode)) {
      reached.emplace_back(path, source);
    } else {
      return false;
    }
  }
  // Two items need not be neighbours here.
  return !reached.empty() && IdentityOf(reached.back().second) == identity;
}

}  // namespace fenceline::internal::checkpoint
