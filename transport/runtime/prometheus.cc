#include <fenceline/metrics.h>

#include <algorithm>
#include <set>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline {
namespace {

bool IsFreeLabelName(std::string_view name) {
  const auto is_letter = [](char c) {
    return c == '_' || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z');
  };
  return !name.empty() && is_letter(name.front()) && !name.starts_with("__") && name != "le" &&
         name != "of" && name != "class" &&
         std::ranges::all_of(name, [&](char c) { return is_letter(c) || (c >= '0' && c <= '9'); });
}

using Labels = std::map<std::string, std::string>;

std::string LabelText(const Labels& labels) {
  std::string text;
  for (const auto& [name, value] : labels) {
    text += (text.empty() ? "{" : ",") + name + "=\"";
    for (const char c : value) {
      if (c == '\\' || c == '"' || c == '\n') text += '\\';
      text += c == '\n' ? 'n' : c;
    }
    text += '"';
  }
  return text.empty() ? text : text + "}";
}

// The lines of one metric must stand together, whichever engine they are from.
class Exposition {
 public:
  void Add(const Metrics& engine) {
    for (const auto& [name, value] : engine.counters) {
      Sample(name + "_total", "counter", "", engine.labels, value);
    }
    for (const auto& [name, value] : engine.gauges) Sample(name, "gauge", "", engine.labels, value);
    for (const auto& [what, classes] : engine.errors) {
      for (const auto& [name, value] : classes) {
        Labels labels = engine.labels;
        labels.insert({{"of", what}, {"class", name}});
        Sample("errors_total", "counter", "", labels, value);
      }
    }
    for (const auto& [name, histogram] : engine.latencies) {
      AddHistogram(name + "_duration_seconds", histogram, engine.labels);
    }
    for (const auto& [address, traffic] : engine.peers) {
      const Labels labels = With(engine.labels, "peer", address);
      AddTraffic("peer", traffic, labels);
      Sample("peer_down", "gauge", "", labels, traffic.is_down ? 1 : 0);
    }
    for (size_t rail = 0; rail < engine.rails.size(); ++rail)
      AddTraffic("rail", engine.rails[rail], With(engine.labels, "rail", std::to_string(rail)));
  }

  std::string text() const {
    std::string all;
    for (const auto& [name, lines] : families_) all += lines;
    return all;
  }

 private:
  // The user's labels keep their names. A typed address need not be UTF-8, and Prometheus would
  // refuse the whole text for that.
  static Labels With(Labels labels, std::string name, std::string_view value) {
    while (labels.contains(name)) name.insert(0, "fenceline_");
    for (const unsigned char c : value)
      labels[name] += c < 0x80 ? std::string(1, static_cast<char>(c)) : fmt::format("%{:02X}", c);
    return labels;
  }

  void AddTraffic(const std::string& of, const TrafficMetrics& traffic, const Labels& labels) {
    Sample(of + "_sent_bytes_total", "counter", "", labels, traffic.sent_bytes);
    Sample(of + "_received_bytes_total", "counter", "", labels, traffic.received_bytes);
    Sample(of + "_errors_total", "counter", "", labels, traffic.errors);
    Sample(of + "_rebuilds_total", "counter", "", labels, traffic.rebuilds);
    Sample(of + "_quarantine_seconds_total", "counter", "", labels,
           std::chrono::duration<double>(traffic.quarantine).count());
    Sample(of + "_lanes_ready", "gauge", "", labels, traffic.lanes_ready);
  }

  void AddHistogram(const std::string& name, const Histogram& histogram, const Labels& labels) {
    uint64_t count = 0;
    Labels bounded = labels;
    for (const Histogram::Bucket& bucket : histogram.buckets) {
      const double seconds = std::chrono::duration<double>(bucket.up_to).count();
      bounded["le"] = bucket.up_to == kForever ? "+Inf" : fmt::format("{}", seconds);
      Sample(name, "histogram", "_bucket", bounded, count = bucket.count);
    }
    Sample(name, "histogram", "_sum", labels, histogram.total_seconds);
    Sample(name, "histogram", "_count", labels, count);
  }

  template <typename Value>
  void Sample(const std::string& name, std::string_view type, std::string_view suffix,
              const Labels& labels, Value value) {
    std::string& lines = families_[name];
    if (lines.empty()) {
      lines = fmt::format(
          "# HELP fenceline_{0} Explained in Fenceline's docs/metrics.md.\n"
          "# TYPE fenceline_{0} {1}\n",
          name, type);
    }
    lines += fmt::format("fenceline_{}{}{} {}\n", name, suffix, LabelText(labels), value);
  }

  std::map<std::string, std::string> families_;
};

}  // namespace

Result<std::string> ToPrometheus(std::span<const Metrics> engines) {
  Exposition exposition;
  std::set<Labels> seen;
  for (const Metrics& engine : engines) {
    for (const auto& [name, value] : engine.labels) {
      if (IsFreeLabelName(name)) continue;
      return internal::Failure(Code::kInvalidArgument,
                               "'{}' cannot name a label; use letters, digits and _, start with a "
                               "letter, and avoid le, of and class",
                               internal::Printable(name, 64));
    }
    if (!seen.insert(engine.labels).second) {
      return Status(Code::kInvalidArgument, "two engines have the same labels; give each its own");
    }
    exposition.Add(engine);
  }
  return exposition.text();
}

}  // namespace fenceline
