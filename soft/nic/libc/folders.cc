// Entering and listing the NICs' folders, and the real ones that they seem to be in.
#include <dirent.h>
#include <glob.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "soft/nic/libc/paths.h"
#include "soft/nic/libc/stand_in.h"
#include "soft/nic/setup/sysfs.h"

namespace fenceline::nic {
namespace {

// The virtual folders that a thread is adding to the end of a real folder's listing.
struct Appendix {
  DIR* folder = nullptr;
  size_t next = 0;
};

// NOLINTNEXTLINE(*-non-const-global-variables)
[[gnu::tls_model("initial-exec")]] thread_local std::array<Appendix, 8> appendices;

// Listings may nest. Null finds a free one.
Appendix* AppendixOf(DIR* folder) {
  auto* found = std::ranges::find(appendices, folder, &Appendix::folder);
  return found != appendices.end() ? found : nullptr;
}

bool IsMissingFrom(const struct stat& listed, std::string_view path) {
  std::array<char, 64> name{};
  struct stat found{};
  path.copy(name.data(), path.rfind('/'));
  if (stat(name.data(), &found) != 0 || found.st_dev != listed.st_dev ||
      found.st_ino != listed.st_ino) {
    return false;
  }
  path.copy(name.data(), path.size());
  return access(name.data(), F_OK) == 0 && syscall(SYS_faccessat, AT_FDCWD, name.data(), F_OK) != 0;
}

dirent* NextAppended(DIR* folder) {
  static std::array<dirent, kVirtualFolders.size()> entries = [] {
    std::array<dirent, kVirtualFolders.size()> made{};
    for (size_t i = 0; i < made.size(); ++i) {
      made[i] = {
          .d_ino = 1, .d_off = 0, .d_reclen = sizeof(dirent), .d_type = DT_DIR, .d_name = {}};
      kVirtualFolders[i].copy(made[i].d_name, NAME_MAX, kVirtualFolders[i].rfind('/') + 1);
    }
    return made;
  }();
  struct stat listed{};
  // /sys and /dev take no room on a disk, and this spares most other folders the search.
  if (fstat(dirfd(folder), &listed) != 0 || listed.st_blocks != 0) return nullptr;
  Appendix* appendix = AppendixOf(AppendixOf(folder) != nullptr ? folder : nullptr);
  if (appendix == nullptr) return nullptr;
  for (size_t i = appendix->next; i < entries.size(); ++i) {
    if (!IsMissingFrom(listed, kVirtualFolders[i])) continue;
    *appendix = {folder, i + 1};
    return &entries[i];
  }
  *appendix = {};
  return nullptr;
}

void ShowDevice(DIR* folder, dirent& entry) {
  const std::string_view name = entry.d_name;
  if (entry.d_type != DT_REG || (name != "rdma_cm" && !name.starts_with("uverbs"))) return;
  struct stat found{};
  if (fstatat(dirfd(folder), entry.d_name, &found, 0) == 0) entry.d_type = IFTODT(found.st_mode);
}

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage, concurrency-mt-unsafe)
extern "C" {

FL_STAND_IN(int, chdir, const char* path) { return FL_REPLACED(chdir)(Redirected(path)); }

FL_STAND_IN(char*, getcwd, char* path, size_t room) {
  return HideRoot(FL_REPLACED(getcwd)(path, room));
}

FL_STAND_IN(DIR*, opendir, const char* path) { return FL_REPLACED(opendir)(Redirected(path)); }

FL_STAND_IN(dirent*, readdir, DIR* folder) {
  dirent* entry = FL_REPLACED(readdir)(folder);
  const int error = errno;
  if (entry == nullptr) {
    entry = NextAppended(folder);
  } else {
    if (Appendix* stale = AppendixOf(folder)) *stale = {};
    ShowDevice(folder, *entry);
  }
  errno = error;
  return entry;
}

FL_STAND_IN(int, closedir, DIR* folder) {
  if (Appendix* stale = AppendixOf(folder)) *stale = {};
  return FL_REPLACED(closedir)(folder);
}

FL_STAND_IN(int, scandir, const char* path, dirent*** list, int (*takes)(const dirent*),
            int (*compare)(const dirent**, const dirent**)) {
  return FL_REPLACED(scandir)(Redirected(path), list, takes, compare);
}

// Its own calls would pass the stand-ins by.
FL_STAND_IN(int, glob, const char* pattern, int flags, int (*on_error)(const char*, int),
            glob_t* found) {
  const std::string_view text = pattern != nullptr ? pattern : "";
  if ((flags & GLOB_ALTDIRFUNC) == 0 && (text.starts_with("/sys/") || text.starts_with("/dev/"))) {
    flags |= GLOB_ALTDIRFUNC;
    found->gl_opendir = [](const char* path) -> void* { return opendir(path); };
    found->gl_readdir = [](void* folder) { return readdir(static_cast<DIR*>(folder)); };
    found->gl_closedir = [](void* folder) { closedir(static_cast<DIR*>(folder)); };
    found->gl_stat = stat;
    found->gl_lstat = lstat;
  }
  return FL_REPLACED(glob)(pattern, flags, on_error, found);
}

FL_ALIAS(readdir64, readdir);
FL_ALIAS(scandir64, scandir);
FL_ALIAS(glob64, glob);

}  // extern "C"
// NOLINTEND(misc-use-internal-linkage, concurrency-mt-unsafe)

}  // namespace fenceline::nic
