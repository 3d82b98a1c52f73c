#include "checkpoint/snapshot.h"

#include <fcntl.h>

#include <algorithm>
#include <future>

#include "checkpoint/links.h"
#include "checkpoint/markers.h"
#include "third_party/xxhash/wide.h"
#include "transport/base/errors.h"
#include "transport/base/files.h"
#include "transport/base/workers.h"

namespace fenceline::internal::checkpoint {
namespace {

[[noreturn]] void Changed(const Found& found, std::string_view how) {
  if (found.source.empty()) {
    throw Error(Failure(Code::kUnavailable,
                        "the memory of {} changed while it was sent; leave it alone until the "
                        "checkpoint has ended, or copy it through a writer",
                        Quoted(found.entry.path)));
  }
  throw Error(Failure(Code::kUnavailable,
                      "{} {} while it was sent; send it again when it is finished",
                      Quoted(found.source), how));
}

// A writer can put mtime back, but not ctime.
std::array<int64_t, 7> FieldsOf(const struct stat& status) {
  return {static_cast<int64_t>(status.st_ino),
          status.st_mode,
          status.st_size,
          status.st_mtim.tv_sec,
          status.st_mtim.tv_nsec,
          status.st_ctim.tv_sec,
          status.st_ctim.tv_nsec};
}

// A folder's stamp covers the names in it, and not its times: a name that came and went again has
// changed nothing.
uint64_t StampOf(const Found& found) {
  if (S_ISREG(found.status.st_mode)) return DigestOf(FieldsOf(found.status))[0];
  std::string text;
  EncodeEntry(found.entry, text);
  for (const std::string& name : found.names) Writer{text}(name);
  return DigestOf(text)[0];
}

}  // namespace

SourceFile::SourceFile(const Found& found, Links links) : found_(found) {
  if (found.source.empty()) return;
  const int follow = links == Links::kFollow ? 0 : O_NOFOLLOW;
  file_ = Descriptor(open(found.source.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC | follow));
  if (!file_) FileError("read", found.source);
}

void SourceFile::Read(uint64_t offset, std::span<std::byte> into) const {
  if (!file_) {
    std::ranges::copy(found_.item->memory->subspan(offset, into.size()), into.begin());
    return;
  }
  const ptrdiff_t count = ReadAt(file_.get(), offset, into);
  if (count < 0) FileError("read", found_.source);
  if (count < std::ssize(into)) Changed(found_, "shrank");
}

void SourceFile::AddToChecksum(const Digest& block) {
  checksum_ = DigestOf(std::array{checksum_, block[0], block[1]})[0];
}

void SourceFile::RequireSameStatus() const {
  if (!file_) return;
  struct stat now{};
  if (fstat(file_.get(), &now) != 0) FileError("read", found_.source);
  if (FieldsOf(now) != FieldsOf(found_.status))
    Changed(found_, now.st_size < found_.status.st_size ? "shrank" : "changed");
}

RunningDigest::RunningDigest() : state_(XXH3_createState(), XXH3_freeState) {
  if (state_ == nullptr) throw std::bad_alloc();
  XXH3_128bits_reset(state_.get());
}

void RunningDigest::Add(Bytes part) {
  xxh3::HasWideVectors() ? xxh3::WideUpdate128(state_.get(), part.data(), part.size())
                         : void(XXH3_128bits_update(state_.get(), part.data(), part.size()));
}

Digest RunningDigest::Take() {
  const XXH128_hash_t hash = XXH3_128bits_digest(state_.get());
  XXH3_128bits_reset(state_.get());
  return {hash.high64, hash.low64};
}

void Snapshot::Take(Taken& group, const checkpoint::Visit& visit) {
  const LinkCheck link_check(group.items);
  // Where the walk comes in from outside, and whether it goes on to what that leads to.
  std::vector<std::pair<std::string, bool>> entrances;
  const size_t first_stamp = stamps_.size();
  try {
    for (const Item& item : group.items) {
      Walk(item, options_, [&](const Found& found) {
        check_();
        if (found.entry.path.ends_with(kMarkerSuffix)) RefuseMarked(found.source);
        if (found.is_followed || (found.entry.path == item.path && !found.source.empty()))
          entrances.emplace_back(found.source, found.entry.kind != EntryKind::kLink);
        if (options_.links == Links::kInside && found.entry.kind == EntryKind::kLink)
          link_check.Require(found);
        stamps_.push_back(StampOf(found));
        visit(found);
      });
    }
  } catch (const Error&) {
    stamps_.resize(first_stamp);
    throw;
  }
  // After the walk: a switch that starts later, and changes anything, changes a stamp.
  MarkerCheck marker_check;
  for (const auto& [source, follow] : entrances) marker_check.Require(source, follow);
  group.first_stamp = first_stamp;
}

// A folder's stamp covers its names, so the walks stay in step for as long as the stamps agree.
void Snapshot::Visit(size_t group, const checkpoint::Visit& visit) {
  Taken& taken = groups_.at(group);
  if (!taken.first_stamp) return Take(taken, visit);
  size_t next = *taken.first_stamp;
  for (const Item& item : taken.items) {
    Walk(item, options_, [&](const Found& found) {
      check_();
      if (next == stamps_.size() || stamps_[next++] != StampOf(found)) {
        Changed(found,
                S_ISDIR(found.status.st_mode) ? "changed, or gained or lost a name," : "changed");
      }
      visit(found);
    });
  }
}

SourceFile Snapshot::Open(const Found& found) {
  SourceFile file(found, options_.links);
  if (next_file_ == checksums_.size() && !found.source.empty()) {
    const int watch = writers_.Watch(file.descriptor(), found.entry.size);
    if (watch != WriterWatch::kUnwatched) watches_[next_file_] = watch;
  }
  return file;
}

void Snapshot::Close(const SourceFile& file, const Found& found) {
  file.RequireSameStatus();
  if (next_file_ == checksums_.size()) checksums_.push_back(file.checksum());
  if (checksums_[next_file_++] != file.checksum()) Changed(found, "changed");
}

void Snapshot::Reread(const Found& found, size_t number, std::span<std::byte> block) {
  SourceFile file(found, options_.links);
  const auto watch = watches_.find(number);
  if (watch != watches_.end() && !writers_.MayHaveHadWriter(file.descriptor(), watch->second))
    return file.RequireSameStatus();
  for (uint64_t offset = 0; offset < found.entry.size; offset += kBlockBytes) {
    check_();
    const auto part = block.first(std::min(kBlockBytes, found.entry.size - offset));
    file.Read(offset, part);
    file.AddToChecksum(DigestOf(part));
  }
  if (file.checksum() != checksums_.at(number)) Changed(found, "changed");
}

// Each file's first look came before this call and its last comes after, so if none differs there
// was a moment when all were as they have arrived.
void Snapshot::Verify() {
  constexpr size_t kFilesAtOnce = 256;
  std::vector<std::byte> block(kBlockBytes);
  std::vector<Found> files;
  size_t next = 0;
  std::future<void> reading;
  // Another thread reads while this one walks on.
  Workers reader(1, "fenceline-ckpt");
  const auto hand_over = [&] {
    if (reading.valid()) reading.get();
    std::packaged_task<void()> read([&, batch = std::exchange(files, {})] {
      for (const Found& found : batch) Reread(found, next++, block);
    });
    reading = read.get_future();
    reader.Run(std::move(read));
  };
  for (size_t group = 0; group < groups_.size(); ++group) {
    Visit(group, [&](const Found& found) {
      if (found.entry.kind != EntryKind::kFile || found.is_left_out || found.item->input) return;
      files.push_back(found);
      if (files.size() == kFilesAtOnce) hand_over();
    });
  }
  hand_over();
  reading.get();
}

}  // namespace fenceline::internal::checkpoint
