#include "transport/stream/receiver.h"

#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

// After this many bad copies of one chunk, another lane gets to try.
constexpr uint32_t kPullsOfOneOffer = 3;

}  // namespace

Status ReceiverDestroyed() {
  return {Code::kCancelled, "the receiver or its engine was destroyed"};
}

ReceiverSession::ReceiverSession(StreamReceiver& receiver)
    : Channel(receiver.core()), receiver_(receiver) {}

Status ReceiverSession::Open(std::string_view peer_terms) {
  std::string_view protocol;
  uint64_t name = 0;
  uint64_t chunk_bytes = 0;
  if (!Decode(peer_terms, protocol, name, chunk_bytes) || protocol != kStreamTerms) {
    return Status(Code::kRefused, "that service is a stream receiver; check the service name");
  }
  const Result<Inflow*> inflow = receiver_->InflowFor(name, chunk_bytes);
  Status status = inflow.ok() ? OpenChannel(1024) : inflow.status();
  if (status.ok()) status = (*inflow)->Join(*this);
  if (status.ok()) inflow_ = **inflow;
  return status;
}

bool ReceiverSession::OnRecord(uint8_t kind, std::string_view body) {
  switch (static_cast<StreamRecord>(kind)) {
    case StreamRecord::kOpen: return inflow_->OnOpen(*this, body);
    case StreamRecord::kOffer: return inflow_->OnOffer(*this, body);
    case StreamRecord::kEnd: return inflow_->OnEnd(body);
    case StreamRecord::kForget: return inflow_->OnForget(body);
    default: return false;
  }
}

void ReceiverSession::Pull(const Inflow::Offer& offer, Buffer buffer) {
  Read& read = reads_.Take();
  read.offer = offer;
  read.buffer = std::move(buffer);
  read.segment = read.buffer->Part(0, offer.bytes);
  read.work = {
      .opcode = Opcode::kRead, .link = {}, .local = {&read.segment, 1}, .remote = offer.key};
  Post(read);
}

void ReceiverSession::Post(Read& read) {
  Enqueue(read, *read.buffer);
  lane().Push();
}

void ReceiverSession::OnDone(LaneOp& op) {
  auto& read = static_cast<Read&>(op);
  if (ChunkChecksum(read.offer.chunk, {read.segment.data, read.segment.bytes}) !=
      read.offer.checksum) {
    ++core().counters().stream_chunks_bad;
    ++read.offer.tries < kPullsOfOneOffer
        ? Post(read)
        : Break({Code::kInterrupted, "a chunk kept failing its checksum"});
    return;
  }
  reads_.Give(read);
  inflow_->OnPulled(read.offer, std::move(read.buffer));
}

void ReceiverSession::OnEnded(const Status& /*reason*/) {
  for (size_t i = 0; i < reads_.size(); ++i) {
    if (std::exchange(reads_[i].buffer, nullptr)) inflow_->OnPullEnded(reads_[i].offer);
  }
  inflow_->Leave(*this);
  if (lane().peers_close_reason() == kSourceGone)
    inflow_->End({Code::kCancelled, "the source has ended"});
}

Status StreamReceiver::Start() {
  constexpr uint32_t kMaxWorkers = 256;
  if (options_.chunks == 0 || options_.chunks > stream::kMaxChunks ||
      options_.io_threads > kMaxWorkers) {
    return Failure(Code::kInvalidArgument, "give 1 to {} chunks, and at most {} io_threads",
                   stream::kMaxChunks, kMaxWorkers);
  }
  const Status status = Channel::CheckDevice(core().limits(), "streaming");
  return status.ok() ? core().AddService(options_.service, *this) : status;
}

void StreamReceiver::GiveUpOpenStreams() {
  leaving_ = true;
  for (const auto& entry : inflows_) entry.second->GiveUpOpenStreams();
}

// An application may leave as soon as it has its stream, and the source must still hear of that.
StreamEnd::Owed StreamReceiver::owed() const {
  Owed most = Owed::kNothing;
  for (const auto& entry : inflows_) most = std::max(most, entry.second->owed());
  return most;
}

void StreamReceiver::OnStopped() {
  core().RemoveService(options_.service, *this);
  while (!inflows_.empty()) inflows_.begin()->second->End(ReceiverDestroyed());
}

void StreamReceiver::OnRegistered(const Region& /*region*/) {
  for (const auto& entry : inflows_) entry.second->PumpSoon();
}

Result<Inflow*> StreamReceiver::InflowFor(uint64_t name, size_t chunk_bytes) {
  const Limits& limits = core().limits();
  const size_t most =
      std::min({stream::kMaxChunkBytes, limits.max_transfer_bytes, limits.max_grant_bytes});
  const auto found = inflows_.find(name);
  if (found != inflows_.end() && found->second->chunk_bytes() == chunk_bytes)
    return found->second.get();
  if (found != inflows_.end() || chunk_bytes == 0 || chunk_bytes > most) {
    return Failure(Code::kRefused, "the receiver takes chunks of up to {}; lower chunk_bytes",
                   FormatSize(most));
  }
  return (inflows_[name] = New<Inflow>(*this, name, chunk_bytes)).get();
}

}  // namespace fenceline::internal
