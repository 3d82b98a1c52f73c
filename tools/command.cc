#include "tools/command.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "transport/base/encoding.h"
#include "transport/base/errors.h"
#include "transport/base/files.h"
#include "transport/base/text.h"

namespace fenceline::tools {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMaxSecretBytes = size_t{64} << 10;

std::atomic<bool> interrupted = false;
std::atomic<Engine*> engine_to_wake = nullptr;

}  // namespace

void UsageError(const std::string& message) { throw Error({Code::kInvalidArgument, message}); }

Duration ParseSeconds(const std::string& typed) {
  // A bare number is seconds; a time with its unit is welcome too.
  const Result<Duration> with_unit = internal::ParseDuration(typed);
  const Result<Duration> length = with_unit.ok() ? with_unit : internal::ParseDuration(typed + "s");
  if (length.ok() && *length > Duration::zero() && *length <= kLongestRun) return *length;
  UsageError(fmt::format(
      "--seconds: '{}' is not a length of time; give a number above 0, such as 2 or 0.5",
      internal::Printable(typed, 64)));
}

EngineOptions PeerFlags::ToOptions() const {
  EngineOptions options{.deployment = deployment,
                        .epoch = Flag("--epoch", internal::ParseCount(epoch)),
                        .allow_unauthenticated = allow_unauthenticated};
  if (faults) options.faults = faults;
  if (secret_file.empty()) return options;
  // Two copies of one secret that look the same must not differ.
  options.secret = internal::Trim(
      internal::PlainText(Flag("--secret-file", internal::ReadFile(secret_file, kMaxSecretBytes))));
  if (options.secret.empty()) {
    UsageError("--secret-file: the file is empty; fill it with `head -c 32 /dev/urandom | base64`");
  }
  return options;
}

std::vector<std::string> PeerFlags::ToArguments() const {
  std::vector<std::string> arguments{"--deployment=" + deployment, "--epoch=" + epoch, "--faults",
                                     ""};
  if (!device.empty()) arguments.push_back("--device=" + device);
  return arguments;
}

void NoteChoice(const internal::DeviceName& device) {
  if (!device.choice.empty()) fmt::print(stderr, "note: {}\n", device.choice);
}

internal::DeviceName ChooseDevice(std::string_view typed) {
  internal::DeviceName device = internal::ParseDeviceName(typed).value();
  NoteChoice(device);
  for (const std::string& line : device.warnings) fmt::print(stderr, "warning: {}\n", line);
  return device;
}

void PrintJsonObject(const Json& object) {
  fmt::print("{}\n", object.dump(-1, ' ', false, Json::error_handler_t::replace));
}

void PrintJson(const Fields& fields) {
  Json json = Json::object();
  for (const auto& [key, value] : fields) {
    json[key] = std::visit([](const auto& plain) { return Json(plain); }, value);
  }
  PrintJsonObject(json);
}

void PrintJson(const std::vector<DeviceInfo>& devices) {
  Json list = Json::array();
  for (const DeviceInfo& device : devices) {
    list.push_back({{"name", device.name}, {"usable", device.usable}, {"reason", device.reason}});
    for (const auto& [key, value] : device.details) list.back()[key] = value;
  }
  PrintJsonObject({{"devices", list}});
}

void ShowProgress(std::string_view text) {
  static const bool terminal = isatty(STDERR_FILENO) != 0;
  // A line that wrapped could not be written over, so the terminal is told to cut it.
  if (terminal) fmt::print(stderr, "\r\x1b[K\x1b[?7l{}\x1b[?7h", text);
}

InterruptScope::InterruptScope(Engine* engine) : outer_(engine_to_wake.exchange(engine)) {
  struct sigaction action{};
  action.sa_handler = [](int) {
    interrupted = true;
    if (Engine* waiting = engine_to_wake) waiting->Wake();
  };
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
}

InterruptScope::~InterruptScope() { engine_to_wake = outer_; }

bool Interrupted() { return interrupted; }

}  // namespace fenceline::tools
