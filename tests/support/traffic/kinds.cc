#include "tests/support/traffic/kinds.h"

#include <stdexcept>

namespace fenceline::test {

std::unique_ptr<Traffic> Traffic::Start(std::string_view transport, Engine& near, Engine& far,
                                        const TrafficOptions& options) {
  if (transport == "rpc") return StartRpcTraffic(near, far, options);
  if (transport == "transfer") return StartTransferTraffic(near, far, options);
  if (transport == "messaging") return StartMessagingTraffic(near, far, options);
  if (transport == "pubsub") return StartPubSubTraffic(near, far, options);
  if (transport == "stream") return StartStreamTraffic(near, far, options);
  if (transport == "token") return StartTokenTraffic(near, far, options);
  throw std::invalid_argument("there is no transport '" + std::string(transport) + "'");
}

}  // namespace fenceline::test
