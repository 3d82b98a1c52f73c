#include "transport/transfer/ticket.h"

#include <fenceline/transfer.h>
#include <xxhash.h>

#include <charconv>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

template <typename Number>
bool ParseField(std::string_view text, Number& value, int base = 10) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value, base);
  return error == std::errc() && end == text.end();
}

bool ParsePages(std::string_view text, std::vector<uint32_t>& pages) {
  for (const std::string_view run : Split(text, ',')) {
    const size_t dash = run.find('-');
    uint32_t first = 0;
    uint32_t last = 0;
    if (!ParseField(run.substr(0, dash), first) || !ParseField(run.substr(dash + 1), last) ||
        last < first || last - first >= transfer::kMaxBlocks - pages.size()) {
      return false;
    }
    for (uint64_t page = first; page <= last; ++page) pages.push_back(static_cast<uint32_t>(page));
  }
  return !pages.empty();
}

}  // namespace

Result<Ticket> Ticket::Parse(std::string_view text) {
  const std::vector<std::string_view> fields = Split(Trim(text), ':');
  Ticket ticket;
  uint64_t incarnation = 0;
  const bool has_regions = fields.size() == 6 && ParseField(fields[5], ticket.regions) &&
                           ticket.regions > 1 && ticket.regions <= kMaxRegions;
  if ((fields.size() != 5 && !has_regions) || !ParseField(fields[1], incarnation, 16) ||
      !ParseField(fields[2], ticket.exposure, 16) || !ParseField(fields[3], ticket.page_bytes) ||
      !ParsePages(fields[4], ticket.pages) || ticket.exposure == 0 || ticket.page_bytes == 0 ||
      ticket.page_bytes > UINT64_MAX / ticket.pages.size()) {
    return Failure(Code::kInvalidArgument,
                   "the ticket '{}' is damaged; pass on the whole of Exposure::name()",
                   Printable(text, 64));
  }
  ticket.incarnation = Incarnation{incarnation};
  return ticket;
}

std::string Ticket::ToString() const {
  std::string text = fmt::format("flt1:{:x}:{:x}:{}", Number(incarnation), exposure, page_bytes);
  for (size_t first = 0, end = 0; first < pages.size(); first = end) {
    for (end = first + 1; end < pages.size() && pages[end] == uint64_t{pages[end - 1]} + 1;) ++end;
    text += fmt::format("{}{}", first == 0 ? ':' : ',', pages[first]);
    if (end - first > 1) text += fmt::format("-{}", pages[end - 1]);
  }
  if (regions > 1) text += fmt::format(":{}", regions);
  return text;
}

uint64_t Ticket::Digest() const {
  return XXH3_64bits_withSeed(pages.data(), pages.size() * sizeof(uint32_t), page_bytes) + regions;
}

}  // namespace fenceline::internal
