#pragma once

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <memory>

#include "transport/base/descriptor.h"

namespace fenceline::nic {

struct Unmap {
  template <typename Layout>
  void operator()(Layout* layout) const {
    munmap(layout, sizeof(Layout));
  }
};

// It has no name, so it vanishes with its last user.
template <typename Layout>
using Shared = std::unique_ptr<Layout, Unmap>;

// Null if the file is not of that size.
template <typename Layout>
Shared<Layout> MapShared(const internal::Descriptor& file) {
  struct stat found{};
  if (file.get() < 0 || fstat(file.get(), &found) != 0 || found.st_size != sizeof(Layout))
    return nullptr;
  void* memory = mmap(nullptr, sizeof(Layout), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) return nullptr;
  // A dump would fill in all of its holes.
  madvise(memory, sizeof(Layout), MADV_DONTDUMP);
  return Shared<Layout>(static_cast<Layout*>(memory));
}

// All zeroes. Null, with errno set, if it fails.
template <typename Layout>
Shared<Layout> MakeShared(internal::Descriptor& file) {
  file = internal::Descriptor(memfd_create("fenceline-nic", MFD_CLOEXEC));
  if (!file || ftruncate(file.get(), sizeof(Layout)) != 0) return nullptr;
  return MapShared<Layout>(file);
}

}  // namespace fenceline::nic
