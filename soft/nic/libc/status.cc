// Asking about the NICs' files, and following their links.
#include <sys/sysmacros.h>
#include <unistd.h>

#include <cstdlib>

#include "soft/nic/libc/paths.h"
#include "soft/nic/libc/stand_in.h"

namespace fenceline::nic {
namespace {

constexpr mode_t kDeviceMode = S_IFCHR | 0666;

int ShowDevice(int result, struct stat* status) {
  const dev_t number = result == 0 ? DeviceNumberOf(status->st_mode, status->st_size) : 0;
  if (number == 0) return result;
  status->st_mode = kDeviceMode;
  status->st_rdev = number;
  status->st_size = 0;
  return 0;
}

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage, bugprone-reserved-identifier)
extern "C" {

FL_STAND_IN(int, stat, const char* path, struct stat* status) {
  return ShowDevice(FL_REPLACED(stat)(Redirected(path), status), status);
}

FL_STAND_IN(int, lstat, const char* path, struct stat* status) {
  return ShowDevice(FL_REPLACED(lstat)(Redirected(path), status), status);
}

FL_STAND_IN(int, fstat, int file, struct stat* status) {
  return ShowDevice(FL_REPLACED(fstat)(file, status), status);
}

FL_STAND_IN(int, fstatat, int folder, const char* path, struct stat* status, int flags) {
  return ShowDevice(FL_REPLACED(fstatat)(folder, Redirected(path, folder), status, flags), status);
}

FL_STAND_IN(int, statx, int folder, const char* path, int flags, unsigned mask,
            struct statx* status) {
  const int result = FL_REPLACED(statx)(folder, Redirected(path, folder), flags, mask, status);
  const dev_t number =
      result == 0 ? DeviceNumberOf(status->stx_mode, static_cast<off_t>(status->stx_size)) : 0;
  if (number == 0) return result;
  status->stx_mode = kDeviceMode;
  status->stx_rdev_major = major(number);
  status->stx_rdev_minor = minor(number);
  status->stx_size = 0;
  return 0;
}

// Programs that were built for glibc before 2.33 call these, as conda's do. The structure has had
// one version on 64-bit systems.
FL_STAND_IN(int, __xstat, int /*version*/, const char* path, struct stat* status) {
  return StandInFor_stat(path, status);
}

FL_STAND_IN(int, __lxstat, int /*version*/, const char* path, struct stat* status) {
  return StandInFor_lstat(path, status);
}

FL_STAND_IN(int, __fxstat, int /*version*/, int file, struct stat* status) {
  return StandInFor_fstat(file, status);
}

FL_STAND_IN(int, __fxstatat, int /*version*/, int folder, const char* path, struct stat* status,
            int flags) {
  return StandInFor_fstatat(folder, path, status, flags);
}

FL_STAND_IN(int, access, const char* path, int mode) {
  return FL_REPLACED(access)(Redirected(path), mode);
}

FL_STAND_IN(int, euidaccess, const char* path, int mode) {
  return FL_REPLACED(euidaccess)(Redirected(path), mode);
}

FL_STAND_IN(int, faccessat, int folder, const char* path, int mode, int flags) {
  return FL_REPLACED(faccessat)(folder, Redirected(path, folder), mode, flags);
}

// `ls -l` asks these.
FL_STAND_IN(ssize_t, getxattr, const char* path, const char* name, void* value, size_t room) {
  return FL_REPLACED(getxattr)(Redirected(path), name, value, room);
}

FL_STAND_IN(ssize_t, lgetxattr, const char* path, const char* name, void* value, size_t room) {
  return FL_REPLACED(lgetxattr)(Redirected(path), name, value, room);
}

FL_STAND_IN(ssize_t, listxattr, const char* path, char* names, size_t room) {
  return FL_REPLACED(listxattr)(Redirected(path), names, room);
}

FL_STAND_IN(ssize_t, llistxattr, const char* path, char* names, size_t room) {
  return FL_REPLACED(llistxattr)(Redirected(path), names, room);
}

FL_STAND_IN(ssize_t, readlink, const char* path, char* target, size_t room) {
  return FL_REPLACED(readlink)(Redirected(path), target, room);
}

FL_STAND_IN(ssize_t, readlinkat, int folder, const char* path, char* target, size_t room) {
  return FL_REPLACED(readlinkat)(folder, Redirected(path, folder), target, room);
}

FL_STAND_IN(ssize_t, __readlink_chk, const char* path, char* target, size_t room,
            size_t real_room) {
  return FL_REPLACED(__readlink_chk)(Redirected(path), target, room, real_room);
}

FL_STAND_IN(char*, canonicalize_file_name, const char* path) {
  return HideRoot(FL_REPLACED(canonicalize_file_name)(Redirected(path)));
}

// dlsym() may find the version of realpath() that cannot allocate.
FL_STAND_IN(char*, realpath, const char* path, char* resolved) {
  if (resolved == nullptr) return StandInFor_canonicalize_file_name(path);
  return HideRoot(FL_REPLACED(realpath)(Redirected(path), resolved));
}

FL_STAND_IN(char*, __realpath_chk, const char* path, char* resolved, size_t room) {
  return HideRoot(FL_REPLACED(__realpath_chk)(Redirected(path), resolved, room));
}

FL_ALIAS(stat64, stat);
FL_ALIAS(lstat64, lstat);
FL_ALIAS(fstat64, fstat);
FL_ALIAS(fstatat64, fstatat);
FL_ALIAS(__xstat64, __xstat);
FL_ALIAS(__lxstat64, __lxstat);
FL_ALIAS(__fxstat64, __fxstat);
FL_ALIAS(__fxstatat64, __fxstatat);
FL_ALIAS(eaccess, euidaccess);

}  // extern "C"
// NOLINTEND(misc-use-internal-linkage, bugprone-reserved-identifier)

}  // namespace fenceline::nic
