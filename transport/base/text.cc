#include "transport/base/text.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "transport/base/errors.h"

namespace fenceline::internal {
namespace {

struct Unit {
  std::string_view name;
  uint64_t factor;
};

constexpr uint64_t kKi = uint64_t{1} << 10;
constexpr uint64_t kMi = uint64_t{1} << 20;
constexpr uint64_t kGi = uint64_t{1} << 30;
constexpr uint64_t kSecond = 1'000'000'000;

constexpr auto kSizeUnits = std::to_array<Unit>({
    {"", 1},
    {"b", 1},
    {"k", kKi},
    {"ki", kKi},
    {"kib", kKi},
    {"kb", 1'000},
    {"m", kMi},
    {"mi", kMi},
    {"mib", kMi},
    {"mb", 1'000'000},
    {"g", kGi},
    {"gi", kGi},
    {"gib", kGi},
    {"gb", 1'000'000'000},
});
constexpr auto kTimeUnits = std::to_array<Unit>({
    {"ns", 1},
    {"us", 1'000},
    {"µs", 1'000},
    {"ms", 1'000'000},
    {"s", kSecond},
    {"m", 60 * kSecond},
    {"min", 60 * kSecond},
    {"h", 3600 * kSecond},
});

std::optional<uint64_t> Digits(std::string_view text) {
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return value;
}

// In integers, so that "0.1s" is exact. A value that is not a whole number of base units fails.
std::optional<uint64_t> Quantity(std::string_view text, std::span<const Unit> units) {
  const std::string lower = Lowercase(Trim(text));
  const size_t split = std::min(lower.find_first_not_of("0123456789."), lower.size());
  const auto unit =
      std::ranges::find(units, Trim(std::string_view(lower).substr(split)), &Unit::name);
  if (unit == units.end()) return std::nullopt;

  std::string digits = lower.substr(0, split);
  uint64_t divisor = 1;
  if (const size_t point = digits.find('.'); point != std::string::npos) {
    digits.erase(point, 1);
    if (digits.size() - point > 18) return std::nullopt;
    for (size_t place = point; place < digits.size(); ++place) divisor *= 10;
  }
  const std::optional<uint64_t> number = Digits(digits);
  if (!number) return std::nullopt;
  const uint64_t common = std::gcd(unit->factor, divisor);
  uint64_t value = 0;
  if (*number % (divisor / common) != 0 ||
      __builtin_mul_overflow(*number / (divisor / common), unit->factor / common, &value) ||
      value > INT64_MAX) {
    return std::nullopt;
  }
  return value;
}

size_t EditDistance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i <= to.size(); ++i) {
      const size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string Lowercase(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lower;
}

std::string_view Trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n\v\f";
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::vector<std::string_view> Split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t start = 0; !text.empty() && start <= text.size(); start += parts.back().size() + 1) {
    parts.push_back(text.substr(start, text.find(separator, start) - start));
  }
  return parts;
}

std::string Printable(std::string_view text, size_t limit) {
  std::string printable;
  for (std::string_view rest = text.substr(0, limit); !rest.empty();) {
    const auto is_control = [](unsigned char byte) { return byte < 0x20 || byte == 0x7f; };
    const size_t plain = std::ranges::find_if(rest, is_control) - rest.begin();
    printable += rest.substr(0, plain);
    if (plain == rest.size()) break;
    printable += fmt::format("\\x{:02x}", static_cast<unsigned char>(rest[plain]));
    rest.remove_prefix(plain + 1);
  }
  if (text.size() > limit) printable += "...";
  return printable;
}

std::string ShellQuoted(std::string_view text) {
  constexpr std::string_view kPlain =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-:,=+@";
  if (!text.empty() && text.find_first_not_of(kPlain) == std::string_view::npos) {
    return std::string(text);
  }
  std::string quoted = "'";
  for (const char letter : text) quoted += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return quoted + "'";
}

std::string_view Nearest(std::string_view typed, std::span<const std::string_view> words) {
  typed = typed.substr(0, 64);
  return *std::ranges::min_element(
      words, {}, [&](std::string_view word) { return EditDistance(typed, word); });
}

Result<uint64_t> ParseSize(std::string_view text) {
  if (const auto bytes = Quantity(text, kSizeUnits)) return *bytes;
  return Failure(Code::kInvalidArgument,
                 "'{}' is not a size; give whole bytes, such as 4096, 4k, 4KiB or 1MB",
                 Printable(text, 64));
}

Result<Duration> ParseDuration(std::string_view text) {
  if (Trim(text) == "0") return Duration::zero();
  if (const auto nanoseconds = Quantity(text, kTimeUnits)) return Duration(*nanoseconds);
  return Failure(Code::kInvalidArgument,
                 "'{}' is not a time; give a number and a unit, such as 50us, 200ms or 2s",
                 Printable(text, 64));
}

Result<uint64_t> ParseCount(std::string_view text) {
  if (const auto count = Digits(Trim(text))) return *count;
  return Failure(Code::kInvalidArgument, "'{}' is not a whole number from 0 to {}",
                 Printable(text, 64), UINT64_MAX);
}

std::string FormatSize(uint64_t bytes) {
  for (const Unit& unit : {Unit{"GiB", kGi}, Unit{"MiB", kMi}, Unit{"KiB", kKi}}) {
    if (bytes != 0 && bytes % unit.factor == 0) {
      return fmt::format("{} {}", bytes / unit.factor, unit.name);
    }
  }
  return fmt::format("{} B", bytes);
}

std::string RoundDuration(Duration duration) {
  const auto count = static_cast<double>(duration.count());
  for (const Unit& unit : {Unit{"s", kSecond}, Unit{"ms", 1'000'000}, Unit{"us", 1'000}}) {
    const double value = count / static_cast<double>(unit.factor);
    if (value >= 999.5) return fmt::format("{:.0f}{}", value, unit.name);
    if (value >= 0.9995) return fmt::format("{:.3g}{}", value, unit.name);
  }
  return duration == Duration::zero() ? "0s" : fmt::format("{}ns", duration.count());
}

std::string FormatDuration(Duration duration) {
  for (const Unit& unit : {Unit{"s", kSecond}, Unit{"ms", 1'000'000}, Unit{"us", 1'000}}) {
    const auto factor = static_cast<int64_t>(unit.factor);
    if (duration.count() % factor == 0) {
      return fmt::format("{}{}", duration.count() / factor, unit.name);
    }
  }
  return fmt::format("{}ns", duration.count());
}

}  // namespace fenceline::internal
