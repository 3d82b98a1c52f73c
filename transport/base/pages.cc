#include "transport/base/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

// Below this the heap is quicker, and AddressSanitizer can see a late access.
constexpr size_t kMapFromBytes = size_t{256} << 10;

}  // namespace

Result<Pages> Pages::Allocate(size_t bytes) {
  void* data = nullptr;
  if (bytes < kMapFromBytes) {
    static const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    data = std::aligned_alloc(page, RoundUp(bytes, page));
    if (data != nullptr) std::memset(data, 0, bytes);
  } else {
    data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
                -1, 0);
    if (data == MAP_FAILED) data = nullptr;
    // A huge page would make one small message cost 2 MiB.
    if (data != nullptr) madvise(data, bytes, MADV_NOHUGEPAGE);
  }
  if (data == nullptr) return SystemFailure("cannot allocate " + FormatSize(bytes), ENOMEM);
  Pages pages;
  pages.bytes_ = {static_cast<std::byte*>(data), bytes};
  return pages;
}

Pages::Pages(Pages&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}

Pages& Pages::operator=(Pages&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  return *this;
}

Pages::~Pages() {
  if (bytes_.size() < kMapFromBytes) {
    std::free(bytes_.data());
  } else {
    munmap(bytes_.data(), bytes_.size());
  }
}

}  // namespace fenceline::internal
