// How a process tells its peers of its regions: an RPC service that gives the list, page by page.
//
// Numbers have 64 bits, the least significant byte first. A question is a stamp and an address. A
// page is a stamp, whether more follows, and for each region its base, end, serial number, whether
// it was freed, and its ticket after that's length.
#pragma once

#include <fenceline/bytes.h>

#include <cstdint>
#include <string>
#include <vector>

#include "bindings/mooncake/native/blocks.h"

namespace fenceline::mooncake {

// The name changes with the format.
inline constexpr const char* kListingService = "mooncake-regions-1";
inline constexpr size_t kQuestionBytes = 24;
inline constexpr size_t kRegionsInPage = 512;
// A ticket for one page has at most 61 bytes, which leaves room to spare.
inline constexpr size_t kPageBytes = size_t{64} << 10;

// Which list of which process.
struct Stamp {
  bool operator==(const Stamp&) const = default;

  uint64_t process = 0;  // Random, and never 0.
  uint64_t version = 0;
};

struct Question {
  // Throws an Error if it is malformed.
  static Question Decode(Bytes bytes);
  std::string Encode() const;

  Stamp known;        // If that is still the list, the page is empty.
  uint64_t from = 0;  // The page has the regions that start here or later.
};

struct ListedRegion {
  Range range;
  uint64_t serial = 0;  // Rises with each registration.
  bool is_freed = false;
  std::string ticket;
};

struct Page {
  // Throws an Error unless the regions start at `from` or later, ascend and do not overlap.
  static Page Decode(Bytes bytes, uint64_t from);
  std::string Encode() const;

  Stamp stamp;
  bool has_more = false;
  std::vector<ListedRegion> regions = {};
};

}  // namespace fenceline::mooncake
