#include "soft/nic/pins.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cstring>

#include "hw/memlock.h"
#include "soft/nic/log.h"
#include "soft/nic/objects.h"
#include "transport/base/text.h"

namespace fenceline::nic {
namespace {

constexpr uint64_t kNicPageBytes = 4096;

uint64_t PagesSpanned(const void* address, size_t bytes, uint64_t page) {
  return (reinterpret_cast<uintptr_t>(address) % page + bytes + page - 1) / page;
}

rlim_t KernelsDefaultMemlock() {
  utsname system{};
  uname(&system);
  return strverscmp(system.release, "5.16") < 0 ? 64 << 10 : 8 << 20;
}

}  // namespace

bool TouchPages(void* address, size_t bytes, bool for_writing) {
  static const bool can_populate = madvise(nullptr, 0, MADV_POPULATE_READ) == 0;
  const uintptr_t offset = reinterpret_cast<uintptr_t>(address) % sysconf(_SC_PAGESIZE);
  void* page = static_cast<std::byte*>(address) - offset;
  if (!can_populate) return msync(page, offset + bytes, MS_ASYNC) == 0;
  return madvise(page, offset + bytes, for_writing ? MADV_POPULATE_WRITE : MADV_POPULATE_READ) == 0;
}

Charge Charge::For(const void* address, size_t bytes, bool is_dmabuf) {
  const uint64_t page = sysconf(_SC_PAGESIZE);
  return {.pages = PagesSpanned(address, bytes, kNicPageBytes),
          .locked_bytes = is_dmabuf ? 0 : PagesSpanned(address, bytes, page) * page};
}

int Pins::Check(const Context& context, const Charge& charge) {
  if (const int error = CheckLockedMemory(charge.locked_bytes); error != 0) return error;
  const uint64_t used = pages_[context.nic];
  if (used + charge.pages <= profile_.max_pages) return 0;
  return Refuse(ENOMEM, "a registration needs {} pages, and {} has used {} of its {}", charge.pages,
                profile_.NicName(context.nic), used, profile_.max_pages);
}

int Pins::CheckLockedMemory(uint64_t more) {
  rlimit limit{};
  if (more == 0 || profile_.memlock == Memlock::kNo || getrlimit(RLIMIT_MEMLOCK, &limit) != 0 ||
      locked_bytes_ + more <= limit.rlim_cur || internal::MayLockAnyAmount()) {
    return 0;
  }
  using internal::FormatSize;
  if (profile_.memlock == Memlock::kAuto && limit.rlim_max == KernelsDefaultMemlock()) {
    if (!std::exchange(told_of_lifting_, true)) {
      Explain(
          "registered memory exceeds `ulimit -l`, {}, and a real NIC would refuse it. The kernel's "
          "default limit is lifted here; `--nic {}:memlock=yes` keeps it",
          FormatSize(limit.rlim_cur), profile_.name);
    }
    return 0;
  }
  return Refuse(
      limit.rlim_cur == 0 ? EPERM : ENOMEM,
      "a registration would lock {} on top of {}, and `ulimit -l` is {}; raise it, or use "
      "`--nic {}:memlock=no`",
      FormatSize(more), FormatSize(locked_bytes_), FormatSize(limit.rlim_cur), profile_.name);
}

void Pins::Add(Context& context, const Charge& charge) {
  pages_[context.nic] += charge.pages;
  locked_bytes_ += charge.locked_bytes;
  context.pinned.pages += charge.pages;
  context.pinned.locked_bytes += charge.locked_bytes;
}

void Pins::Remove(Context& context, Charge charge) {
  pages_[context.nic] -= charge.pages;
  locked_bytes_ -= charge.locked_bytes;
  context.pinned.pages -= charge.pages;
  context.pinned.locked_bytes -= charge.locked_bytes;
}

}  // namespace fenceline::nic
