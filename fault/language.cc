#include "fault/language.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "transport/base/check.h"
#include "transport/base/encoding.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

using Type = KeySpec::Type;

constexpr std::string_view kBlank = " \t\v\f";

Status Invalid(std::string message) { return {Code::kInvalidArgument, std::move(message)}; }

std::string Hyphenated(std::string_view word) {
  std::string text(word);
  std::ranges::replace(text, '_', '-');
  return text;
}

Status Unknown(std::string_view what, std::string_view typed,
               std::span<const std::string_view> words) {
  if (words.empty()) {
    return Invalid(fmt::format("'{}' is not {}; it takes none", Printable(typed, 64), what));
  }
  return Invalid(fmt::format("'{}' is not {}; did you mean '{}'?", Printable(typed, 64), what,
                             Nearest(typed, words)));
}

Result<uint64_t> ParseProbability(std::string_view text) {
  const bool percent = text.ends_with('%');
  const std::string_view digits = Trim(text.substr(0, text.size() - (percent ? 1 : 0)));
  double value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
  if (percent) value /= 100;
  if (error != std::errc() || end != digits.end() || !(value >= 0 && value <= 1)) {
    return Invalid(
        fmt::format("'{}' is not a probability; give 0 to 1, such as 0.001", Printable(text, 64)));
  }
  return static_cast<uint64_t>(std::llround(value * kCertain));
}

std::string FormatValue(const KeySpec& key, uint64_t value) {
  switch (key.type) {
    case Type::kTime: return FormatDuration(Duration(value));
    case Type::kProbability: return fmt::format("{}", static_cast<double>(value) / kCertain);
    case Type::kWord: return std::string(key.words[value]);
    default: return std::to_string(value);
  }
}

Result<uint64_t> ParseValue(const KeySpec& key, std::string_view text) {
  switch (key.type) {
    case Type::kCount: return ParseCount(text);
    case Type::kSize: return ParseSize(text);
    case Type::kProbability: return ParseProbability(text);
    case Type::kTime: {
      const Result<Duration> time = ParseDuration(text);
      if (!time.ok()) return time.status();
      return static_cast<uint64_t>(time->count());
    }
    case Type::kWord:
    case Type::kName: break;
  }
  const auto found = std::ranges::find(key.words, text, Hyphenated);
  if (found == key.words.end()) return Unknown("one of its words", text, key.words);
  return static_cast<uint64_t>(found - key.words.begin());
}

Status SetFromText(Line& line, std::string_view name, std::string_view text) {
  const std::vector<KeySpec>& keys = line.kind().keys;
  const auto key = std::ranges::find(keys, name, &KeySpec::name);
  if (key == keys.end()) {
    std::vector<std::string_view> names(keys.size());
    std::ranges::transform(keys, names.begin(), &KeySpec::name);
    return Unknown(fmt::format("a key of {}", line.kind().name), name, names);
  }
  const std::string_view label = name.empty() ? line.kind().name : name;
  if (line.Has(name)) return Invalid(fmt::format("{} is given twice; keep one", label));
  if (text.empty()) return Invalid(fmt::format("{} has no value; give one", label));
  if (key->type == Type::kName) {
    const Result<std::string> parsed = ParseName(text);
    if (!parsed.ok()) return Invalid(fmt::format("{}: {}", label, parsed.status().message()));
    line.SetName(name, *parsed);
    return {};
  }
  const Result<uint64_t> value = ParseValue(*key, text);
  if (!value.ok()) return Invalid(fmt::format("{}: {}", label, value.status().message()));
  if (*value < key->min || *value > key->max) {
    return Invalid(fmt::format("{}: {} is out of range; give at {} {}", label, Printable(text, 64),
                               *value < key->min ? "least" : "most",
                               FormatValue(*key, std::clamp(*value, key->min, key->max))));
  }
  line.Set(name, *value);
  return {};
}

// A value may hold a space ("50 ms"), so it runs up to the word before the next '='.
Status ParsePairs(Line& line, std::string_view rest) {
  if (!line.kind().keys.empty() && line.kind().keys.front().name.empty()) {
    return SetFromText(line, {}, Trim(rest.substr(rest.starts_with('=') ? 1 : 0)));
  }
  while (!rest.empty()) {
    const size_t equals = rest.find('=');
    const std::string_view name = Trim(rest.substr(0, equals));
    if (equals == std::string_view::npos || name.empty() ||
        name.find_first_of(kBlank) != std::string_view::npos) {
      return Invalid(
          fmt::format("'{}' is not key=value; write '=' after each key, and ';' between rules",
                      Printable(rest.substr(0, rest.find_first_of(kBlank)), 64)));
    }
    rest = Trim(rest.substr(equals + 1));
    size_t end = rest.find('=');
    if (end != std::string_view::npos) end = Trim(rest.substr(0, end)).find_last_of(kBlank) + 1;
    end = std::min(end, rest.size());
    if (Status status = SetFromText(line, name, Trim(rest.substr(0, end))); !status.ok()) {
      return status;
    }
    rest = rest.substr(end);
  }
  return {};
}

