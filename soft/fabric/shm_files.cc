#include "soft/fabric/shm_files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <utility>

#include "transport/base/errors.h"
#include "transport/base/random.h"

namespace fenceline::internal {
namespace {

constexpr std::string_view kFolder = "/dev/shm/";
constexpr std::string_view kPrefix = "fenceline-";
constexpr std::string_view kGate = ".gate";
constexpr std::string_view kBell = ".bell";
constexpr int kOpenFlags = O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;

std::string PathOf(std::string_view name, std::string_view suffix) {
  return fmt::format("{}{}{}", kFolder, name, suffix);
}

Descriptor OpenFile(const std::string& path, int more_flags = 0) {
  return Descriptor::Uninherited([&] { return open(path.c_str(), kOpenFlags | more_flags, 0600); });
}

bool IsOurKindOfName(std::string_view name) {
  return name.starts_with(kPrefix) && name.size() < 64 &&
         name.find_first_not_of("0123456789abcdef-", kPrefix.size()) == std::string_view::npos;
}

// The gate goes last: it is what marks the others as leftovers.
void UnlinkAll(std::string_view name) {
  for (const std::string_view suffix : {std::string_view(), kBell, kGate}) {
    unlink(PathOf(name, suffix).c_str());
  }
}

}  // namespace

Result<GateFiles> GateFiles::Create() {
  GateFiles files(fmt::format("{}{}-{:016x}", kPrefix, getpid(), SystemRandom()));
  files.owned_ = true;
  // Locked before it gets its name, or it could be taken for a leftover.
  const std::string draft = PathOf(files.name_, ".new");
  const std::string bell = PathOf(files.name_, kBell);
  files.file_ = OpenFile(draft, O_CREAT | O_EXCL);
  const bool made = files.file_ && flock(files.file_.get(), LOCK_EX) == 0 &&
                    fallocate(files.file_.get(), 0, 0, sizeof(GatePage)) == 0 && files.Map() &&
                    rename(draft.c_str(), PathOf(files.name_, kGate).c_str()) == 0 &&
                    mkfifo(bell.c_str(), 0600) == 0;
  // Everyone opens the bell for reading too, so that ringing never raises SIGPIPE.
  if (made) files.bell_ = OpenFile(bell);
  if (!files.bell_) {
    const int error = errno;
    unlink(draft.c_str());
    return SystemFailure("cannot create an endpoint's files in /dev/shm", error);
  }
  files.page_->owner = getpid();
  return files;
}

Result<GateFiles> GateFiles::Open(std::string_view name) {
  if (!IsOurKindOfName(name)) {
    return Status(Code::kUnavailable, "the peer's shm address is malformed");
  }
  GateFiles files{std::string(name)};
  files.file_ = OpenFile(PathOf(name, kGate));
  if (files.file_) files.bell_ = OpenFile(PathOf(name, kBell));
  if (files.bell_ && files.Map()) return files;
  Status failure = SystemFailure("cannot reach the peer's shared memory", errno);
  if (failure.vendor_code() == EMFILE) return failure;
  return Failure(Code::kUnavailable,
                 "{}; fabric:shm needs both processes on one machine, under one user",
                 failure.message());
}

bool GateFiles::Map() {
  if (lseek(file_.get(), 0, SEEK_END) < static_cast<off_t>(sizeof(GatePage))) return false;
  // In a child the mapping alone would keep the file's lock, and so its dead parent alive.
  const ForkGuard guard;
  void* page = mmap(nullptr, sizeof(GatePage), PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  if (page == MAP_FAILED) return false;
  page_ = static_cast<GatePage*>(page);
  return madvise(page, sizeof(GatePage), MADV_DONTFORK) == 0;
}

void GateFiles::RemoveLeftovers() {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(kFolder, error), end; entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().stem();
    if (entry->path().extension() != kGate || !IsOurKindOfName(name)) continue;
    const Descriptor file = OpenFile(entry->path());
    if (file && flock(file.get(), LOCK_SH | LOCK_NB) == 0) UnlinkAll(name);
  }
}

GateFiles::GateFiles(GateFiles&& other) noexcept
    : name_(std::move(other.name_)),
      owned_(std::exchange(other.owned_, false)),
      file_(std::move(other.file_)),
      bell_(std::move(other.bell_)),
      page_(std::exchange(other.page_, nullptr)) {}

GateFiles::~GateFiles() {
  if (owned_ || (page_ != nullptr && OwnerIsGone())) UnlinkAll(name_);
  if (page_ != nullptr) munmap(page_, sizeof(GatePage));
}

Status GateFiles::ReserveEndpoint() const {
  const Descriptor file = OpenFile(PathOf(name_, {}));
  if (file && fallocate(file.get(), 0, 0, lseek(file.get(), 0, SEEK_END)) == 0) return {};
  return SystemFailure("cannot reserve an endpoint's memory in /dev/shm", errno);
}

void GateFiles::Ring() const {
  // A full pipe has rung already.
  [[maybe_unused]] const ssize_t written = write(bell_.get(), "", 1);
}

void GateFiles::SilenceBell() const {
  std::array<char, 64> rings{};
  while (read(bell_.get(), rings.data(), rings.size()) == static_cast<ssize_t>(rings.size())) {
  }
}

bool GateFiles::OwnerIsGone() const { return flock(file_.get(), LOCK_SH | LOCK_NB) == 0; }

bool IsHalted(pid_t process) {
  const Descriptor file(open(fmt::format("/proc/{}/stat", process).c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return errno == ENOENT && access("/proc/self", F_OK) == 0;
  std::array<char, 256> buffer{};
  const ssize_t size = read(file.get(), buffer.data(), buffer.size());
  if (size <= 0) return true;
  // The state follows the command's name, which is in brackets and may itself hold any character.
  const std::string_view text(buffer.data(), size);
  const size_t state = text.rfind(')') + 2;
  return state < text.size() &&
         std::string_view("TtZX").find(text[state]) != std::string_view::npos;
}

}  // namespace fenceline::internal
