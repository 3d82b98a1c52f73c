// The text that stands for lent pages: "flt1:INCARNATION:EXPOSURE:PAGE_BYTES:3,5,9-20", and then
// ":REGIONS" if they are lent in more than one.
#pragma once

#include <fenceline/status.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "transport/core/identity.h"

namespace fenceline::internal {

struct Ticket {
  static bool IsOne(std::string_view name) { return name.starts_with("flt1:"); }
  static Result<Ticket> Parse(std::string_view text);
  std::string ToString() const;
  // The lender compares it, so a ticket that was cut or changed reaches no other pages.
  uint64_t Digest() const;

  Incarnation incarnation{};
  uint64_t exposure = 0;
  uint64_t page_bytes = 0;
  std::vector<uint32_t> pages;
  uint32_t regions = 1;
};

}  // namespace fenceline::internal
