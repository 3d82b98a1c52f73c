// The calls by which a program gives memory back, which it may have left registered.
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdarg>

#include "soft/nic/libc/stand_in.h"
#include "soft/nic/region_watch.h"

namespace fenceline::nic {
namespace {

using Free = void (*)(void*);

// NOLINTBEGIN(*-non-const-global-variables)
std::atomic<Free> replaced_free = nullptr;
[[gnu::tls_model("initial-exec")]] thread_local bool is_finding_free = false;
// NOLINTEND(*-non-const-global-variables)

// dlsym() may free its last error while it looks for free(). That much is lost.
Free ReplacedFree() noexcept {
  if (const Free found = replaced_free.load(std::memory_order_relaxed)) return found;
  if (std::exchange(is_finding_free, true)) return [](void* /*block*/) {};
  replaced_free = reinterpret_cast<Free>(dlsym(RTLD_NEXT, "free"));
  is_finding_free = false;
  return replaced_free;
}

// An allocator that lacks malloc_usable_size() leaves its blocks to another's, which would misread
// them.
const bool kKnowsSizes = []() noexcept {
  Dl_info frees{};
  Dl_info measures{};
  dladdr(reinterpret_cast<void*>(ReplacedFree()), &frees);
  dladdr(dlsym(RTLD_NEXT, "malloc_usable_size"), &measures);
  return frees.dli_fbase == measures.dli_fbase;
}();

// A sanitizer takes `delete`, and may take free(), before any stand-in sees them.
extern "C" {
// NOLINTBEGIN(bugprone-reserved-identifier)
[[gnu::weak]] int __sanitizer_install_malloc_and_free_hooks(
    void (*)(const volatile void*, size_t), void (*)(const volatile void*)) noexcept;
[[gnu::weak]] int __sanitizer_get_ownership(const volatile void*);
// NOLINTEND(bugprone-reserved-identifier)
}

void OnSanitizersFree(const volatile void* given) {
  void* block = const_cast<void*>(given);
  if (block == nullptr || !RegionWatch::IsActive() || __sanitizer_get_ownership(block) == 0) return;
  RegionWatch::OnFree(block, malloc_usable_size(block));
}

const bool kIsSanitized =
    __sanitizer_install_malloc_and_free_hooks != nullptr &&
    __sanitizer_install_malloc_and_free_hooks(
        [](const volatile void* /*block*/, size_t /*bytes*/) {}, OnSanitizersFree) != 0;

size_t SizeIfWatching(void* block) {
  return RegionWatch::IsActive() && kKnowsSizes && !kIsSanitized ? malloc_usable_size(block) : 0;
}

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage, *-variadic-functions)
extern "C" {

FL_STAND_IN(void, free, void* block) {
  const size_t bytes = SizeIfWatching(block);
  if (bytes == 0 || !RegionWatch::OnFree(block, bytes)) return ReplacedFree()(block);
  ReplacedFree()(block);
  RegionWatch::AfterFree(block, bytes);
}

FL_STAND_IN(void*, realloc, void* block, size_t wanted) {
  const size_t bytes = SizeIfWatching(block);
  // Afterwards, another thread may have got the old block and registered it.
  const uint64_t moment = bytes > 0 ? RegionWatch::Moment() : 0;
  void* moved = FL_REPLACED(realloc)(block, wanted);
  if (bytes > 0 && moved != block && (moved != nullptr || wanted == 0) &&
      RegionWatch::OnFree(block, bytes, "moved by realloc", moment)) {
    RegionWatch::AfterFree(block, bytes);
  }
  return moved;
}

FL_STAND_IN(int, munmap, void* first, size_t bytes) {
  if (RegionWatch::IsActive()) RegionWatch::OnUnmap(first, bytes);
  return FL_REPLACED(munmap)(first, bytes);
}

FL_STAND_IN(void*, mremap, void* first, size_t bytes, size_t wanted, int flags, ...) {
  va_list more;
  va_start(more, flags);
  void* place = (flags & (MREMAP_FIXED | MREMAP_DONTUNMAP)) != 0 ? va_arg(more, void*) : nullptr;
  va_end(more);
  const uint64_t moment = RegionWatch::IsActive() ? RegionWatch::Moment() : 0;
  void* moved = FL_REPLACED(mremap)(first, bytes, wanted, flags, place);
  if (moment != 0 && moved != MAP_FAILED && moved != first) {
    RegionWatch::OnUnmap(first, bytes, "moved by mremap", moment);
  } else if (const size_t page = getpagesize(), kept = (wanted + page - 1) / page * page;
             moment != 0 && moved == first && kept < bytes) {
    RegionWatch::OnUnmap(static_cast<std::byte*>(first) + kept, bytes - kept, "cut off by mremap",
                         moment);
  }
  return moved;
}

}  // extern "C"
// NOLINTEND(misc-use-internal-linkage, *-variadic-functions)

}  // namespace fenceline::nic
