#include "bindings/mooncake/native/address.h"

#include <algorithm>
#include <cerrno>
#include <numeric>
#include <random>
#include <vector>

#include "bindings/mooncake/native/errors.h"
#include "bindings/mooncake/native/text.h"

namespace fenceline::mooncake {
namespace {

int PortOf(const Result<std::string>& bound) {
  if (bound.ok()) return static_cast<int>(*ParseNumber(bound->substr(bound->rfind(':') + 1)));
  const std::string& why = bound.status().message();
  // The library's remedy is one that our callers cannot take.
  if (const size_t remedy = why.find("Set a secret"); remedy != std::string::npos) {
    Refuse(why.substr(0, remedy) +
           "Set FENCELINE_SECRET, or name a file in FENCELINE_SECRET_FILE, with the same secret "
           "for every peer; `head -c 32 /dev/urandom | base64` makes one. On a network that you "
           "trust, FENCELINE_ALLOW_UNAUTHENTICATED=1 does without");
  }
  Refuse("local_hostname: " + why);
}

}  // namespace

int ListenAs(Engine& engine, std::string_view local_hostname, const Settings& settings) {
  std::string host = Trimmed(local_hostname);
  if (host.empty()) Refuse("local_hostname is empty; give the address at which peers reach us");
  if (!host.starts_with('[') && std::ranges::count(host, ':') > 1) host = "[" + host + "]";
  if (host.ends_with(":0")) host.resize(host.size() - 2);
  if (!host.ends_with(']') && host.find(':') != std::string::npos) {
    return PortOf(engine.Listen(host));
  }
  std::vector<uint64_t> ports(settings.last_port - settings.first_port + 1);
  std::iota(ports.begin(), ports.end(), settings.first_port);
  std::ranges::shuffle(ports, std::mt19937(std::random_device()()));
  for (const uint64_t port : ports) {
    const Result<std::string> bound = engine.Listen(host + ":" + std::to_string(port));
    if (bound.status().vendor_code() != EADDRINUSE) return PortOf(bound);
  }
  Refuse("every port from " + std::to_string(settings.first_port) + " to " +
         std::to_string(settings.last_port) + " is in use on " + host +
         "; widen the range with MC_MIN_RPC_PORT and MC_MAX_RPC_PORT");
}

std::string PeerAddress(std::string_view session_id) {
  std::string address = Trimmed(session_id);
  if (address.starts_with('[') || std::ranges::count(address, ':') < 2) return address;
  const size_t colon = address.rfind(':');
  return "[" + address.substr(0, colon) + "]" + address.substr(colon);
}

}  // namespace fenceline::mooncake
