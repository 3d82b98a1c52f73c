#include "checkpoint/catalog.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <ranges>

#include "checkpoint/markers.h"
#include "checkpoint/partials.h"
#include "transport/base/errors.h"
#include "transport/base/files.h"

namespace fenceline::internal::checkpoint {
namespace {

constexpr std::string_view kReceiptFormat = "fenceline received ";
constexpr std::string_view kReceiptVersion = "fenceline received 1\n";

std::string ReceiptHeader(uint64_t sequence, const api::Stored& stored) {
  const Duration time = stored.time.time_since_epoch();
  return std::string(kReceiptVersion) +
         Encode(sequence, time.count(), stored.senders, stored.files, stored.bytes, stored.name);
}

}  // namespace

std::string ReceiptPath(const std::string& name) {
  return fmt::format("{}/{}", kCatalogFolder, PartialName(name));
}

std::string RemnantPath(const std::string& name) { return ReceiptPath(name) + ".deleted"; }

Catalog::Catalog(const Tree& tree, uint32_t keep, Warn warn)
    : keep_(keep), warn_(std::move(warn)), tree_(tree.Twin()) {
  const std::vector<api::Stored> all = List();
  if (!all.empty()) newest_ = all.back().name;
}

std::optional<Catalog::Receipt> Catalog::Read(const std::string& path) {
  // Another receiver may have deleted it just now.
  if (!tree_.Find(path)) return std::nullopt;
  std::array<std::byte, 512> start{};
  const ptrdiff_t count = ReadAt(tree_.Open(path, O_RDONLY | kFileFlags).get(), 0, start);
  if (count < 0) FileError("read", path);
  const std::string_view text = Bytes(start.data(), count).text();
  if (text.starts_with(kReceiptFormat) && text.size() >= kReceiptVersion.size() &&
      !text.starts_with(kReceiptVersion)) {
    throw Error(Failure(Code::kUnsupported, "{} was written by a newer release; use that",
                        Quoted(tree_.path() + "/" + path)));
  }
  Receipt receipt;
  api::Stored& stored = receipt.stored;
  Duration::rep time = 0;
  std::string_view name;
  Reader fields(text.substr(std::min(text.size(), kReceiptVersion.size())));
  fields(receipt.sequence, time, stored.senders, stored.files, stored.bytes, name);
  stored.name = name;
  stored.time += Duration(time);
  receipt.header_bytes = ReceiptHeader(receipt.sequence, stored).size();
  if (text.starts_with(kReceiptVersion) && fields.ok() && IsPlainPath(name) &&
      path == ReceiptPath(stored.name)) {
    return receipt;
  }
  if (damaged_.insert(path).second)
    warn_(Quoted(path) + " is damaged, so its checkpoint is neither listed nor deleted; remove it");
  return std::nullopt;
}

std::vector<Catalog::Receipt> Catalog::ReadAll() {
  tree_.Forget();
  if (!tree_.Find(kCatalogFolder)) return {};
  const std::set<std::string> markers = MarkersAmongRoots(tree_);
  std::vector<Receipt> receipts;
  for (const auto& [file, is_folder] : tree_.List(kCatalogFolder)) {
    if (is_folder || file.find('.') != std::string::npos) continue;
    std::optional<Receipt> receipt = Read(fmt::format("{}/{}", kCatalogFolder, file));
    if (!receipt) continue;
    const std::string& name = receipt->stored.name;
    receipt->is_whole = tree_.Find(name) && !markers.contains(MarkerOf(name));
    receipts.push_back(std::move(*receipt));
  }
  std::ranges::sort(receipts, {}, &Receipt::sequence);
  return receipts;
}

std::vector<api::Stored> Catalog::List() {
  const std::scoped_lock lock(disk_mutex_);
  std::vector<api::Stored> whole;
  for (Receipt& receipt : ReadAll()) {
    if (receipt.is_whole) whole.push_back(std::move(receipt.stored));
  }
  return whole;
}

void Catalog::ForEach(const Receipt& receipt, const VisitRecord& visit) {
  const std::string& name = receipt.stored.name;
  const Descriptor file = tree_.Open(ReceiptPath(name), O_RDONLY | kFileFlags);
  const off_t end = lseek(file.get(), 0, SEEK_END);
  if (end < static_cast<off_t>(receipt.header_bytes)) FileError("read", ReceiptPath(name));
  for (RecordReader reader(file.get(), receipt.header_bytes, end); reader.Next();) {
    errno = EBADMSG;
    const std::string& path = reader.record().entry.path;
    if (!IsPlainPath(path) || RootOf(path) != name) FileError("read", ReceiptPath(name));
    visit(reader.record());
  }
}

void Catalog::ForEachOf(const std::string& name, const VisitRecord& visit) {
  const std::scoped_lock lock(disk_mutex_);
  if (const std::optional<Receipt> receipt = Read(ReceiptPath(name))) ForEach(*receipt, visit);
}

std::vector<std::string> Catalog::PathsOf(const std::string& name, uint32_t rank) {
  const std::scoped_lock lock(disk_mutex_);
  const std::optional<Receipt> receipt = Read(ReceiptPath(name));
  if (!receipt) {
    InvalidArgument(fmt::format(
        "there is no record of which rank sent what of {}; fetch it by path", Quoted(name)));
  }
  if (rank >= receipt->stored.senders) {
    InvalidArgument(fmt::format("{} has ranks 0 to {}, and no rank {}; fetch it by path",
                                Quoted(name), receipt->stored.senders - 1, rank));
  }
  std::vector<std::string> paths;
  bool has_unranked = false;
  ForEach(*receipt, [&](const Record& record) {
    const Entry& entry = record.entry;
    has_unranked = has_unranked || (record.rank == kNoRank && entry.kind < EntryKind::kFolder);
    if (record.rank == rank && entry.kind != EntryKind::kFolderEnd &&
        (paths.empty() || !IsBelow(entry.path, paths.back()))) {
      paths.push_back(entry.path);
    }
  });
  if (!paths.empty() || !has_unranked) return paths;
  InvalidArgument(
      fmt::format("not all senders of {} gave their ranks; fetch it by path", Quoted(name)));
}

void Catalog::Add(const std::string& name, uint32_t senders, const Listing& listing) {
  const std::scoped_lock lock(disk_mutex_);
  const std::vector<Receipt> earlier = ReadAll();
  api::Stored stored{.name = name, .senders = senders, .time = std::chrono::system_clock::now()};
  const std::string path = ReceiptPath(name);
  const std::string draft = path + ".new";
  if (mkdirat(tree_.root(), kCatalogFolder, 0777) != 0 && errno != EEXIST)
    FileError("make", kCatalogFolder);
  Listing copy(tree_.Open(draft, O_WRONLY | O_CREAT | O_TRUNC | kFileFlags),
               ReceiptHeader(0, stored).size());
  listing.ForEach([&](const Record& record) {
    stored.files += record.entry.kind == EntryKind::kFile ? 1 : 0;
    stored.bytes += record.entry.size;
    copy.Add(record);
  });
  copy.Flush();
  const uint64_t sequence = earlier.empty() ? 1 : earlier.back().sequence + 1;
  const auto [folder, draft_name] = tree_.Place(draft);
  if (!WriteAt(copy.file(), 0, Bytes(ReceiptHeader(sequence, stored))) || fsync(copy.file()) != 0 ||
      renameat(folder, draft_name, folder, PartialName(name).c_str()) != 0 || fsync(folder) != 0 ||
      fsync(tree_.root()) != 0) {
    FileError("write", path);
  }
  {
    const std::scoped_lock names(names_mutex_);
    newest_ = name;
  }
  // What has not been resumed while two others came never will be.
  if (earlier.empty()) return;
  const time_t before = std::chrono::system_clock::to_time_t(earlier.back().stored.time);
  const Status swept = Caught([&] { Partials(tree_).SweepAbandoned(before); });
  if (!swept.ok()) warn_(swept.message());
}

bool Catalog::IsAsReceived(const Record& record, const struct stat& status) {
  switch (record.entry.kind) {
    case EntryKind::kFile: return S_ISREG(status.st_mode) && StampOfStaged(status) == record.stamp;
    case EntryKind::kLink:
      return S_ISLNK(status.st_mode) && tree_.ReadLink(record.entry.path) == record.entry.target;
    default: return S_ISDIR(status.st_mode);
  }
}

void Catalog::DeleteEntries(const Receipt& receipt) {
  const std::string& name = receipt.stored.name;
  const std::string marker = MarkerOf(name);
  // What is half deleted must not pass for a checkpoint.
  tree_.Open(marker, O_RDONLY | O_CREAT | kFileFlags);
  if (fsync(tree_.root()) != 0) FileError("sync", tree_.path());
  ForEach(receipt, [&](const Record& record) {
    const Entry& entry = record.entry;
    const std::optional<struct stat> status = tree_.Find(entry.path);
    if (!status || !IsAsReceived(record, *status)) return;
    if (entry.kind == EntryKind::kFolder) {
      tree_.OpenUp(entry.path, *status, 0700);
      if (IsRoot(entry)) tree_.Open(name + "/" + marker, O_RDONLY | O_CREAT | kFileFlags);
      return;
    }
    const bool is_folder = entry.kind == EntryKind::kFolderEnd;
    if (is_folder && IsRoot(entry)) tree_.Remove(name + "/" + marker);
    const auto [parent, last] = tree_.Place(entry.path);
    if (unlinkat(parent, last, is_folder ? AT_REMOVEDIR : 0) != 0 && errno != ENOTEMPTY)
      FileError("remove", entry.path);
  });
  if (syncfs(tree_.root()) != 0) FileError("sync", tree_.path());
  if (tree_.Find(name)) {
    tree_.Open(RemnantPath(name), O_RDONLY | O_CREAT | kFileFlags);
    warn_(Quoted(name) + " is deleted, but for what it held that was not received");
  }
  tree_.Remove(marker);
}

void Catalog::Delete(const Receipt& receipt) {
  const std::string& name = receipt.stored.name;
  const Partials partials(tree_);
  partials.ClaimRoot(name, false);
  std::string changed;
  ForEach(receipt, [&](const Record& record) {
    const std::optional<struct stat> status = tree_.Find(record.entry.path);
    if (status && changed.empty() && !IsAsReceived(record, *status)) changed = record.entry.path;
    if (status && record.entry.kind == EntryKind::kFolder && changed.empty())
      tree_.OpenUp(record.entry.path, *status, 0500);
  });
  if (changed.empty()) {
    DeleteEntries(receipt);
  } else {
    warn_(fmt::format("{} is not as it was received, so {} stays, and no longer counts",
                      Quoted(changed), Quoted(name)));
  }
  tree_.Remove(ReceiptPath(name));
}

void Catalog::Prune() {
  if (keep_ == 0) return;
  const std::scoped_lock lock(disk_mutex_);
  std::vector<Receipt> receipts;
  if (const Status read = Caught([&] { receipts = ReadAll(); }); !read.ok()) warn_(read.message());
  for (uint32_t kept = 0; kept < keep_ && !receipts.empty(); receipts.pop_back())
    kept += receipts.back().is_whole ? 1 : 0;
  for (const Receipt& receipt : receipts) {
    std::unique_lock names(names_mutex_);
    if (pinned_.contains(receipt.stored.name)) {
      passed_over_.insert(receipt.stored.name);
      continue;
    }
    being_deleted_ = receipt.stored.name;
    names.unlock();
    if (const Status status = Caught([&] { Delete(receipt); }); !status.ok())
      warn_(fmt::format("{} is not deleted: {}", Quoted(receipt.stored.name), status.message()));
    names.lock();
    being_deleted_.clear();
  }
}

Catalog::Pin Catalog::PinToFetch(const std::string& name) {
  const std::scoped_lock lock(disk_mutex_);
  if (!name.empty()) return TryPin(name);
  for (const std::vector<Receipt> all = ReadAll(); const Receipt& each : std::views::reverse(all)) {
    if (each.is_whole) return TryPin(each.stored.name);
  }
  throw Error({Code::kUnavailable, "it has no checkpoint yet; send one, or name what to fetch"});
}

Catalog::Pin Catalog::TryPin(const std::string& name) {
  const std::scoped_lock lock(names_mutex_);
  if (name == being_deleted_) return nullptr;
  const auto place = pinned_.insert(name);
  return {&*place, [this, place](const std::string* /*name*/) {
            const std::scoped_lock again(names_mutex_);
            if (pinned_.count(*place) == 1 && passed_over_.erase(*place) > 0) is_due_ = true;
            pinned_.erase(place);
          }};
}

std::string Catalog::newest() const {
  const std::scoped_lock lock(names_mutex_);
  return newest_;
}

}  // namespace fenceline::internal::checkpoint
