#include "soft/shm/rings.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <cerrno>
#include <utility>

#include "transport/base/errors.h"

namespace fenceline::internal {

Result<Descriptor> CreateRings() {
  Descriptor memory = Descriptor::Uninherited(
      [] { return memfd_create("fenceline-shm", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (!memory || ftruncate(memory.get(), sizeof(Rings)) != 0 ||
      fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return SystemFailure("cannot create a link's shared memory", errno);
  }
  return memory;
}

void UnmapRings::operator()(Rings* rings) const { munmap(rings, sizeof(Rings)); }

// Touching memory that has shrunk, or huge pages that have run out, raises SIGBUS.
Result<MappedRings> MapRings(const Descriptor& memory) {
  const int seals = fcntl(memory.get(), F_GET_SEALS);
  struct stat file{};
  struct statfs system{};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(memory.get(), &file) != 0 ||
      !std::cmp_equal(file.st_size, sizeof(Rings)) || fstatfs(memory.get(), &system) != 0 ||
      system.f_type != TMPFS_MAGIC) {
    return Status(Code::kUnavailable, "the peer's shared memory is not sealed, or has another size",
                  EPROTO);
  }
  const ForkGuard guard;
  void* const at =
      mmap(nullptr, sizeof(Rings), PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (at == MAP_FAILED) return SystemFailure("cannot map a link's shared memory", errno);
  madvise(at, sizeof(Rings), MADV_DONTFORK);
  return MappedRings(static_cast<Rings*>(at));
}

}  // namespace fenceline::internal
