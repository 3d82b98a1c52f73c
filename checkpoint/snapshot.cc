#include "checkpoint/snapshot.h"

#include <fcntl.h>

#include <algorithm>

#include "checkpoint/links.h"
#include "checkpoint/markers.h"
#include "transport/base/errors.h"
#include "transport/base/files.h"
#include "transport/base/text.h"
#include "transport/base/wire.h"

namespace fenceline::checkpoint {
namespace {

[[noreturn]] void Changed(const Found& found, std::string_view how) {
  throw Error(internal::Failure(Code::kUnavailable,
                                "'{}' {} while it was sent; send it again when it is finished",
                                internal::Printable(found.source, kMaxPathBytes), how));
}

// A writer can put mtime back, but not ctime.
std::string StatusText(const struct stat& status) {
  return internal::Encode(status.st_ino, status.st_mode, status.st_size, status.st_mtim.tv_sec,
                          status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

// A folder's times do not count: a name that came and went again has changed nothing.
uint64_t StampOf(const Found& found) {
  std::string text;
  EncodeEntry(found.entry, text);
  if (S_ISREG(found.status.st_mode)) text += StatusText(found.status);
  for (const std::string& name : found.names) internal::Writer{text}(name);
  return DigestOf(text)[0];
}

}  // namespace

SourceFile::SourceFile(const Found& found, Links links)
    : found_(found), checksum_(XXH3_createState(), XXH3_freeState) {
  if (checksum_ == nullptr) throw std::bad_alloc();
  const int follow = links == Links::kFollow ? 0 : O_NOFOLLOW;
  file_ =
      internal::Descriptor(open(found.source.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC | follow));
  if (!file_) FileError("read", found.source);
  RequireSameStatus();
  ResetChecksum();
}

void SourceFile::Read(uint64_t offset, std::span<std::byte> into) const {
  const ptrdiff_t count = internal::ReadAt(file_.get(), offset, into);
  if (count < 0) FileError("read", found_.source);
  if (count < std::ssize(into)) Changed(found_, "shrank");
}

void SourceFile::AddToChecksum(Bytes bytes) {
  XXH3_64bits_update(checksum_.get(), bytes.data(), bytes.size());
}

void SourceFile::ResetChecksum() { XXH3_64bits_reset(checksum_.get()); }

uint64_t SourceFile::checksum() const { return XXH3_64bits_digest(checksum_.get()); }

void SourceFile::RequireSameStatus() const {
  struct stat now{};
  if (fstat(file_.get(), &now) != 0) FileError("read", found_.source);
  if (StatusText(now) != StatusText(found_.status))
    Changed(found_, now.st_size < found_.status.st_size ? "shrank" : "changed");
}

void Snapshot::RequireUninterrupted() const {
  if (monitor_.interrupted()) throw Error({Code::kCancelled, "interrupted"});
}

Snapshot::Snapshot(const std::vector<Root>& roots, Links links, const Monitor& monitor,
                   const Visit& visit)
    : roots_(roots), links_(links), monitor_(monitor) {
  const LinkCheck link_check(roots);
  // Where the walk comes in from outside, and whether it goes on to what that leads to.
  std::vector<std::pair<std::string, bool>> entrances;
  Walk(roots, links, [&](const Found& found) {
    RequireUninterrupted();
    if (found.entry.path.ends_with(kMarkerSuffix)) RefuseMarked(found.source);
    if (found.is_followed || (IsRoot(found.entry) && found.source != "-"))
      entrances.emplace_back(found.source, found.entry.kind != EntryKind::kLink);
    if (links == Links::kInside && found.entry.kind == EntryKind::kLink) link_check.Require(found);
    stamps_.push_back(StampOf(found));
    visit(found);
  });
  // After the walk: a switch that starts later, and changes anything, changes a stamp.
  MarkerCheck marker_check;
  for (const auto& [source, follow] : entrances) marker_check.Require(source, follow);
}

// A folder's stamp covers its names, so the walks stay in step for as long as the stamps agree.
void Snapshot::Revisit(const Visit& visit) const {
  size_t next = 0;
  Walk(roots_, links_, [&](const Found& found) {
    RequireUninterrupted();
    if (stamps_.at(next++) != StampOf(found)) {
      Changed(found,
              S_ISDIR(found.status.st_mode) ? "changed, or gained or lost a name," : "changed");
    }
    visit(found);
  });
}

SourceFile Snapshot::Open(const Found& found) {
  SourceFile file(found, links_);
  readings_.push_back({.watch = writers_.Watch(file.descriptor(), found.entry.size)});
  return file;
}

void Snapshot::Close(const SourceFile& file) {
  file.RequireSameStatus();
  readings_.back().checksum = file.checksum();
}

// Each file's first look came before this call and its last comes after, so if none differs there
// was a moment when all were as they have arrived.
void Snapshot::Verify() {
  std::vector<std::byte> block(kBlockBytes);
  size_t next = 0;
  Revisit([&](const Found& found) {
    if (!S_ISREG(found.status.st_mode)) return;
    const Reading& reading = readings_.at(next++);
    SourceFile file(found, links_);
    if (!writers_.MayHaveHadWriter(file.descriptor(), reading.watch)) return;
    for (uint64_t offset = 0; offset < found.entry.size; offset += kBlockBytes) {
      RequireUninterrupted();
      const auto part = std::span(block).first(std::min(kBlockBytes, found.entry.size - offset));
      file.Read(offset, part);
      file.AddToChecksum(part);
    }
    if (file.checksum() != reading.checksum) Changed(found, "changed");
  });
}

}  // namespace fenceline::checkpoint
