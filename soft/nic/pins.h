// The two limits on registered memory: each NIC's budget of pages, and the process's
// RLIMIT_MEMLOCK. Both count a page again for each registration that covers it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "soft/nic/setup/profile.h"

namespace fenceline::nic {

struct Context;

struct Charge {
  // A dma-buf's pages are its exporter's, so they are not locked memory.
  static Charge For(const void* address, size_t bytes, bool is_dmabuf);

  uint64_t pages = 0;  // Of 4 KiB.
  uint64_t locked_bytes = 0;
};

// Faults the pages in, as pinning does. Before Linux 5.14 it can only see that they are mapped.
bool TouchPages(void* address, size_t bytes, bool for_writing);

class Pins {
 public:
  explicit Pins(const Profile& profile) : profile_(profile) {}

  // Returns an error number unless there is room for it.
  int Check(const Context& context, const Charge& charge);
  void Add(Context& context, const Charge& charge);
  void Remove(Context& context, Charge charge);

 private:
  int CheckLockedMemory(uint64_t more);

  const Profile& profile_;
  std::array<uint64_t, kMaxNics> pages_{};
  uint64_t locked_bytes_ = 0;
  bool told_of_lifting_ = false;
};

}  // namespace fenceline::nic
