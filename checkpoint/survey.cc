#include "checkpoint/survey.h"

#include "checkpoint/markers.h"
#include "transport/base/errors.h"

namespace fenceline::internal::checkpoint {

std::vector<std::string> Survey::Add(const Entry& entry) {
  if (entry.kind == EntryKind::kFolderEnd) return Leave();
  const std::optional<bool> was_folder = FindWhetherFolder(entry);
  const bool is_folder = entry.kind == EntryKind::kFolder;
  if (is_folder) open_.push_back({.path = entry.path, .merges = policy_.Merges(entry)});
  if (!was_folder) return {};
  if (*was_folder != is_folder) return Replace(entry);
  if (is_folder) Look(entry);
  return {};
}

std::optional<bool> Survey::FindWhetherFolder(const Entry& entry) {
  if (!open_.empty() && !open_.back().exists) return std::nullopt;
  const bool is_listed = !open_.empty() && !open_.back().merges;
  if (is_listed) {
    OpenFolder& folder = open_.back();
    if (const auto name = folder.unclaimed.extract(entry.path.substr(folder.path.size() + 1)))
      return name.mapped();
  }
  const std::optional<struct stat> status = tree_.Find(entry.path);
  if (!status) return std::nullopt;
  if (!is_listed) return S_ISDIR(status->st_mode);
  // Its other spelling would pass for an extra.
  throw Error(Failure(Code::kUnavailable,
                      "{} has just appeared, or the file system ignores case and has it under "
                      "another spelling; move that away",
                      Quoted(entry.path)));
}

std::vector<std::string> Survey::Replace(const Entry& entry) {
  const bool is_folder = entry.kind == EntryKind::kFolder;
  // --delete is about what a sent folder holds, and no folder was sent.
  if (IsRoot(entry) && !is_folder) {
    throw Error(Failure(Code::kUnavailable,
                        "{} exists, and is a folder, but what is sent is not; move it away, or "
                        "send under another name",
                        Quoted(entry.path)));
  }
  if (policy_.extras != Extras::kDelete) {
    throw Error(Failure(Code::kUnavailable,
                        "{} exists, and is {}a folder; move it away, or give --delete where it "
                        "arrives",
                        Quoted(entry.path), is_folder ? "not " : ""));
  }
  std::vector<std::string> paths;
  if (AddExtra(entry.path, !is_folder, paths)) return paths;
  throw Error(Failure(Code::kUnavailable,
                      "{} exists, and is or holds something that is excluded; move it away",
                      Quoted(entry.path)));
}

std::vector<std::string> Survey::Try(const Entry& entry) {
  std::vector<std::string> paths = Add(entry);
  for (const std::string& path : paths) tree_.RequireRemovable(path);
  return paths;
}

// What would stop the switch half way is found now.
void Survey::Look(const Entry& entry) {
  const std::optional<struct stat> status = tree_.Find(entry.path);
  if (!status) return;
  OpenFolder& folder = open_.back();
  folder.exists = true;
  tree_.RequireOurMount(entry.path);
  const auto [parent, name] = tree_.Place(entry.path);
  if (status->st_uid != geteuid() && faccessat(parent, name, R_OK | W_OK | X_OK, AT_EACCESS) != 0)
    FileError("write in", entry.path);
  tree_.OpenUp(entry.path, *status, 0500);
  if (folder.merges) return;
  folder.unclaimed = tree_.List(entry.path);
  if (!IsRoot(entry)) return;
  // These go last.
  const std::string marker = MarkerOf(entry.path);
  std::erase_if(folder.unclaimed,
                [&](const auto& each) { return WithoutPart(each.first) == marker; });
}

bool Survey::AddExtra(const std::string& path, bool is_folder, std::vector<std::string>& extras) {
  if (policy_.spared.Matches(path, is_folder)) return false;
  const size_t before = extras.size();
  bool is_all = true;
  if (is_folder && !policy_.spared.empty()) {
    if (const std::optional<struct stat> status = tree_.Find(path)) {
      tree_.OpenUp(path, *status, 0500);
    }
    for (const auto& [name, holds_more] : tree_.List(path))
      is_all = AddExtra((path + "/").append(name), holds_more, extras) && is_all;
  }
  if (!is_all) return false;
  extras.resize(before);
  extras.push_back(path);
  return true;
}

std::vector<std::string> Survey::Leave() {
  std::vector<std::string> paths;
  for (const auto& [name, is_folder] : open_.back().unclaimed)
    AddExtra(open_.back().path + "/" + name, is_folder, paths);
  open_.pop_back();
  if (paths.empty() || policy_.extras == Extras::kDelete) return paths;
  throw Error(Failure(
      Code::kUnavailable,
      "{}{} would be left among the files of the new checkpoint, which lacks it; where it arrives, "
      "give --delete to delete such files, --merge to keep them, or another folder",
      Quoted(paths.front()),
      paths.size() > 1 ? fmt::format(", and {} more beside it,", paths.size() - 1) : ""));
}

void Preview(Tree& tree, const Policy& policy, std::span<const Listing* const> listings,
             const std::function<void(const std::string&)>& on_deletion) {
  Survey survey(tree, policy);
  Listing::Merge(listings, [&](const Record& record) {
    for (const std::string& path : survey.Try(record.entry)) {
      if (on_deletion) on_deletion(path);
    }
  });
}

}  // namespace fenceline::internal::checkpoint
