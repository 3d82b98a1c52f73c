#include "checkpoint/partials.h"

#include <dirent.h>

#include <array>
#include <cerrno>
#include <charconv>

#include "checkpoint/entry.h"
#include "transport/base/errors.h"
#include "transport/base/files.h"
#include "transport/base/random.h"
#include "transport/base/text.h"

namespace fenceline::internal::checkpoint {
namespace {

constexpr std::string_view kPartialVersion = "fenceline partial 1\n";
constexpr size_t kPartialNameBytes = 32;

// Each receiver holds byte 0 of the version file for reading, and for each claim a byte that
// follows from the path. The kernel keeps a file's locks in a list, so files are claimed a batch at
// a time.
constexpr off_t kFileClaims = 1;
constexpr off_t kRootClaims = kFileClaims + (off_t{1} << 62);

// A length of zero is all.
bool LockRange(int file, int type, off_t start, off_t length, int command = F_OFD_SETLK) {
  flock range{.l_type = static_cast<short>(type),
              .l_whence = SEEK_SET,
              .l_start = start,
              .l_len = length,
              .l_pid = 0};
  return fcntl(file, command, &range) == 0 || (errno != EAGAIN && errno != EACCES);
}

[[noreturn]] void Taken(const std::string& path, std::string_view or_else) {
  throw Error(Failure(Code::kBusy, "another receiver is writing '{}'; give each its own folder{}",
                      Printable(path), or_else));
}

constexpr std::string_view kNotesSuffix = ".names";

std::string NotesName(const std::string& root) { return PartialName(root).append(kNotesSuffix); }

off_t RootClaim(uint64_t digest) { return kRootClaims + static_cast<off_t>(digest >> 3); }

}  // namespace

std::string PartialName(std::string_view path) {
  const Digest digest = DigestOf(path);
  return fmt::format("{:016x}{:016x}", digest[0], digest[1]);
}

Partials::Partials(const Tree& tree) : tree_(tree), path_(tree.path() + "/" + kPartialFolder) {
  if (tree.only_looks()) {
    folder_ = Descriptor(openat(tree.root(), kPartialFolder, kFolderFlags));
    return;
  }
  // Another receiver may be removing it just now.
  struct stat status{};
  do {
    Open();
  } while (!version_ || (fstat(version_.get(), &status) == 0 && status.st_nlink == 0));
  std::array<std::byte, 64> text{};
  const ptrdiff_t count = ReadAt(version_.get(), 0, text);
  if (count == 0 && !WriteAt(version_.get(), 0, Bytes(kPartialVersion)))
    FileError("write in", tree.path());
  if (count == 0 || Bytes(text.data(), std::max<ptrdiff_t>(count, 0)).text() == kPartialVersion)
    return;
  throw Error(Failure(Code::kUnsupported,
                      "'{}' was left by a newer release; use that, or remove it to start afresh",
                      Printable(path_)));
}

void Partials::Open() {
  if (mkdirat(tree_.root(), kPartialFolder, 0700) != 0 && errno != EEXIST)
    FileError("write in", tree_.path());
  const int folder = openat(tree_.root(), kPartialFolder, kFolderFlags);
  // A forked child must not keep our claims.
  Descriptor version = Descriptor::Uninherited([&] {
    return folder >= 0 ? openat(folder, "version", O_RDWR | O_CREAT | kFileFlags, 0600) : -1;
  });
  const int error = version ? 0 : errno;
  folder_ = Descriptor(folder);
  version_ = std::move(version);
  errno = error;
  if (!version_ && error != ENOENT) FileError("use", path_);
  if (version_) LockRange(version_.get(), F_RDLCK, 0, 1, F_OFD_SETLKW);
}

void Partials::ForEachName(const std::function<bool(const std::string&)>& visit) const {
  const int again = openat(folder(), ".", kFolderFlags);
  const std::unique_ptr<DIR, int (*)(DIR*)> names(again >= 0 ? fdopendir(again) : nullptr,
                                                  closedir);
  if (names == nullptr) FileError("read", path_);
  while (const dirent* entry = readdir(names.get())) {  // NOLINT(concurrency-mt-unsafe): ours.
    const std::string name = static_cast<const char*>(entry->d_name);
    if (name != "." && name != ".." && name != "version" && !visit(name)) return;
  }
}

bool Partials::has_files() const {
  if (!folder_) return false;
  bool has_any = false;
  ForEachName([&](const std::string& name) {
    has_any = name.size() == kPartialNameBytes;
    return !has_any;
  });
  return has_any;
}

Partials::~Partials() {
  if (!version_ || !LockRange(version_.get(), F_WRLCK, 0, 0)) return;
  bool is_empty = true;
  const Status read = Caught([&] { ForEachName([&](const auto&) { return is_empty = false; }); });
  if (!read.ok() || !is_empty) return;
  unlinkat(folder(), "version", 0);
  unlinkat(tree_.root(), kPartialFolder, AT_REMOVEDIR);
}

void Partials::ClaimFile(const std::string& path) const {
  const off_t byte = kFileClaims + static_cast<off_t>(DigestOf(path)[0] >> 2);
  if (!LockRange(version_.get(), F_WRLCK, byte, 1)) Taken(path, "");
}

void Partials::ClaimRoot(const std::string& name, bool shared) const {
  if (!LockRange(version_.get(), shared ? F_RDLCK : F_WRLCK, RootClaim(DigestOf(name)[0]), 1))
    Taken(name, ", or --merge if they bring different files of one folder");
}

void Partials::ReleaseFiles() const {
  LockRange(version_.get(), F_UNLCK, kFileClaims, kRootClaims - kFileClaims);
}

void Partials::ReleaseRoots() const { LockRange(version_.get(), F_UNLCK, kRootClaims, 0); }

// A name that a crash has cut short is written over.
void Partials::Note(const std::string& root, std::string_view names) const {
  const Descriptor notes(
      openat(folder(), NotesName(root).c_str(), O_WRONLY | O_CREAT | kFileFlags, 0600));
  const off_t size = notes ? lseek(notes.get(), 0, SEEK_END) : -1;
  if (size < 0 || !WriteAt(notes.get(), size - (size % kPartialNameBytes), Bytes(names)))
    FileError("write in", path_);
}

void Partials::Sweep(const std::string& root) const { SweepNotes(NotesName(root)); }

void Partials::SweepAbandoned(time_t before) const {
  ForEachName([&](const std::string& name) {
    struct stat status{};
    uint64_t digest = 0;
    if (name.size() != kPartialNameBytes + kNotesSuffix.size() || !name.ends_with(kNotesSuffix) ||
        fstatat(folder(), name.c_str(), &status, AT_SYMLINK_NOFOLLOW) != 0 ||
        status.st_mtime >= before) {
      return true;
    }
    std::from_chars(name.data(), &name[kPartialNameBytes / 2], digest, 16);
    if (LockRange(version_.get(), F_WRLCK, RootClaim(digest), 1)) SweepNotes(name);
    ReleaseRoots();
    return true;
  });
}

void Partials::SweepNotes(const std::string& notes_name) const {
  const Descriptor notes(has_files() ? openat(folder(), notes_name.c_str(), O_RDONLY | kFileFlags)
                                     : -1);
  std::string name(kPartialNameBytes, '\0');
  const auto into = std::as_writable_bytes(std::span(name));
  for (uint64_t at = 0; notes && ReadAt(notes.get(), at, into) == std::ssize(into);
       at += into.size()) {
    if (name.find_first_not_of("0123456789abcdef") == std::string::npos)
      unlinkat(folder(), name.c_str(), 0);
  }
  unlinkat(folder(), notes_name.c_str(), 0);
}

Descriptor Partials::NewScratchFile() const {
  const std::string name = fmt::format("scratch-{:016x}", SystemRandom());
  Descriptor file(openat(folder(), name.c_str(), O_RDWR | O_CREAT | O_EXCL | kFileFlags, 0600));
  if (!file) FileError("write in", path_);
  unlinkat(folder(), name.c_str(), 0);
  return file;
}

}  // namespace fenceline::internal::checkpoint
