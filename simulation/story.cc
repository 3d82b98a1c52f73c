// Which entries of a trace make its story. What is rare tells more than what keeps recurring.
#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "simulation/trace.h"

namespace fenceline::internal {
namespace {

constexpr size_t kStoryLines = 32;
constexpr size_t kLastLines = 4;

using Entries = std::vector<const Trace::Entry*>;

// "commits 7" and "commits 8" say the same.
std::pair<uint32_t, std::string> ShapeOf(const Trace::Entry& entry) {
  std::string words = entry.text;
  std::erase_if(words, [](char letter) { return letter >= '0' && letter <= '9'; });
  return {entry.node, std::move(words)};
}

// The lower, the more it matters. Zero is never told.
std::vector<int> Ranks(const Entries& entries) {
  std::map<std::pair<uint32_t, std::string>, std::vector<size_t>> by_shape;
  for (size_t i = 0; i < entries.size(); ++i) by_shape[ShapeOf(*entries[i])].push_back(i);
  std::vector<int> ranks(entries.size());
  for (const auto& [shape, places] : by_shape) {
    const Trace::Sort sort = entries[places.front()]->sort;
    const int rank = sort <= Trace::Sort::kFault ? 2 : sort == Trace::Sort::kEvent ? 4 : 3;
    if (sort == Trace::Sort::kStep || places.size() <= 3) {
      for (const size_t place : places) ranks[place] = rank + 2;
    }
    ranks[places.front()] = ranks[places.back()] = rank;
  }
  // What a node did last before something was done to it.
  std::map<uint32_t, size_t> last_work;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (entries[i]->sort == Trace::Sort::kWork) last_work[entries[i]->node] = i;
    if (entries[i]->sort != Trace::Sort::kStep) continue;
    if (const auto last = last_work.extract(entries[i]->node)) ranks[last.mapped()] = 2;
  }
  for (size_t i = entries.size() - std::min(entries.size(), kLastLines); i < entries.size(); ++i) {
    ranks[i] = 1;
  }
  return ranks;
}

}  // namespace

std::string Trace::Story() const {
  Entries entries;
  for (const Entry& entry : entries_) {
    if (entry.sort != Sort::kDetail) entries.push_back(&entry);
    if (entry.sort == Sort::kViolation) break;
  }
  const std::vector<int> ranks = Ranks(entries);
  std::vector<size_t> told;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (ranks[i] != 0) told.push_back(i);
  }
  // Of equals, the later.
  std::ranges::sort(told, {}, [&](size_t i) { return std::pair(ranks[i], entries.size() - i); });
  told.resize(std::min(told.size(), kStoryLines));
  std::ranges::sort(told);

  std::string story;
  size_t next = 0;
  for (const size_t i : told) {
    if (i == next + 1) story += LineOf(*entries[next]);
    if (i > next + 1) story += fmt::format("{:>13}  {} more lines\n", "...", i - next);
    story += LineOf(*entries[i]);
    next = i + 1;
  }
  return story;
}

}  // namespace fenceline::internal
