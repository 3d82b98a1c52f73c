// The side of batch transfer whose memory is reached.
//
// A pool's key may outlive an exposure, so keys are not what protects it. A peer binds an exposure
// on each lane generation before it posts, and the memory is safe again when every such binding is
// released or its lane is fenced. A later generation asks again, and is refused.
#pragma once

#include <map>
#include <set>
#include <string>

#include "transport/core/channel.h"
#include "transport/transfer/exposure.h"

namespace fenceline::internal {

class Target final : public Service {
 public:
  explicit Target(TransferAgent& agent);

  // For exposures, from their start until they begin to end.
  void Add(Exposure& exposure);
  void Remove(const Exposure& exposure);
  Exposure* Named(std::string_view name) const;

  void TellNotified(uint64_t session, uint64_t serial, Seen seen);
  void Shutdown();

 private:
  friend class InboundSession;

  Session& NewSession() override;

  TransferAgent& agent_;
  const uint64_t name_;
  std::map<uint64_t, Exposure*> exposures_;
  std::map<std::string, Exposure*, std::less<>> named_;
  std::map<uint64_t, InboundSession*> sessions_;  // By token, until they are fenced.
  Notifications notifications_;
};

// One lane generation from one initiator.
class InboundSession final : public Channel {
 public:
  explicit InboundSession(TransferAgent& agent);

  uint64_t sender() const { return sender_; }
  void OnExposed(Exposure& exposure);

 private:
  // A binding whose keys are not all there yet.
  struct Keyless {
    size_t parts = 0;  // Whose keys are.
    std::string keys;
  };

  Status Open(std::string_view peer_terms) override;
  std::string Terms() override { return Encode(kTransferTerms, target_.name_); }
  bool OnRecord(uint8_t kind, std::string_view body) override;
  void OnChannelKeys() override { keys_timer_.Soon(); }
  void OnEnded(const Status& reason) override;
  void OnFenced() override;

  bool OnBind(std::string_view body);
  void Bind(uint64_t binding, Exposure& exposure);
  void TellNewKeys();
  // Appends them, and returns false if the lane lacks some yet. It has asked for those by then.
  bool FindKeys(const Exposure::Part& part, std::string& keys);
  // Goes on where it was held up. Returns whether it has told them.
  bool TellKeys(uint64_t binding, Keyless& found);
  void OnRelease(uint64_t binding);
  void OnFence(uint64_t token);
  bool OnNotify(std::string_view body);
  bool OnMoved(std::string_view totals);

  const Shared<TransferAgent> agent_;
  Target& target_;
  uint64_t token_ = 0;
  uint64_t sender_ = 0;
  std::map<uint64_t, Shared<Exposure>> bindings_;
  std::map<uint64_t, Keyless> keyless_;            // Of those.
  std::map<uint64_t, std::string> awaited_names_;  // By binding.
  Timer keys_timer_;  // Thousands of keys may come at once, and each binding is looked at once.
  std::set<uint64_t> watchers_;  // Sessions that have asked for this one's fence.
};

}  // namespace fenceline::internal
