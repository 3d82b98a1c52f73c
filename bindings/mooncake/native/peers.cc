#include "bindings/mooncake/native/peers.h"

#include <vector>

#include "bindings/mooncake/native/address.h"

namespace fenceline::mooncake {

Peers::Peers(Engine& engine, Duration quarantine) : engine_(engine), quarantine_(quarantine) {
  TidyLater();
}

std::shared_ptr<Peer> Peers::Find(std::string_view session_id) {
  const std::string address = PeerAddress(session_id);
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Peer>& peer = peers_[address];
  if (!peer) peer = std::make_shared<Peer>(engine_, address, quarantine_);
  return peer;
}

void Peers::TidyLater() {
  engine_.After(std::chrono::seconds(1), [this] {
    Tidy();
    TidyLater();
  });
}

void Peers::Tidy() {
  std::vector<std::shared_ptr<Peer>> all;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& entry : peers_) all.push_back(entry.second);
  }
  for (const std::shared_ptr<Peer>& peer : all) {
    peer->Tidy();
    const std::scoped_lock lock(mutex_);
    // No call holds it: only the map and `all` do.
    if (peer.use_count() == 2 && peer->MayBeForgotten()) peers_.erase(peer->address());
  }
}

}  // namespace fenceline::mooncake
