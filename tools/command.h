// What the commands share: exit statuses, output, signals and the flags for meeting a peer.
#pragma once

#include <fenceline/fenceline.h>

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "open.h"

namespace fenceline::tools {

inline constexpr int kExitFine = 0;
inline constexpr int kExitFailed = 1;
inline constexpr int kExitUsage = 2;

// Commands throw fenceline::Error. Its code decides the exit status.
[[noreturn]] void UsageError(const std::string& message);

// The value, or an error that names the flag.
template <typename T>
T Flag(std::string_view name, Result<T> parsed) {
  if (!parsed.ok()) UsageError(std::string(name) + ": " + parsed.status().message());
  return std::move(parsed).value();
}

inline constexpr Duration kLongestRun = std::chrono::hours(24 * 365);

// The value of --seconds.
Duration ParseSeconds(const std::string& typed);

// As typed.
struct PeerFlags {
  std::string device;
  std::string deployment = "default";
  std::string epoch = "1";
  std::string secret_file;
  bool allow_unauthenticated = false;
  std::optional<std::string> faults;

  EngineOptions ToOptions() const;
  // For a peer process. The faults stay with this one.
  std::vector<std::string> ToArguments() const;
};

// Says on standard error what "auto" has chosen, if it was asked.
void NoteChoice(const internal::DeviceName& device);
// Parses the name, and says that, and which NICs "auto" has passed over.
internal::DeviceName ChooseDevice(std::string_view typed);

using Counts = std::map<std::string, uint64_t>;
using Fields =
    std::vector<std::pair<std::string, std::variant<std::string, uint64_t, double, Counts>>>;

// One object, on one line of standard output.
void PrintJson(const Fields& fields);
void PrintJson(const std::vector<DeviceInfo>& devices);
void PrintJsonObject(const nlohmann::ordered_json& object);

// Rewrites one line of standard error, if that is a terminal. Empty text clears it.
void ShowProgress(std::string_view text);

// From now on SIGINT and SIGTERM set Interrupted(), and wake `engine` if there is one.
class InterruptScope {
 public:
  explicit InterruptScope(Engine* engine = nullptr);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  Engine* outer_;
};
bool Interrupted();

}  // namespace fenceline::tools
