// Opening the NICs' files, and writing to the connection manager's.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <optional>

#include "soft/nic/cm/device.h"
#include "soft/nic/libc/paths.h"
#include "soft/nic/libc/stand_in.h"
#include "soft/nic/machine.h"
#include "soft/nic/setup/sysfs.h"

namespace fenceline::nic {
namespace {

// Faults change a port for one process alone, so its files are then made on demand.
std::optional<int> OpenPortFile(std::string_view path, int flags) {
  constexpr std::string_view kPort = "/ports/1/";
  const size_t port = path.find(kPort);
  Machine* machine = port != std::string::npos ? Machine::IfRunning() : nullptr;
  if (machine == nullptr || machine->settings().plan.rules.empty()) return std::nullopt;
  for (int nic = 0; nic < machine->settings().nics; ++nic) {
    if (!path.substr(0, port).ends_with("/" + machine->profile().NicName(nic))) continue;
    const Locked locked(*machine);
    const auto files = PortFiles(machine->profile(), nic, machine->gids(nic), machine->IsDown(nic));
    const auto found = files.find(std::string(path.substr(port + kPort.size())));
    if (found == files.end()) return std::nullopt;
    const int file = memfd_create("fenceline-nic", (flags & O_CLOEXEC) != 0 ? MFD_CLOEXEC : 0);
    const std::string line = found->second + "\n";
    return file >= 0 && pwrite(file, line.data(), line.size(), 0) > 0 ? file : -1;
  }
  return std::nullopt;
}

// Nothing means that the system opens it.
std::optional<int> OpenSpecial(const Redirected& path, int flags) {
  if (!path.is_virtual() || (flags & (O_PATH | O_DIRECTORY)) != 0) return std::nullopt;
  if (path.meant().starts_with("/dev/") && path.meant().ends_with("/rdma_cm")) {
    return OpenConnectionManager(flags);
  }
  if (path.meant().starts_with("/dev/") && access(path, F_OK) == 0 &&
      path.meant().find("/uverbs") != std::string::npos) {
    return open("/dev/null", flags & (O_ACCMODE | O_CLOEXEC));
  }
  // All runs share the files, so even root may not change them.
  if ((flags & (O_ACCMODE | O_CREAT | O_TRUNC)) != O_RDONLY) return Refused{EACCES}.MinusOne();
  return OpenPortFile(path.meant(), flags);
}

bool TakesMode(int flags) { return (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE; }

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage, bugprone-reserved-identifier, *-variadic-functions)
extern "C" {

FL_STAND_IN(int, open, const char* given, int flags, ...) {
  va_list more;
  va_start(more, flags);
  const mode_t mode = TakesMode(flags) ? va_arg(more, mode_t) : 0;
  va_end(more);
  const Redirected path(given);
  if (const std::optional<int> special = OpenSpecial(path, flags)) return *special;
  return FL_REPLACED(open)(path, flags, mode);
}

FL_STAND_IN(int, openat, int folder, const char* given, int flags, ...) {
  va_list more;
  va_start(more, flags);
  const mode_t mode = TakesMode(flags) ? va_arg(more, mode_t) : 0;
  va_end(more);
  const Redirected path(given, folder);
  if (const std::optional<int> special = OpenSpecial(path, flags)) return *special;
  return FL_REPLACED(openat)(folder, path, flags, mode);
}

FL_STAND_IN(int, __open_2, const char* given, int flags) {
  const Redirected path(given);
  if (const std::optional<int> special = OpenSpecial(path, flags)) return *special;
  return FL_REPLACED(__open_2)(path, flags);
}

FL_STAND_IN(int, __openat_2, int folder, const char* given, int flags) {
  const Redirected path(given, folder);
  if (const std::optional<int> special = OpenSpecial(path, flags)) return *special;
  return FL_REPLACED(__openat_2)(folder, path, flags);
}

FL_STAND_IN(FILE*, fopen, const char* given, const char* mode) {
  const Redirected path(given);
  const bool only_reads = *mode == 'r' && std::strchr(mode, '+') == nullptr;
  const int flags =
      (only_reads ? O_RDONLY : O_RDWR) | (std::strchr(mode, 'e') != nullptr ? O_CLOEXEC : 0);
  const std::optional<int> special = OpenSpecial(path, flags);
  if (!special) return FL_REPLACED(fopen)(path, mode);
  return *special >= 0 ? fdopen(*special, mode) : nullptr;
}

FL_STAND_IN(ssize_t, write, int file, const void* data, size_t bytes) {
  const std::span command(static_cast<const std::byte*>(data), bytes);
  if (IsForConnectionManager(file, command)) return CommandConnectionManager(file, command);
  return FL_REPLACED(write)(file, data, bytes);
}

FL_ALIAS(open64, open);
FL_ALIAS(openat64, openat);
FL_ALIAS(__open64_2, __open_2);
FL_ALIAS(__openat64_2, __openat_2);
FL_ALIAS(fopen64, fopen);

}  // extern "C"
// NOLINTEND(misc-use-internal-linkage, bugprone-reserved-identifier, *-variadic-functions)

}  // namespace fenceline::nic
