#pragma once

#include <string>
#include <vector>

#include "transport/core/channel.h"
#include "transport/messaging/outbox.h"

namespace fenceline::internal {

class MessageListener;

// One lane generation. On the listener's side it has no connection until the dialler's hello.
class MessageSession final : public Channel {
 public:
  explicit MessageSession(MessageConnection& connection);
  explicit MessageSession(MessageListener& listener);

  void Join(MessageConnection& connection);
  void Offer(uint64_t number, const MessageBatch& batch);
  // False if the peer has already given room for this batch, or a later one, on this lane.
  bool Write(uint64_t number, MessageBatch& batch, RemoteKey to);

 private:
  struct WriteOp : LaneOp {
    std::vector<Segment> pieces;
    uint64_t number = 0;
  };

  Status Open(std::string_view peer_terms) override;
  std::string Terms() override { return Encode(kMessagingTerms); }
  Status OnAccepted(std::string_view peer_terms) override;
  void OnChannelReady() override;
  void OnChannelKeys() override;
  bool was_useful() const override;
  bool OnRecord(uint8_t kind, std::string_view body) override;
  void OnDone(LaneOp& op) override;
  void OnEnded(const Status& reason) override;
  void OnFenced() override;

  Shared<MessageConnection> connection_;
  const Shared<MessageListener> listener_;
  Pool<WriteOp> writes_;
  uint64_t first_unwritten_ = 0;
  uint64_t progress_at_start_ = UINT64_MAX;  // The connection's.
  std::string joined_;
};

}  // namespace fenceline::internal
