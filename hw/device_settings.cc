#include "hw/device_settings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

Status ParseSetting(std::string_view word, std::span<const SettingSpec> specs) {
  const size_t equals = word.find('=');
  std::string key = Lowercase(Trim(word.substr(0, equals)));
  std::ranges::replace(key, '_', '-');
  const auto spec = std::ranges::find(specs, key, &SettingSpec::key);
  if (spec == specs.end() || equals == std::string_view::npos) {
    std::vector<std::string_view> keys;
    std::ranges::transform(specs, std::back_inserter(keys), &SettingSpec::key);
    return Failure(Code::kInvalidArgument, "'{}' is not a setting; did you mean '{}=VALUE'?",
                   Printable(word, 64), Nearest(key, keys));
  }
  if (spec->value->has_value()) {
    return Failure(Code::kInvalidArgument, "{} is given twice; keep one", key);
  }
  const std::string_view text = Trim(word.substr(equals + 1));
  if (!spec->words.empty()) {
    const auto found = std::ranges::find(spec->words, Lowercase(text));
    if (found == spec->words.end()) {
      return Failure(Code::kInvalidArgument, "{} is '{}'; give one of {}", key, Printable(text, 64),
                     fmt::join(spec->words, ", "));
    }
    *spec->value = found - spec->words.begin();
    return {};
  }
  const Result<uint64_t> value = spec->is_size ? ParseSize(text) : ParseCount(text);
  if (!value.ok() || *value < spec->min || *value > spec->max) {
    return Failure(Code::kInvalidArgument, "{} is '{}'; set it from {} to {}", key,
                   Printable(text, 64), spec->min, spec->max);
  }
  *spec->value = *value;
  return {};
}

}  // namespace

Result<std::string> ParseDeviceSettings(std::string_view detail,
                                        std::span<const SettingSpec> specs) {
  std::string name;
  for (const std::string_view word : Split(detail, ':')) {
    if (name.empty() && word.find('=') == std::string_view::npos) {
      name = Trim(word);
    } else if (Status status = ParseSetting(word, specs); !status.ok()) {
      return status;
    }
  }
  return name;
}

}  // namespace fenceline::internal
