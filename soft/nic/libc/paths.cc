#include "soft/nic/libc/paths.h"

#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <cstring>

#include "soft/nic/kept_variable.h"
#include "soft/nic/setup/sysfs.h"

namespace fenceline::nic {
namespace {

const KeptVariable kKeptRoot(kRootVariable);

// Other libraries' constructors may run before ours.
const char* Root() {
  return kKeptRoot.get() != nullptr ? kKeptRoot.get() : secure_getenv(kRootVariable);
}

bool MayBeVirtual(const char* path) {
  return std::strstr(path, "infiniband") != nullptr || std::strstr(path, "rdma_cm") != nullptr ||
         std::strstr(path, "pcife1c") != nullptr;
}

// Empty if it is unknown.
std::string NameOfFolder(int folder) {
  std::string name(PATH_MAX, '\0');
  const std::string link = "/proc/self/fd/" + std::to_string(folder);
  const long result = folder == AT_FDCWD ? syscall(SYS_getcwd, name.data(), name.size())
                                         : syscall(SYS_readlinkat, AT_FDCWD, link.c_str(),
                                                   name.data(), PATH_MAX - 1);
  return result > 0 ? HideRoot(name.data()) : "";
}

}  // namespace

// What follows the virtual folder is left to the system, because it may have links.
// NOLINTNEXTLINE(*-member-init): most paths never need the buffer.
Redirected::Redirected(const char* path, int folder) : given_(path) {
  if (path == nullptr || !MayBeVirtual(path) || Root() == nullptr) return;
  const std::string base = *path == '/' ? "/" : NameOfFolder(folder);
  if (base.empty()) return;
  const std::string whole = base + "/" + path;
  std::string walked;
  for (std::string_view rest = whole; !rest.empty();) {
    const std::string_view step = rest.substr(0, rest.find('/', 1));
    rest.remove_prefix(step.size());
    if (step == "/..") {
      walked.resize(walked.empty() ? 0 : walked.rfind('/'));
    } else if (step != "/" && step != "/.") {
      walked += step;
    }
    if (std::ranges::find(kVirtualFolders, walked) == kVirtualFolders.end()) continue;
    const std::string real = Root() + walked.append(rest);
    if (real.size() >= real_.size()) return;
    real_[real.copy(real_.data(), real.size())] = '\0';
    meant_ = std::string_view(real_.data()).substr(std::strlen(Root()));
    return;
  }
}

char* HideRoot(char* path) {
  if (path == nullptr || Root() == nullptr) return path;
  const size_t size = std::strlen(Root());
  if (std::strncmp(path, Root(), size) != 0 || path[size] != '/') return path;
  return static_cast<char*>(std::memmove(path, path + size, std::strlen(path + size) + 1));
}

dev_t DeviceNumberOf(mode_t mode, off_t size) {
  const dev_t manager = makedev(kMiscMajor, kManagerMinor);
  const auto number = static_cast<dev_t>(size);
  if (mode == (S_IFSOCK | kDeviceMark)) return manager;
  return mode == (S_IFREG | kDeviceMark) && (number == manager || number >> 8 == kVerbsMajor)
             ? number
             : 0;
}

}  // namespace fenceline::nic
