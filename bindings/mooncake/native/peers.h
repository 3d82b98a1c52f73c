// The peers by address. One that has gone is dialled no more, and in the end forgotten.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "bindings/mooncake/native/peer.h"

namespace fenceline::mooncake {

// Close the engine before destroying it.
class Peers {
 public:
  Peers(Engine& engine, Duration quarantine);

  // It dials nothing.
  std::shared_ptr<Peer> Find(std::string_view session_id);

 private:
  void TidyLater();
  void Tidy();

  Engine& engine_;
  const Duration quarantine_;
  // The loop takes it, so nothing calls the engine under it.
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Peer>> peers_;
};

}  // namespace fenceline::mooncake
