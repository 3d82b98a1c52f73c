// What the transports' kinds of Traffic share. Each has a file of its own beside this.
#pragma once

#include <fenceline/messaging.h>

#include "tests/support/traffic.h"

#define FL_EXPECT_CLOSED(...) ExpectClosed(#__VA_ARGS__, StatusOf(__VA_ARGS__))

namespace fenceline::test {

inline Status StatusOf(const Status& status) { return status; }
Status StatusOf(const auto& result) { return result.status(); }

inline constexpr auto kIgnore = [](const auto&... /*args*/) {};

inline messaging::Options MessagingOptions(const TrafficOptions& options) {
  return {.buffers = 3,
          .buffer_bytes = options.bytes + 64,
          .connect_timeout = options.timeout,
          .send_timeout = options.timeout};
}

std::unique_ptr<Traffic> StartRpcTraffic(Engine& near, Engine& far, const TrafficOptions& options);
std::unique_ptr<Traffic> StartTransferTraffic(Engine& near, Engine& far,
                                              const TrafficOptions& options);
std::unique_ptr<Traffic> StartMessagingTraffic(Engine& near, Engine& far,
                                               const TrafficOptions& options);
std::unique_ptr<Traffic> StartPubSubTraffic(Engine& near, Engine& far,
                                            const TrafficOptions& options);
std::unique_ptr<Traffic> StartStreamTraffic(Engine& near, Engine& far,
                                            const TrafficOptions& options);
std::unique_ptr<Traffic> StartTokenTraffic(Engine& near, Engine& far,
                                           const TrafficOptions& options);

}  // namespace fenceline::test
