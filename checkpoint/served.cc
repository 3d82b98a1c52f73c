#include "checkpoint/served.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "checkpoint/markers.h"
#include "transport/base/errors.h"
#include "transport/base/files.h"

namespace fenceline::internal::checkpoint {
namespace {

[[noreturn]] void ChangedAtReceiver(std::string_view path) {
  throw Error(
      Failure(Code::kStale, "{} changed while it was fetched; fetch it again", Quoted(path)));
}

[[noreturn]] void Incomplete(std::string_view path) {
  throw Error(
      Failure(Code::kUnavailable, "{} is marked as incomplete; send it again", Quoted(path)));
}

// What a folder holds comes before the folder's longer neighbours.
bool ListsBefore(std::string_view first, std::string_view second) {
  const auto weight = [](char c) { return c == '/' ? 0 : static_cast<unsigned char>(c); };
  return std::ranges::lexicographical_compare(first, second, {}, weight, weight);
}

}  // namespace

Served::Served(const Tree& tree, Catalog& catalog, const Hello& hello, std::string_view paths)
    : tree_(tree.Twin(true)),
      name_(catalog.PinToFetch(hello.name)),
      exclusions_(hello.exclude, true),
      // A full disk must not stop a restore.
      listing_(NewMemoryFile()) {
  const std::optional<struct stat> root = tree_.Find(*name_);
  if (root && S_ISLNK(root->st_mode)) {
    InvalidArgument(fmt::format("{} is a link, and none is followed; fetch what it leads to, {}",
                                Quoted(*name_), Quoted(tree_.ReadLink(*name_))));
  }
  if (!root) {
    const std::string newest = catalog.newest();
    throw Error(Failure(Code::kUnavailable, "it has no checkpoint {}; {}", Quoted(*name_),
                        newest.empty() ? "send it first" : "the newest is " + Quoted(newest)));
  }
  if (paths.empty() && tree_.Find(RemnantPath(*name_))) {
    throw Error(Failure(Code::kUnavailable,
                        "{} was deleted, but for files that were not received; "
                        "fetch those by path, or remove {} to serve what is there",
                        Quoted(*name_), Quoted(RemnantPath(*name_))));
  }
  const auto of_rank = [&] {
    return hello.rank != kNoRank ? catalog.PathsOf(*name_, hello.rank) : std::vector<std::string>();
  };
  const std::vector<std::string> sent = selected_ = of_rank();
  if (hello.rank == kNoRank && paths.empty()) selected_ = {*name_};
  Select(paths);
  stamp_ = Walk([&](const Entry& entry, const struct stat& /*status*/) {
    listing_.Add({.entry = entry});
    total_bytes_ += entry.size;
  });
  listing_.Flush();
  RequireAsReceived(catalog);
  if (of_rank() != sent) ChangedAtReceiver(*name_);
}

void Served::Select(std::string_view paths) {
  for (Reader reader(paths); !reader.complete();) {
    std::string_view path;
    reader(path);
    if (!reader.ok()) ProtocolError();
    RequirePlainPath("the path", path);
    selected_.push_back(fmt::format("{}/{}", *name_, path));
  }
  std::ranges::sort(selected_, ListsBefore);
  std::vector<std::string> tops;
  for (std::string& path : selected_) {
    if (!tree_.Find(path)) {
      throw Error(
          Failure(Code::kUnavailable, "it has no {}; a dry run lists what it has", Quoted(path)));
    }
    if (tops.empty() || (path != tops.back() && !IsBelow(path, tops.back())))
      tops.push_back(std::move(path));
  }
  selected_ = std::move(tops);
}

// Only by its sizes, which a copy of the folder has too.
void Served::RequireAsReceived(Catalog& catalog) {
  std::string excluded;
  catalog.ForEachOf(*name_, [&](const Record& record) {
    const Entry& entry = record.entry;
    if (entry.kind == EntryKind::kFolderEnd || IsBelow(entry.path, excluded)) return;
    if (exclusions_.Matches(entry.path, entry.kind == EntryKind::kFolder)) excluded = entry.path;
    const auto after = std::ranges::upper_bound(selected_, entry.path, ListsBefore);
    if (entry.kind != EntryKind::kFile || entry.path == excluded || after == selected_.begin() ||
        (entry.path != *std::prev(after) && !IsBelow(entry.path, *std::prev(after)))) {
      return;
    }
    const std::optional<struct stat> status = tree_.Find(entry.path);
    if (status && S_ISREG(status->st_mode) && std::cmp_equal(status->st_size, entry.size)) return;
    throw Error(Failure(Code::kUnavailable,
                        "{} was received with {} bytes, and is {} now; fetch another checkpoint, "
                        "exclude that file, or remove {} there to serve what is left",
                        Quoted(entry.path), entry.size, status ? "different" : "missing",
                        Quoted(ReceiptPath(*name_))));
  });
}

void Served::WalkFrom(const std::string& path, const Visitor& visit) {
  if (path.ends_with(kMarkerSuffix)) Incomplete(path.substr(0, path.rfind('/')));
  errno = ENAMETOOLONG;
  if (path.size() > kMaxPathBytes) FileError("read", path);
  const std::optional<struct stat> status = tree_.Find(path);
  if (!status) ChangedAtReceiver(path);
  if (exclusions_.Matches(path, S_ISDIR(status->st_mode))) return;
  Entry entry{.mode = status->st_mode & kKeptMode, .path = path};
  if (S_ISREG(status->st_mode)) {
    entry.size = status->st_size;
  } else if (S_ISLNK(status->st_mode)) {
    entry.kind = EntryKind::kLink;
    entry.target = tree_.ReadLink(path);
  } else if (S_ISDIR(status->st_mode)) {
    entry.kind = EntryKind::kFolder;
    visit(entry, *status);
    for (const auto& each : tree_.List(path)) WalkFrom((path + "/").append(each.first), visit);
    entry.kind = EntryKind::kFolderEnd;
  } else {
    return;
  }
  visit(entry, *status);
}

uint64_t Served::Walk(const Visitor& visit) {
  tree_.Forget();
  uint64_t stamp = 0;
  const Visitor note = [&](const Entry& entry, const struct stat& status) {
    std::string text = Encode(stamp);
    EncodeEntry(entry, text);
    if (entry.kind == EntryKind::kFile)
      Writer{text}(StampOfStaged(status), status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
    stamp = DigestOf(text)[0];
    visit(entry, status);
  };
  std::vector<Entry> open;  // The folders on the way.
  const auto leave_for = [&](std::string_view path) {
    for (; !open.empty() && !IsBelow(path, open.back().path); open.pop_back()) {
      open.back().kind = EntryKind::kFolderEnd;
      note(open.back(), {});
    }
  };
  for (const std::string& path : selected_) {
    leave_for(path);
    size_t slash = open.empty() ? 0 : open.back().path.size();
    while ((slash = path.find('/', slash + 1)) != std::string::npos) {
      const std::string folder = path.substr(0, slash);
      const std::optional<struct stat> status = tree_.Find(folder);
      if (!status || !S_ISDIR(status->st_mode)) ChangedAtReceiver(folder);
      if (exclusions_.Matches(folder, true)) break;
      open.push_back({EntryKind::kFolder, 1, status->st_mode & kKeptMode, 0, folder});
      note(open.back(), *status);
    }
    if (slash == std::string::npos) WalkFrom(path, note);
  }
  leave_for({});
  // After the walk: a switch that starts later, and changes anything, changes the stamp.
  if (MarkersAmongRoots(tree_).contains(MarkerOf(*name_))) Incomplete(*name_);
  return stamp;
}

std::string Served::Entries(bool from_start) {
  RecordReader reader = listing_.From(from_start ? 0 : next_entry_);
  std::string encoded;
  uint64_t bytes = 0;
  for (size_t count = 0; count < kMaxBatchEntries && encoded.size() <= kFullCallBytes &&
                         bytes < kBatchBytes && reader.Next();
       ++count) {
    EncodeEntry(reader.record().entry, encoded);
    bytes += reader.record().entry.size;
  }
  next_entry_ = reader.offset();
  return encoded;
}

void Served::Verify() {
  uint64_t stamp = 0;
  const Status status = Caught([&] { stamp = Walk([](const Entry&, const struct stat&) {}); });
  if (!status.ok() || stamp != stamp_) ChangedAtReceiver(*name_);
}

void Served::ReadBlocks(std::string_view blocks, size_t most_bytes,
                        const std::function<std::span<std::byte>(size_t)>& room,
                        const std::function<void(Bytes)>& on_read) const {
  Tree tree = tree_.Twin(true);
  std::string open_path;
  Descriptor file;
  for (Reader reader(blocks); !reader.complete();) {
    std::string_view path;
    uint64_t offset = 0;
    uint32_t bytes = 0;
    reader(path, offset, bytes);
    if (!reader.ok() || !IsPlainPath(path) || RootOf(path) != *name_ || bytes > most_bytes ||
        bytes > kBlockBytes || offset > kUnknownSize - bytes) {
      ProtocolError();
    }
    most_bytes -= bytes;
    if (path != open_path) {
      open_path = path;
      const std::optional<struct stat> status = tree.Find(open_path);
      if (!status || !S_ISREG(status->st_mode)) ChangedAtReceiver(path);
      file = tree.Open(open_path, O_RDONLY | kFileFlags);
    }
    const std::span<std::byte> into = room(bytes);
    const ptrdiff_t count = ReadAt(file.get(), offset, into);
    if (count < 0) FileError("read", path);
    if (count < bytes) ChangedAtReceiver(path);
    on_read(into);
  }
}

std::string Served::Digests(std::string_view blocks) const {
  std::vector<std::byte> block;
  std::string prints;
  const auto room = [&](size_t bytes) {
    block.resize(std::max(block.size(), bytes));
    return std::span(block).first(bytes);
  };
  ReadBlocks(blocks, kMaxComparedBytes, room, [&](Bytes bytes) {
    const Fingerprint print = Fingerprint::Of(bytes);
    Writer{prints}(print.digest[0], print.digest[1], print.sample);
  });
  return prints;
}

size_t Served::Read(std::string_view blocks, std::span<std::byte> into) const {
  if (into.size() < sizeof(Digest) + kBlockBytes) ProtocolError();
  size_t filled = sizeof(Digest);
  ReadBlocks(
      blocks, kBlockBytes, [&](size_t bytes) { return into.subspan(filled, bytes); },
      [&](Bytes bytes) { filled += bytes.size(); });
  const Digest digest = DigestOf(into.first(filled).subspan(sizeof(Digest)));
  std::memcpy(into.data(), digest.data(), sizeof digest);
  return filled;
}

}  // namespace fenceline::internal::checkpoint
