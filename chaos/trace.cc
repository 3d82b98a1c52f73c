#include "chaos/trace.h"

#include <fmt/core.h>
#include <xxhash.h>

#include <array>
#include <nlohmann/json.hpp>
#include <set>

namespace fenceline::internal {
namespace {

std::string Who(uint32_t node) { return node == 0 ? "cluster" : fmt::format("node {}", node); }

double Microseconds(Duration time) {
  return std::chrono::duration<double, std::micro>(time).count();
}

}  // namespace

uint64_t Mix(uint64_t hash, std::initializer_list<uint64_t> values) {
  return XXH64(std::data(values), values.size() * sizeof(uint64_t), hash);
}

std::string Trace::Timeline() const {
  std::string timeline;
  for (const Entry& entry : entries_) {
    const char* mark = entry.sort == Sort::kViolation ? "VIOLATION: "
                       : entry.sort == Sort::kFault   ? "fault: "
                                                      : "";
    timeline += fmt::format("{:>10.1f} us  {:<8} {}{}\n", Microseconds(entry.time), Who(entry.node),
                            mark, entry.text);
  }
  return timeline;
}

std::string Trace::Json() const {
  constexpr auto kCategories =
      std::to_array({"step", "fault", "event", "work", "work", "work", "violation"});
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
