#include "bindings/mooncake/native/settings.h"

#include <pybind11/pybind11.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <optional>
#include <system_error>

#include "bindings/mooncake/native/errors.h"
#include "bindings/mooncake/native/text.h"

namespace fenceline::mooncake {
namespace {

constexpr size_t kMinSecretBytes = 16;
constexpr size_t kMaxSecretBytes = size_t{64} << 10;
constexpr uint64_t kMaxSeconds = 1'000'000'000;

std::string Variable(const char* name) {
  const char* value = secure_getenv(name);
  return Trimmed(value != nullptr ? value : "");
}

std::optional<uint64_t> NumberIn(const char* name, uint64_t least, uint64_t most) {
  const std::string text = Variable(name);
  if (text.empty()) return std::nullopt;
  const std::optional<uint64_t> number = ParseNumber(text);
  if (!number || *number < least || *number > most) {
    Refuse(std::string(name) + " is '" + text + "'; set it to a whole number from " +
           std::to_string(least) + " to " + std::to_string(most) + ", or unset it");
  }
  return number;
}

std::string VerbsSetting(const std::string& key, const char* name, uint64_t least, uint64_t most) {
  const std::optional<uint64_t> number = NumberIn(name, least, most);
  return number ? ":" + key + "=" + std::to_string(*number) : "";
}

std::string MtuSetting() {
  if (!std::has_single_bit(NumberIn("MC_MTU", 256, 4096).value_or(256))) {
    Refuse("MC_MTU is " + Variable("MC_MTU") + "; set it to 256, 512, 1024, 2048 or 4096");
  }
  return VerbsSetting("mtu", "MC_MTU", 256, 4096);
}

std::string ReadSecretFile(const std::string& path) {
  const auto close = [](FILE* file) { std::fclose(file); };
  std::string bytes(kMaxSecretBytes + 1, '\0');
  const std::unique_ptr<FILE, decltype(close)> file(std::fopen(path.c_str(), "rbe"));
  if (file) bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file.get()));
  if (!file || std::ferror(file.get()) != 0) {
    const std::string why = std::generic_category().message(errno);
    Refuse("FENCELINE_SECRET_FILE: cannot read '" + path + "': " + why + "; check the path");
  }
  if (bytes.size() > kMaxSecretBytes) {
    Refuse("FENCELINE_SECRET_FILE: '" + path + "' is larger than 64 KiB; check the path");
  }
  return bytes;
}

// As the command reads --secret-file: two copies that look the same must not differ. What is marked
// as UTF-16 and is not keeps its bytes, as it may be random.
std::string AsTyped(std::string bytes) {
  while (bytes.starts_with("\xef\xbb\xbf")) bytes.erase(0, 3);
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) {
    const auto text = pybind11::reinterpret_steal<pybind11::object>(
        PyUnicode_DecodeUTF16(bytes.data(), std::ssize(bytes), nullptr, nullptr));
    if (text) bytes = text.cast<std::string>();
    PyErr_Clear();
  }
  for (size_t at = 0; (at = bytes.find("\r\n", at)) != std::string::npos; ++at) bytes.erase(at, 1);
  return Trimmed(bytes);
}

std::string ReadSecret() {
  const std::string text = Variable("FENCELINE_SECRET");
  const std::string path = Variable("FENCELINE_SECRET_FILE");
  if (text.empty() && path.empty()) return {};
  if (!text.empty() && !path.empty()) {
    Refuse("both FENCELINE_SECRET and FENCELINE_SECRET_FILE are set; unset one");
  }
  std::string secret = AsTyped(path.empty() ? text : ReadSecretFile(path));
  if (secret.size() < kMinSecretBytes) {
    Refuse(std::string(path.empty() ? "FENCELINE_SECRET" : "FENCELINE_SECRET_FILE") +
           ": the secret has " + std::to_string(secret.size()) +
           " bytes and needs at least 16; make one with `head -c 32 /dev/urandom | base64`");
  }
  return secret;
}

}  // namespace

Settings Settings::FromEnvironment() {
  using std::chrono::seconds;
  Settings settings{
      .secret = ReadSecret(),
      .allow_unauthenticated = NumberIn("FENCELINE_ALLOW_UNAUTHENTICATED", 0, 1) == 1,
      .transfer_timeout = seconds(
          std::max<uint64_t>(5, NumberIn("MC_TRANSFER_TIMEOUT", 0, kMaxSeconds).value_or(30))),
      // vLLM gives up on a request after 540 s, and with it on the addresses that came with it.
      .restart_quarantine =
          seconds(NumberIn("FENCELINE_RESTART_QUARANTINE", 1, kMaxSeconds).value_or(600)),
      .first_port = NumberIn("MC_MIN_RPC_PORT", 1, 65535).value_or(15000),
      .last_port = NumberIn("MC_MAX_RPC_PORT", 1, 65535).value_or(17000),
      .has_device = !Variable("FENCELINE_DEVICE").empty(),
      .forces_tcp = secure_getenv("MC_FORCE_TCP") != nullptr,
      .verbs_settings =
          VerbsSetting("port", "MC_IB_PORT", 1, 255) + VerbsSetting("gid", "MC_GID_INDEX", 0, 255) +
          VerbsSetting("pkey", "MC_PKEY_INDEX", 0, 65535) + VerbsSetting("tc", "MC_IB_TC", 0, 255) +
          VerbsSetting("sl", "MC_IB_SL", 0, 15) + MtuSetting()};
  if (settings.first_port > settings.last_port) {
    Refuse("MC_MIN_RPC_PORT is " + std::to_string(settings.first_port) +
           " and MC_MAX_RPC_PORT is " + std::to_string(settings.last_port) +
           ", which leaves no port; set both, the first no higher than the second");
  }
  return settings;
}

}  // namespace fenceline::mooncake
