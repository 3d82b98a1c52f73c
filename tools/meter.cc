#include "tools/meter.h"

#include <fmt/core.h>

#include <array>
#include <cmath>

namespace fenceline::tools {
namespace {

constexpr Duration kRateSpan = std::chrono::seconds(5);

std::string HoursAndMinutes(double seconds) {
  const auto whole = static_cast<uint64_t>(std::min(std::ceil(seconds), 1e9));
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace

std::string RoundBytes(double bytes) {
  constexpr std::array kUnits{"B", "kB", "MB", "GB", "TB", "PB", "EB"};
  size_t unit = 0;
  for (; bytes >= 999.5 && unit + 1 < kUnits.size(); ++unit) bytes /= 1000;
  return fmt::format("{:.3g} {}", bytes, kUnits.at(unit));
}

std::string Meter::Line(const checkpoint::Progress& progress, internal::TimePoint now) {
  // It has started again, or has yet to start.
  if (!samples_.empty() && (progress.bytes < samples_.back().second || progress.bytes == 0))
    samples_.clear();
  samples_.emplace_back(now, progress.bytes);
  while (samples_.size() > 2 && now - samples_.front().first > kRateSpan) samples_.pop_front();
  const double seconds = std::chrono::duration<double>(now - samples_.front().first).count();
  const auto bytes = static_cast<double>(progress.bytes);
  const auto total = static_cast<double>(progress.total_bytes);
  const double rate =
      seconds > 0 ? (bytes - static_cast<double>(samples_.front().second)) / seconds : 0;

  // Beyond the total, the rest is of a file whose size is unknown.
  std::string line = total > 0 && bytes <= total
                         ? fmt::format("{:3.0f}%  {} of {}", std::floor(100 * bytes / total),
                                       RoundBytes(bytes), RoundBytes(total))
                         : RoundBytes(bytes);
  line += fmt::format(", {} file{}", progress.files, progress.files == 1 ? "" : "s");
  if (bytes != total && rate > 0) line += fmt::format(", {}/s", RoundBytes(rate));
  if (bytes < total && rate > 0)
    line += fmt::format(", {} left", HoursAndMinutes((total - bytes) / rate));
  if (!progress.waiting_for.empty()) line += "; waiting for " + progress.waiting_for;
  return line;
}

}  // namespace fenceline::tools
