#include "bindings/mooncake/native/listing.h"

#include <endian.h>

#include <initializer_list>
#include <string_view>

#include "bindings/mooncake/native/errors.h"

namespace fenceline::mooncake {
namespace {

[[noreturn]] void Malformed() {
  Refuse("the list of regions is malformed; install the same version of this package on each peer");
}

void Put(std::string& out, std::initializer_list<uint64_t> numbers) {
  for (const uint64_t number : numbers) {
    const uint64_t little = htole64(number);
    out.append(reinterpret_cast<const char*>(&little), sizeof little);
  }
}

std::string_view TakeText(std::string_view& in, uint64_t bytes) {
  if (bytes > in.size()) Malformed();
  const std::string_view text = in.substr(0, bytes);
  in.remove_prefix(bytes);
  return text;
}

uint64_t Take(std::string_view& in) {
  uint64_t little = 0;
  TakeText(in, sizeof little).copy(reinterpret_cast<char*>(&little), sizeof little);
  return le64toh(little);
}

}  // namespace

Question Question::Decode(Bytes bytes) {
  std::string_view in = bytes.text();
  return {.known = {.process = Take(in), .version = Take(in)}, .from = Take(in)};
}

std::string Question::Encode() const {
  std::string out;
  Put(out, {known.process, known.version, from});
  return out;
}

Page Page::Decode(Bytes bytes, uint64_t from) {
  std::string_view in = bytes.text();
  Page page{.stamp = {.process = Take(in), .version = Take(in)}, .has_more = Take(in) != 0};
  while (!in.empty()) {
    ListedRegion region{.range = {.base = Take(in), .end = Take(in)},
                        .serial = Take(in),
                        .is_freed = Take(in) != 0,
                        .ticket = std::string(TakeText(in, Take(in)))};
    if (region.range.base < from || region.range.end <= region.range.base) Malformed();
    from = region.range.end;
    page.regions.push_back(std::move(region));
  }
  if (page.stamp.process == 0 || (page.has_more && page.regions.empty())) Malformed();
  return page;
}

std::string Page::Encode() const {
  std::string out;
  Put(out, {stamp.process, stamp.version, uint64_t{has_more}});
  for (const ListedRegion& region : regions) {
    Put(out, {region.range.base, region.range.end, region.serial, uint64_t{region.is_freed},
              region.ticket.size()});
    out += region.ticket;
  }
  return out;
}

}  // namespace fenceline::mooncake
