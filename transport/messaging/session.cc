#include <algorithm>

#include "transport/messaging/connection.h"

namespace fenceline::internal {

MessageSession::MessageSession(std::shared_ptr<MessageConnection> connection)
    : Channel(connection->core()), connection_(std::move(connection)) {}

MessageSession::MessageSession(std::shared_ptr<MessageListener> listener)
    : Channel(listener->loop().core()), listener_(std::move(listener)) {}

Result<std::string> MessageSession::Open(Lane& lane, std::string_view peer_terms) {
  if (listener_ != nullptr && peer_terms != Encode(kMessagingTerms)) {
    return Status(Code::kRefused, "that service is messaging; check the service name");
  }
  if (Status status = OpenChannel(lane, SIZE_MAX); !status.ok()) return status;
  return Encode(kMessagingTerms);
}

Status MessageSession::OnAccepted(std::string_view peer_terms) {
  if (peer_terms == Encode(kMessagingTerms)) return {};
  return {Code::kRefused, "that service is not messaging; check the service name"};
}

void MessageSession::OnChannelReady() {
  if (listener_ == nullptr) connection_->OnDialled(*this);
}

bool MessageSession::OnRecord(uint8_t kind, std::string_view body) {
  const auto record = static_cast<MessagingRecord>(kind);
  if (connection_ != nullptr) return connection_->OnRecord(*this, record, body);
  MessageHello hello;
  return record == MessagingRecord::kHello &&
         Decode(body, hello.connection, hello.attempt, hello.was_established, hello.received,
                hello.delivered, hello.first_unoffered, hello.greeting) &&
         hello.greeting.size() <= messaging::kMaxGreetingBytes && listener_->OnHello(*this, hello);
}

void MessageSession::Offer(uint64_t number, const Parcel& parcel) {
  joined_ = parcel.is_zero_copy ? Bytes(parcel.header).text() : "";
  if (parcel.bytes <= kEagerBytes) {
    for (const Segment& piece : parcel.pieces) joined_ += Bytes(piece.data, piece.bytes).text();
  }
  Tell(MessagingRecord::kOffer, number, uint64_t{parcel.bytes}, joined_);
}

void MessageSession::Write(uint64_t number, Parcel& parcel, RemoteKey to) {
  for (const Segment& piece : parcel.pieces) {
    for (size_t offset = 0; offset < piece.bytes;) {
      if (free_writes_.empty()) free_writes_.push_back(&writes_.emplace_back());
      WriteOp& op = *free_writes_.back();
      free_writes_.pop_back();
      const size_t bytes = std::min(piece.bytes - offset, core().limits().max_transfer_bytes);
      op.segment = {.data = piece.data + offset, .bytes = bytes, .region = piece.region};
      op.work = {.opcode = Opcode::kWrite, .link = {}, .local = {&op.segment, 1}, .remote = to};
      op.number = number;
      op.parcel = &parcel;
      op.reads_loan = parcel.reads_loan();
      ++parcel.writes;
      if (op.reads_loan) ++parcel.writes_of_loan;
      ++writes_left_[number % kParcelWindow];
      Start(op);
      offset += bytes;
      to.address += bytes;
    }
  }
}

// Nothing orders the writes, so the parcel is announced only when all have completed.
void MessageSession::OnDone(LaneOp& op) {
  auto& write = static_cast<WriteOp&>(op);
  const bool frees_memory = write.reads_loan && write.parcel->was_copied;
  write.Finish();
  free_writes_.push_back(&write);
  if (--writes_left_[write.number % kParcelWindow] == 0)
    Tell(MessagingRecord::kPlaced, write.number);
  if (frees_memory) connection_->Review();
}

void MessageSession::WriteOp::Finish() {
  if (reads_loan) --parcel->writes_of_loan;
  --std::exchange(parcel, nullptr)->writes;
}

void MessageSession::OnEnded(const Status& /*reason*/) {
  if (connection_ != nullptr) connection_->OnSessionEnded(*this, lane().peers_last_word());
}

void MessageSession::OnSafe() {
  quarantine.clear();
  for (WriteOp& write : writes_) {
    if (write.parcel != nullptr) write.Finish();
  }
  if (connection_ != nullptr) connection_->Review();
}

}  // namespace fenceline::internal
