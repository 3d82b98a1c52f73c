#include "transport/messaging/session.h"

#include "transport/messaging/listener.h"

namespace fenceline::internal {

MessageSession::MessageSession(MessageConnection& connection)
    : Channel(connection.core()), connection_(connection) {}

MessageSession::MessageSession(MessageListener& listener)
    : Channel(listener.core()), listener_(listener) {}

void MessageSession::Join(MessageConnection& connection) { connection_ = connection; }

Status MessageSession::Open(std::string_view peer_terms) {
  if (!listener_ || peer_terms == Terms()) return OpenChannel(SIZE_MAX);
  return {Code::kRefused, "that service is messaging; check the service name"};
}

Status MessageSession::OnAccepted(std::string_view peer_terms) {
  if (peer_terms == Terms()) return {};
  return {Code::kRefused, "that service is not messaging; check the service name"};
}

void MessageSession::OnChannelReady() {
  if (listener_) return;
  progress_at_start_ = connection_->progress();
  connection_->OnDialled(*this);
}

bool MessageSession::was_useful() const { return connection_->progress() > progress_at_start_; }

void MessageSession::OnChannelKeys() { connection_->Review(); }

bool MessageSession::OnRecord(uint8_t kind, std::string_view body) {
  const auto record = static_cast<MessagingRecord>(kind);
  if (connection_) return connection_->OnRecord(record, body);
  MessageHello hello;
  return record == MessagingRecord::kHello &&
         Decode(body, hello.connection, hello.attempt, hello.was_established, hello.received,
                hello.delivered, hello.first_unoffered, hello.greeting) &&
         hello.greeting.size() <= messaging::kMaxGreetingBytes && listener_->OnHello(*this, hello);
}

void MessageSession::Offer(uint64_t number, const MessageBatch& batch) {
  joined_ = batch.has_header_apart ? Bytes(batch.header).text() : "";
  if (batch.bytes <= kEagerBytes) {
    for (const Segment& piece : batch.pieces) joined_ += Bytes(piece.data, piece.bytes).text();
  }
  Tell(MessagingRecord::kOffer, number, uint64_t{batch.bytes}, joined_);
}

bool MessageSession::Write(uint64_t number, MessageBatch& batch, RemoteKey to) {
  if (number < first_unwritten_) return false;
  first_unwritten_ = number + 1;
  WriteOp& op = writes_.Take();
  op.pieces = batch.pieces;
  op.number = number;
  op.work = {.opcode = Opcode::kWrite, .link = {}, .local = op.pieces, .remote = to};
  Enqueue(op, batch.source());
  return true;
}

void MessageSession::OnDone(LaneOp& op) {
  auto& write = static_cast<WriteOp&>(op);
  Tell(MessagingRecord::kPlaced, write.number);
  writes_.Give(write);
}

void MessageSession::OnEnded(const Status& reason) {
  if (connection_) connection_->OnSessionEnded(*this, reason);
}

void MessageSession::OnFenced() {
  if (connection_) connection_->OnBuffersFreed();
}

}  // namespace fenceline::internal