Result<Line> ParseLine(std::string_view text, size_t number,
                       std::span<const KindSpec* const> vocabulary) {
  const size_t end = std::min(text.find_first_of(" \t\v\f="), text.size());
  const auto kind = std::ranges::find(vocabulary, text.substr(0, end), &KindSpec::name);
  Status status;
  if (kind == vocabulary.end()) {
    std::vector<std::string_view> names(vocabulary.size());
    std::ranges::transform(vocabulary, names.begin(), &KindSpec::name);
    status = Unknown("a kind of line", text.substr(0, end == 0 ? text.size() : end), names);
  } else {
    Line line(**kind, number);
    status = ParsePairs(line, Trim(text.substr(end)));
    if (status.ok()) return line;
  }
  return Invalid(fmt::format("line {}: {}", number, status.message()));
}

// Lower case, with plain spaces, hyphens and line ends.
std::string Normalised(std::string_view typed) {
  const std::string lower = Hyphenated(Lowercase(typed));
  std::string text;
  text.reserve(lower.size());
  for (std::string_view rest = lower; !rest.empty();) {
    size_t taken = 1;
    char letter = rest.front();
    for (const auto& [from, to] : {std::pair<std::string_view, char>{"\r", '\n'},
                                   {"\xef\xbb\xbf", ' '},  // Files were joined.
                                   {"\xc2\xa0", ' '}}) {   // No-break space.
      if (!rest.starts_with(from)) continue;
      taken = from.size();
      letter = to;
      break;
    }
    text += letter;
    rest.remove_prefix(taken);
  }
  return text;
}

}  // namespace

uint64_t Line::ValueAt(size_t index) const {
  FL_CHECK(index < kMaxKeys);
  return (given_ >> index & 1) != 0 ? values_[index] : kind_->keys[index].fallback;
}

std::string_view Line::Word(std::string_view key) const {
  const uint64_t index = Get(key);
  return kind_->keys[IndexOf(key)].words[index];
}

std::string_view Line::Name(std::string_view key) const {
  return Has(key) ? std::string_view(names_[Get(key)]) : std::string_view();
}

Line& Line::SetName(std::string_view key, std::string_view name) {
  names_.emplace_back(name);
  return Set(key, names_.size() - 1);
}

Line& Line::Set(std::string_view key, uint64_t value) {
  const size_t index = IndexOf(key);
  FL_CHECK(index < kMaxKeys);
  given_ |= 1U << index;
  values_[index] = value;
  return *this;
}

Line& Line::SetWord(std::string_view key, std::string_view word) {
  const std::span<const std::string_view> words = kind_->keys.at(IndexOf(key)).words;
  const auto found = std::ranges::find(words, word);
  FL_CHECK(found != words.end());
  return Set(key, static_cast<uint64_t>(found - words.begin()));
}

Line& Line::Unset(std::string_view key) {
  given_ &= ~(1U << IndexOf(key));
  return *this;
}

std::string Line::ToString() const {
  std::string text(kind_->name);
  for (const KeySpec& key : kind_->keys) {
    if (!Has(key.name)) continue;
    text += fmt::format(" {}{}{}", key.name, key.name.empty() ? "" : "=",
                        key.type == Type::kName ? Name(key.name) : FormatValue(key, Get(key.name)));
  }
  return text;
}

Status Line::Error(std::string_view cause) const {
  return Invalid(fmt::format("line {}: {}", number_, cause));
}

Result<std::string> ParseName(std::string_view typed) {
  std::string name = Hyphenated(Lowercase(typed));
  if (!name.empty() && name.size() <= kMaxNameLength &&
      name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789.-") == std::string::npos) {
    return name;
  }
  return Invalid(fmt::format("'{}' is not a name; give 1 to {} letters, digits, '.', '-' and '_'",
                             Printable(typed, 64), kMaxNameLength));
}

Result<std::vector<Line>> ParseLines(std::string_view typed,
                                     std::span<const KindSpec* const> vocabulary,
                                     size_t max_lines) {
  if (typed.size() > kMaxTextBytes) {
    return Invalid(fmt::format("the text is longer than the limit of {}; shorten it",
                               FormatSize(kMaxTextBytes)));
  }
  const std::string text = Normalised(PlainText(typed));
  const auto take = [](std::string_view& from, char until) {
    const std::string_view taken = from.substr(0, from.find(until));
    from.remove_prefix(std::min(from.size(), taken.size() + 1));
    return taken;
  };
  std::vector<Line> lines;
  std::string_view rest = text;
  for (size_t number = 1; !rest.empty(); ++number) {
    std::string_view row = take(rest, '\n');
    for (row = take(row, '#'); !row.empty() && lines.size() < max_lines;) {
      const std::string_view rule = Trim(take(row, ';'));
      if (rule.empty()) continue;
      const Result<Line> line = ParseLine(rule, number, vocabulary);
      if (!line.ok()) return line.status();
      lines.push_back(*line);
    }
  }
  return lines;
}

std::string ToString(std::span<const Line> lines) {
  std::string text;
  for (const Line& line : lines) text += line.ToString() + "\n";
  return text;
}

}  // namespace fenceline::internal
