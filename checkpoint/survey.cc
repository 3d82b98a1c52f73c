#include "checkpoint/survey.h"

#include "checkpoint/markers.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::checkpoint {
namespace {

[[noreturn]] void OutOfPlace(std::string_view path) {
  throw Error(internal::Failure(Code::kRefused, "the sender's entry '{}' is out of its place",
                                internal::Printable(path)));
}

}  // namespace

std::vector<std::string> Survey::Add(const Entry& entry) {
  const std::string_view inside = open_.empty() ? std::string_view() : open_.back().path;
  if (entry.kind == EntryKind::kFolderEnd) {
    if (entry.path != inside) OutOfPlace(entry.path);
    return Leave();
  }
  const size_t slash = IsRoot(entry) ? 0 : entry.path.rfind('/');
  if (std::string_view(entry.path).substr(0, slash) != inside) OutOfPlace(entry.path);
  const bool is_unlisted = !open_.empty() && extras_ != Extras::kKeep &&
                           open_.back().unclaimed.erase(entry.path.substr(slash + 1)) == 0;
  const bool is_folder = entry.kind == EntryKind::kFolder;
  if (is_folder) open_.push_back({.path = entry.path, .unclaimed = {}});
  const std::optional<struct stat> status = tree_.Find(entry.path);
  if (!status) return {};
  // Its other spelling would pass for an extra.
  if (is_unlisted) {
    throw Error(internal::Failure(Code::kUnavailable,
                                  "'{}' has just appeared, or the file system ignores case and has "
                                  "it under another spelling; move that away",
                                  internal::Printable(entry.path, kMaxPathBytes)));
  }
  if (S_ISDIR(status->st_mode) == is_folder) {
    if (is_folder) Look(entry, *status);
    return {};
  }
  // --delete is about what a sent folder holds, and no folder was sent.
  if (IsRoot(entry) && !is_folder) {
    throw Error(internal::Failure(Code::kUnavailable,
                                  "'{}' exists, and is a folder, but what is sent is not; move it "
                                  "away, or send under another name",
                                  internal::Printable(entry.path, kMaxPathBytes)));
  }
  if (extras_ == Extras::kDelete) return {entry.path};
  throw Error(
      internal::Failure(Code::kUnavailable,
                        "'{}' exists, and is {}a folder; move it away, or give `receive` --delete",
                        internal::Printable(entry.path, kMaxPathBytes), is_folder ? "not " : ""));
}

void Survey::Try(const Entry& entry) {
  for (const std::string& path : Add(entry)) tree_.RequireRemovable(path);
}

// What would stop the switch half way is found now.
void Survey::Look(const Entry& entry, const struct stat& status) {
  tree_.RequireOurMount(entry.path);
  const auto [parent, name] = tree_.Place(entry.path);
  if (status.st_uid != geteuid() && faccessat(parent, name, R_OK | W_OK | X_OK, AT_EACCESS) != 0)
    FileError("write in", entry.path);
  tree_.OpenUp(entry.path, status, 0500);
  if (extras_ == Extras::kKeep) return;
  open_.back().unclaimed = tree_.List(entry.path);
  if (!IsRoot(entry)) return;
  // These go last.
  const std::string marker = MarkerOf(entry.path);
  std::erase_if(open_.back().unclaimed,
                [&](const std::string& each) { return WithoutPart(each) == marker; });
}

std::vector<std::string> Survey::Leave() {
  std::vector<std::string> paths;
  for (const std::string& name : open_.back().unclaimed)
    paths.push_back(open_.back().path + "/" + name);
  open_.pop_back();
  if (paths.empty() || extras_ == Extras::kDelete) return paths;
  throw Error(internal::Failure(
      Code::kUnavailable,
      "'{}'{} would be left among the files of the new checkpoint, which lacks it; give `receive` "
      "--delete to delete such files, --merge to keep them, or another folder",
      internal::Printable(paths.front(), kMaxPathBytes),
      paths.size() > 1 ? fmt::format(", and {} more beside it,", paths.size() - 1) : ""));
}

void Survey::End() const {
  if (!open_.empty()) OutOfPlace(open_.back().path);
}

}  // namespace fenceline::checkpoint
