// Names and rates. Scripts match on these strings, so they are libibverbs's.
#include <infiniband/verbs.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

namespace fenceline::nic {
namespace {

// C callers may pass a value that is no enumerator.
template <typename Enum>
unsigned NumberOf(const Enum& value) {
  unsigned number = 0;
  std::memcpy(&number, &value, sizeof number);
  return number;
}

const char* NameAt(std::span<const char* const> names, unsigned index) {
  return index < names.size() ? names[index] : "unknown";
}

struct Rate {
  int multiple = -1;  // Of 2.5 Gb/s.
  int megabits = -1;
};

// By the value of ibv_rate.
constexpr auto kRates = std::to_array<Rate>({{},
                                             {},
                                             {1, 2500},
                                             {4, 10000},
                                             {12, 30000},
                                             {2, 5000},
                                             {8, 20000},
                                             {16, 40000},
                                             {24, 60000},
                                             {32, 80000},
                                             {48, 120000},
                                             {-1, 14062},
                                             {-1, 56250},
                                             {-1, 112500},
                                             {-1, 168750},
                                             {-1, 25781},
                                             {-1, 103125},
                                             {-1, 206250},
                                             {-1, 309375},
                                             {11, 28125},
                                             {20, 53125},
                                             {160, 425000},
                                             {240, 637500},
                                             {320, 850000},
                                             {480, 1275000}});

Rate RateAt(unsigned index) { return index < kRates.size() ? kRates[index] : Rate(); }

ibv_rate RateWith(int Rate::* field, int value) {
  const auto* found = std::ranges::find(kRates, value, field);
  return found == kRates.end() ? IBV_RATE_MAX : static_cast<ibv_rate>(found - kRates.begin());
}

}  // namespace

extern "C" {

const char* ibv_wc_status_str(ibv_wc_status status) {
  static constexpr auto kNames = std::to_array<const char*>({"success",
                                                             "local length error",
                                                             "local QP operation error",
                                                             "local EE context operation error",
                                                             "local protection error",
                                                             "Work Request Flushed Error",
                                                             "memory management operation error",
                                                             "bad response error",
                                                             "local access error",
                                                             "remote invalid request error",
                                                             "remote access error",
                                                             "remote operation error",
                                                             "transport retry counter exceeded",
                                                             "RNR retry counter exceeded",
                                                             "local RDD violation error",
                                                             "remote invalid RD request",
                                                             "aborted error",
                                                             "invalid EE context number",
                                                             "invalid EE context state",
                                                             "fatal error",
                                                             "response timeout error",
                                                             "general error",
                                                             "TM error",
                                                             "TM software rendezvous"});
  return NameAt(kNames, NumberOf(status));
}

const char* ibv_event_type_str(ibv_event_type event) {
  static constexpr auto kNames =
      std::to_array<const char*>({"CQ error",
                                  "local work queue catastrophic error",
                                  "invalid request local work queue error",
                                  "local access violation work queue error",
                                  "communication established",
                                  "send queue drained",
                                  "path migrated",
                                  "path migration request error",
                                  "local catastrophic error",
                                  "port active",
                                  "port error",
                                  "LID change",
                                  "P_Key change",
                                  "SM change",
                                  "SRQ catastrophic error",
                                  "SRQ limit reached",
                                  "last WQE reached",
                                  "client reregistration",
                                  "GID table change",
                                  "WQ fatal"});
  return NameAt(kNames, NumberOf(event));
}

const char* ibv_node_type_str(ibv_node_type type) {
  static constexpr auto kNames = std::to_array<const char*>(
      {"unknown", "InfiniBand channel adapter", "InfiniBand switch", "InfiniBand router",
       "iWARP NIC", "usNIC", "usNIC UDP", "unspecified"});
  return NameAt(kNames, NumberOf(type));
}

const char* ibv_port_state_str(ibv_port_state state) {
  static constexpr auto kNames = std::to_array<const char*>(
      {"no state change (NOP)", "down", "init", "armed", "active", "active defer"});
  return NameAt(kNames, NumberOf(state));
}

int ibv_rate_to_mult(ibv_rate rate) { return RateAt(NumberOf(rate)).multiple; }
int ibv_rate_to_mbps(ibv_rate rate) { return RateAt(NumberOf(rate)).megabits; }
ibv_rate mult_to_ibv_rate(int multiple) { return RateWith(&Rate::multiple, multiple); }
ibv_rate mbps_to_ibv_rate(int megabits) { return RateWith(&Rate::megabits, megabits); }

}  // extern "C"
}  // namespace fenceline::nic
