#include "transport/stream/source.h"

#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/core/oldest.h"

namespace fenceline::internal {
namespace {

Status SourceDestroyed() { return {Code::kCancelled, "the source or its engine was destroyed"}; }

}  // namespace

StreamSource::StreamSource(Core& core, Consumer* consumer, std::string_view address,
                           stream::SourceOptions options)
    : StreamEnd(core, consumer),
      address_(Trim(address)),
      options_(std::move(options)),
      name_(core.random().Next()),
      outage_{{Code::kUnavailable, "the receiver has not answered"}},
      pump_timer_(core.timers(), [this] { Pump(); }),
      seal_timer_(core.timers(), [this] { SealAll(); }) {}

Result<Region*> StreamSource::Allocate() {
  constexpr uint32_t kMaxStreamLanes = 64;
  if (options_.chunks == 0 || options_.chunks > stream::kMaxChunks || options_.chunk_bytes == 0 ||
      options_.chunk_bytes > stream::kMaxChunkBytes || options_.lanes == 0 ||
      options_.lanes > kMaxStreamLanes) {
    return Failure(Code::kInvalidArgument, "give 1 to {} chunks of 1 B to {}, and 1 to {} lanes",
                   stream::kMaxChunks, FormatSize(stream::kMaxChunkBytes), kMaxStreamLanes);
  }
  const Limits& limits = core().limits();
  for (Status status :
       {Channel::CheckDevice(limits, "streaming"), CheckServiceName(options_.service),
        core().control().CheckAddress(address_)}) {
    if (!status.ok()) return status;
  }
  options_.chunk_bytes =
      std::min({options_.chunk_bytes, limits.max_transfer_bytes, limits.max_grant_bytes});
  const auto pool = BufferPool::Create(core(), options_.chunks, options_.chunk_bytes);
  if (!pool.ok()) return pool.status();
  pool_ = *pool;
  return &pool_->region();
}

void StreamSource::Dial() {
  LaneKeeper::Owner& owner = *this;
  while (keepers_.size() < options_.lanes)
    keepers_.emplace_back(core(), address_, options_.service, owner);
}

Status StreamSource::Open(OutStream& stream) {
  if (const std::string& name = stream.name_; name.size() > stream::kMaxNameBytes) {
    return Failure(Code::kInvalidArgument, "the name has {} bytes; give at most {}", name.size(),
                   stream::kMaxNameBytes);
  }
  if (streams_.size() >= stream::kMaxOpenStreams) {
    return Failure(Code::kBusy, "{} streams are open, the limit; close some first",
                   streams_.size());
  }
  streams_[stream.number_ = ++last_stream_] = stream;
  Review(stream);
  return {};
}

void StreamSource::GiveUpOpenStreams() {
  for (const auto& entry : streams_) {
    if (!entry.second->closing_) entry.second->Fail(SourceDestroyed());
  }
}

StreamEnd::Owed StreamSource::owed() const {
  using enum Owed;
  if (std::ranges::any_of(streams_, [](const auto& entry) { return !entry.second->result_; }))
    return sessions_.empty() ? kToAbsentPeer : kSuccess;
  return sessions_.empty() || streams_.empty() ? kNothing : kFailure;
}

void StreamSource::OnStopped() {
  keepers_.clear();
  for (const auto& entry : std::exchange(streams_, {})) entry.second->Fail(SourceDestroyed());
  for (SourceSession* session : std::exchange(sessions_, {})) session->Close(kSourceGone);
  while (OutChunk* chunk = to_offer_.PopFront()) Free(*chunk);
  pool_ = nullptr;
  reserve_ = {};
}

void StreamSource::ShowUnfinished(Oldest& oldest) const {
  const auto show = [&](TimePoint since, const OutStream& stream, std::string_view what) {
    if (stream.result_) return;
    oldest.Consider(since, "stream", address_, [&] {
      if (sessions_.empty()) return ALane(outage_.reason);
      return sessions_.front()->lane().WhatPeerOwes(fmt::format("the receiver to {} '{}'",
                                                                stream.accepted_ ? what : "accept",
                                                                Printable(stream.name_, 64)));
    });
  };
  for (const auto& [number, chunk] : chunks_) show(chunk.made_at, *chunk.stream, "take a chunk of");
  for (const auto& [number, stream] : streams_) {
    if (stream->closing_) show(stream->closed_at_, *stream, "finish");
  }
}

void StreamSource::OnNoLane(const Outage& outage) {
  outage_ = outage;
  pump_timer_.Soon();
}

OutChunk& StreamSource::NewChunk(OutStream& stream, uint64_t offset) {
  OutChunk& chunk = chunks_[++last_chunk_];
  chunk.number = last_chunk_;
  chunk.stream = stream;
  chunk.buffer = pool_->available() > 0 ? pool_->Take() : reserve_.Take();
  chunk.offset = offset;
  chunk.made_at = core().now();
  ++stream.chunks_made_;
  // So that a reader need not wait for a slow writer to fill it.
  if (!seal_timer_.pending()) seal_timer_.Set(core().After(core().settings().drain_timeout / 10));
  return chunk;
}

void StreamSource::SealAll() {
  std::vector<OutStream*> open;
  for (const auto& [number, chunk] : chunks_) {
    if (chunk.stream->open_ == &chunk) open.push_back(chunk.stream.get());
  }
  for (OutStream* stream : open) stream->Seal();
}

void StreamSource::Complete(OutChunk& chunk) {
  if (chunk.stream->result_) return Free(chunk);
  chunk.checksum = ChunkChecksum(chunk.number, {chunk.buffer->data(), chunk.bytes});
  to_offer_.PushBack(chunk);
  pump_timer_.Soon();
}

void StreamSource::Free(OutChunk& chunk) { chunks_.erase(uint64_t{chunk.number}); }

void StreamSource::Review(const OutStream& stream) {
  to_review_.insert(stream.number_);
  pump_timer_.Soon();
}

void StreamSource::Pump() {
  if (sessions_.empty() && outage_.fails_work) {
    const Status reason =
        Failure(outage_.reason.code(), "{}: {}", address_, outage_.reason.message());
    for (const auto& entry : streams_) entry.second->Fail(reason);
  }
  for (OutChunk& chunk : to_offer_) {
    if (!chunk.stream->result_) continue;
    to_offer_.Remove(chunk);
    Free(chunk);
  }
  const auto load = [](const SourceSession* session) { return session->offered().size(); };
  while (!sessions_.empty() && !to_offer_.empty()) {
    SourceSession& session = **std::ranges::min_element(sessions_, {}, load);
    if (!session.Offer(*to_offer_.front(), chunks_.begin()->first)) break;
    to_offer_.PopFront();
  }
  if (sessions_.empty()) return;
  for (const uint64_t number : std::exchange(to_review_, {})) {
    const auto found = streams_.find(number);
    if (found != streams_.end()) Announce(*found->second, *sessions_.front());
  }
}

void StreamSource::Announce(OutStream& stream, SourceSession& session) {
  if (stream.told_end_) return;
  session.Introduce(stream);
  stream.told_ = &session;
  const bool whole =
      stream.closing_ && stream.writers_ == 0 && stream.chunks_taken_ == stream.chunks_made_;
  if (!whole && !stream.result_) return;
  stream.told_end_ = stream.started_ = true;
  const Status status = stream.result_.value_or(Status());
  session.Tell(StreamRecord::kEnd, stream.number_, stream.chunks_made_, stream.size_, status.code(),
               status.message().substr(0, kMaxStreamReasonBytes));
}

void StreamSource::OnTaken(OutChunk& chunk) {
  last_progress_ = core().now();
  ++chunk.stream->chunks_taken_;
  core().counters().stream_sent_bytes += chunk.bytes;
  if (chunk.stream->closing_) Review(*chunk.stream);
  Free(chunk);
}

void StreamSource::OnResult(uint64_t number, const Status& result) {
  const auto entry = streams_.extract(number);
  if (!entry) return;
  last_progress_ = core().now();
  entry.mapped()->Finish(result, Outcome::kDone);
  for (SourceSession* session : sessions_) session->Forget(number);
  if (streams_.empty() || streams_.begin()->first > number) {
    sessions_.front()->Tell(StreamRecord::kForget,
                            streams_.empty() ? last_stream_ + 1 : streams_.begin()->first);
  }
}

// Its chunks are offered again at once. They do not change, so the old lane may go on reading them.
void StreamSource::OnSessionEnded(SourceSession& session) {
  std::erase(sessions_, &session);
  for (const uint64_t number : session.offered()) {
    stopped() ? Free(chunks_.at(number)) : to_offer_.PushBack(chunks_.at(number));
  }
  for (const auto& [number, stream] : streams_) {
    if (stream->told_ != &session) continue;
    stream->told_ = nullptr;
    stream->told_end_ = false;
    Review(*stream);
  }
  pump_timer_.Soon();
}

SourceSession::SourceSession(StreamSource& source) : Channel(source.core()), source_(source) {}

std::string SourceSession::Terms() {
  return Encode(kStreamTerms, source_->name_, uint64_t{source_->options_.chunk_bytes});
}

Status SourceSession::OnAccepted(std::string_view peer_terms) {
  if (peer_terms == Encode(kStreamTerms)) return {};
  return {Code::kRefused, "that service is not a stream receiver; check the service name"};
}

void SourceSession::OnChannelReady() {
  if (source_->stopped()) return Close(kSourceGone);
  source_->sessions_.push_back(this);
  source_->outage_ = {{Code::kUnavailable, "its lanes were being rebuilt"}};
  source_->pump_timer_.Soon();
}

void SourceSession::OnChannelKeys() { source_->pump_timer_.Soon(); }

void SourceSession::Introduce(const OutStream& stream) {
  if (!introduced_.insert(stream.number_).second) return;
  Tell(StreamRecord::kOpen, stream.number_, static_cast<uint8_t>(stream.chunks_taken_ > 0),
       stream.name_);
}

bool SourceSession::Offer(OutChunk& chunk, uint64_t oldest_chunk) {
  const auto key = Share(*chunk.buffer, chunk.buffer->Part(0, chunk.bytes), Rights::kRead);
  if (!key) return false;
  offered_.insert(chunk.number);
  chunk.stream->started_ = true;
  Introduce(*chunk.stream);
  Tell(StreamRecord::kOffer, chunk.stream->number_, chunk.number, oldest_chunk, chunk.offset,
       static_cast<uint32_t>(chunk.bytes), chunk.checksum, key->address, key->key);
  return true;
}

bool SourceSession::OnRecord(uint8_t kind, std::string_view body) {
  uint64_t number = 0;
  if (kind == static_cast<uint8_t>(StreamRecord::kTaken)) {
    if (!Decode(body, number) || offered_.erase(number) == 0) return false;
    was_useful_ = true;
    OutChunk& chunk = source_->chunks_.at(number);
    chunk.buffer->Release(lane());
    sent_bytes += chunk.bytes;
    source_->OnTaken(chunk);
    return true;
  }
  if (kind == static_cast<uint8_t>(StreamRecord::kAccepted)) {
    if (!Decode(body, number)) return false;
    const auto found = source_->streams_.find(number);
    if (found != source_->streams_.end()) found->second->accepted_ = true;
    return true;
  }
  Code code{};
  std::string_view reason;
  if (kind != static_cast<uint8_t>(StreamRecord::kResult) || !Decode(body, number, code, reason) ||
      code > Code::kStale || source_->sessions_.empty()) {
    return false;
  }
  const auto found = source_->streams_.find(number);
  if (code == Code::kOk && found != source_->streams_.end() && !found->second->closing_)
    return false;
  was_useful_ = true;
  source_->OnResult(number, {code, Printable(reason, kMaxStreamReasonBytes)});
  return true;
}

void SourceSession::OnEnded(const Status& /*reason*/) { source_->OnSessionEnded(*this); }

}  // namespace fenceline::internal
