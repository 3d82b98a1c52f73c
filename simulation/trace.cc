#include "simulation/trace.h"

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

constexpr std::string_view kNoNode = "cluster";

double Microseconds(Duration time) {
  return std::chrono::duration<double, std::micro>(time).count();
}

}  // namespace

uint64_t Mix(uint64_t hash, std::initializer_list<uint64_t> values) {
  return XXH64(std::data(values), values.size() * sizeof(uint64_t), hash);
}

uint64_t HashOf(std::string_view text) { return XXH64(text.data(), text.size(), 0); }

void Trace::Name(uint32_t node, std::string_view name) {
  if (!keeps_text()) return;
  names_.resize(std::max<size_t>(names_.size(), node));
  names_[node - 1] = Printable(name, 64);
  longest_name_ = std::max(longest_name_, names_[node - 1].size());
}

std::string_view Trace::Who(uint32_t node) const {
  return node == 0 ? kNoNode : std::string_view(names_.at(node - 1));
}

void Trace::Keep(Entry entry) {
  if (text_ == Text::kPrinted && entry.sort != Sort::kDetail) {
    fmt::print(stderr, "{}", LineOf(entry));
  }
  entries_.push_back(std::move(entry));
}

std::string Trace::LineOf(const Entry& entry) const {
  const char* mark = entry.sort == Sort::kViolation ? "VIOLATION: "
                     : entry.sort == Sort::kFault   ? "fault: "
                                                    : "";
  return fmt::format("{:>10.3f} ms  {:<{}}  {}{}\n", Microseconds(entry.time) / 1000,
                     Who(entry.node), std::max(longest_name_, kNoNode.size()), mark,
                     Printable(entry.text));
}

std::string Trace::Timeline() const {
  std::string timeline;
  for (const Entry& entry : entries_) timeline += LineOf(entry);
  return timeline;
}

std::optional<std::string> Trace::Difference(const Trace& other) const {
  const auto [ours, theirs] =
      std::ranges::mismatch(entries_, other.entries_, [](const Entry& one, const Entry& two) {
        return one.time == two.time && one.node == two.node && one.text == two.text;
      });
  const bool ours_ended = ours == entries_.end();
  const bool theirs_ended = theirs == other.entries_.end();
  if (ours_ended && theirs_ended) return std::nullopt;
  return fmt::format("one run:  {}another:  {}", ours_ended ? "has ended\n" : LineOf(*ours),
                     theirs_ended ? "has ended\n" : other.LineOf(*theirs));
}

std::string Trace::Json() const {
  constexpr auto kCategories =
      std::to_array({"step", "fault", "event", "work", "work", "work", "violation", "detail"});
  nlohmann::json events = nlohmann::json::array();
  std::set<uint32_t> nodes;
  for (const Entry& entry : entries_) {
    // A viewer takes process 0 for the kernel's idle task.
    const uint32_t process = entry.node + 1;
    if (nodes.insert(entry.node).second) {
      events.push_back({{"ph", "M"},
                        {"name", "process_name"},
                        {"pid", process},
                        {"tid", process},
                        {"ts", 0},
                        {"args", {{"name", Who(entry.node)}}}});
    }
    nlohmann::json event{{"ph", "i"},
                         {"name", entry.text},
                         {"cat", kCategories.at(static_cast<size_t>(entry.sort))},
                         {"ts", Microseconds(entry.time)},
                         {"pid", process},
                         {"tid", process}};
    if (entry.sort == Sort::kBegin || entry.sort == Sort::kEnd) {
      const bool begins = entry.sort == Sort::kBegin;
      event["ph"] = begins ? "b" : "e";
      event["id"] = entry.span;
      event["name"] = fmt::format("operation {}", entry.span);
      event["args"] = {{begins ? "start" : "end", entry.text}};
    } else if (entry.length > Duration::zero()) {
      event["ph"] = "b";
      event["id"] = events.size();
      events.push_back(event);
      event["ph"] = "e";
      event["ts"] =
          Microseconds(entry.time + std::min(entry.length, entries_.back().time - entry.time));
    } else {
      event["s"] = "t";
    }
    events.push_back(std::move(event));
  }
  return nlohmann::json{{"traceEvents", events}, {"displayTimeUnit", "ns"}}.dump(
             -1, ' ', false, nlohmann::json::error_handler_t::replace) +
         "\n";
}

}  // namespace fenceline::internal
