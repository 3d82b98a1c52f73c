#include "transport/stream/source.h"

#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

Status SourceDestroyed() { return {Code::kCancelled, "the source or its engine was destroyed"}; }

}  // namespace

StreamSource::StreamSource(std::shared_ptr<Loop> loop, std::string_view address,
                           stream::SourceOptions options)
    : loop_(std::move(loop)),
      address_(Trim(address)),
      options_(std::move(options)),
      problem_(Code::kUnavailable, "the receiver has not answered"),
      pump_timer_(core().timers(), [this] { Pump(); }),
      seal_timer_(core().timers(), [this] { SealAll(); }),
      linger_(*loop_, [this] { return Owed(); }, [this] { Stop(); }) {}

Status StreamSource::Start() {
  if (loop_->closed()) return EngineClosed();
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
  name_ = core().random().Next();
  loop_->Tick();
  LaneKeeper::Owner& owner = *this;
  while (keepers_.size() < options_.lanes)
    keepers_.emplace_back(core(), address_, options_.service, owner);
  loop_->tenants().PushBack(*this);
  return {};
}

Result<std::shared_ptr<OutStream>> StreamSource::Open(std::string_view name) {
  if (linger_.started() || loop_->inherited()) return StreamClosed();
  if (name.size() > stream::kMaxNameBytes) {
    return Failure(Code::kInvalidArgument, "the name has {} bytes; give at most {}", name.size(),
                   stream::kMaxNameBytes);
  }
  if (streams_.size() >= stream::kMaxOpenStreams) {
    return Failure(Code::kBusy, "{} streams are open, the limit; close some first",
                   streams_.size());
  }
  const auto stream = std::make_shared<OutStream>(shared_from_this(), ++last_stream_, name);
  streams_[last_stream_] = stream;
  Review(*stream);
  return stream;
}

void StreamSource::Shutdown() {
  if (linger_.started()) return;
  loop_->tenants().Remove(*this);
  loop_->Tick();
  for (const auto& entry : streams_) {
    if (!entry.second->closing_) entry.second->Finish(SourceDestroyed());
  }
  linger_.Start();
}

Linger::Owed StreamSource::Owed() const {
  using enum Linger::Owed;
  if (std::ranges::any_of(streams_, [](const auto& entry) { return !entry.second->result_; }))
    return sessions_.empty() ? kToAbsentPeer : kSuccess;
  return sessions_.empty() || streams_.empty() ? kNothing : kFailure;
}

void StreamSource::Stop() {
  keepers_.clear();
  pump_timer_.Cancel();
  seal_timer_.Cancel();
  for (const auto& entry : std::exchange(streams_, {})) entry.second->Finish(SourceDestroyed());
  while (!sessions_.empty()) sessions_.back()->Close(kSourceGone);
  while (OutChunk* chunk = to_offer_.PopFront()) MaybeFree(*chunk);
  pool_ = nullptr;
}

void StreamSource::End() {
  Shutdown();
  loop_->Finish(tasks_, kNever, [&] { return linger_.stopped(); });
}

std::shared_ptr<LaneUser> StreamSource::NewLaneUser() {
  return std::make_shared<SourceSession>(shared_from_this());
}

void StreamSource::OnNoLane(const Status& reason) {
  problem_ = reason;
  PumpSoon();
}

Status StreamSource::Timeout() const {
  return Failure(
      Code::kTimeout, "{}: nothing moved for {}: {}", address_, FormatDuration(options_.timeout),
      sessions_.empty() ? problem_.message() : "the receiver is not taking or finishing it");
}

OutChunk& StreamSource::NewChunk(OutStream& stream, uint64_t offset) {
  OutChunk& chunk = chunks_[++last_chunk_];
  chunk.number = last_chunk_;
  chunk.stream = stream.shared_from_this();
  chunk.buffer = pool_->Take();
  chunk.offset = offset;
  ++stream.chunks_made_;
  // So that a reader need not wait for a slow writer to fill it.
  if (!seal_timer_.pending())
    seal_timer_.Set(Later(loop_->Tick(), core().settings().drain_timeout / 10));
  return chunk;
}

void StreamSource::SealAll() {
  std::vector<std::shared_ptr<OutStream>> open;
  for (const auto& [number, chunk] : chunks_) {
    if (chunk.stream->open_ == &chunk) open.push_back(chunk.stream);
  }
  for (const std::shared_ptr<OutStream>& stream : open) stream->Seal();
}

void StreamSource::Complete(OutChunk& chunk) {
  if (chunk.stream->result_) {
    MaybeFree(chunk);
    return;
  }
  chunk.checksum = ChunkChecksum(chunk.number, {chunk.buffer.data(), chunk.bytes});
  to_offer_.PushBack(chunk);
  PumpSoon();
}

void StreamSource::MaybeFree(OutChunk& chunk) {
  if (chunk.lanes == 0 && !chunk.linked()) chunks_.erase(uint64_t{chunk.number});
}

void StreamSource::Review(const OutStream& stream) {
  to_review_.insert(stream.number_);
  PumpSoon();
}

void StreamSource::PumpSoon() {
  if (!linger_.stopped() && !pump_timer_.pending()) pump_timer_.Set(core().now());
}

void StreamSource::Pump() {
  if (sessions_.empty() && problem_.code() == Code::kRefused) {
    for (const auto& entry : streams_) entry.second->Finish(problem_);
  }
  for (OutChunk* next = to_offer_.front(); next != nullptr;) {
    OutChunk& chunk = *std::exchange(next, to_offer_.Next(*next));
    if (!chunk.stream->result_ && !chunk.taken) continue;
    to_offer_.Remove(chunk);
    MaybeFree(chunk);
  }
  while (!sessions_.empty() && !to_offer_.empty()) {
    SourceSession& session = **std::ranges::min_element(sessions_, {}, &SourceSession::load);
    session.Offer(*to_offer_.PopFront(), chunks_.begin()->first);
  }
  if (sessions_.empty()) return;
  for (const uint64_t number : std::exchange(to_review_, {})) {
    const auto found = streams_.find(number);
    if (found != streams_.end()) Announce(*found->second, *sessions_.front());
  }
}

void StreamSource::Announce(OutStream& stream, SourceSession& session) const {
  if (stream.told_end_) return;
  session.Introduce(stream);
  stream.told_ = &session;
  const bool whole =
      stream.closing_ && stream.writers_ == 0 && stream.chunks_taken_ == stream.chunks_made_;
  if (!whole && !stream.result_) return;
  stream.told_end_ = true;
  const Status status = stream.result_.value_or(Status());
  session.Tell(StreamRecord::kEnd, stream.number_, stream.chunks_made_, stream.size_, status.code(),
               status.message().substr(0, kMaxStreamReasonBytes));
}

void StreamSource::OnTaken(OutChunk& chunk) {
  last_progress_ = core().now();
  if (!std::exchange(chunk.taken, true)) {
    ++chunk.stream->chunks_taken_;
    core().counters().stream_sent_bytes += chunk.bytes;
  }
  if (chunk.stream->closing_) Review(*chunk.stream);
  --chunk.lanes;
  MaybeFree(chunk);
}

void StreamSource::OnResult(uint64_t number, const Status& result) {
  const auto entry = streams_.extract(number);
  if (!entry) return;
  last_progress_ = core().now();
  entry.mapped()->Finish(result);
  for (SourceSession* session : sessions_) session->Forget(number);
  if (streams_.empty() || streams_.begin()->first > number) {
    sessions_.front()->Tell(StreamRecord::kForget,
                            streams_.empty() ? last_stream_ + 1 : streams_.begin()->first);
  }
}

// Its chunks are offered again at once. They do not change, so the old lane may go on reading them.
void StreamSource::OnSessionEnded(SourceSession& session, const std::set<uint64_t>& offered) {
  std::erase(sessions_, &session);
  for (const uint64_t number : offered) {
    if (!linger_.stopped()) to_offer_.PushBack(chunks_.at(number));
  }
  for (const auto& [number, stream] : streams_) {
    if (stream->told_ != &session) continue;
    stream->told_ = nullptr;
    stream->told_end_ = false;
    Review(*stream);
  }
  PumpSoon();
}

SourceSession::SourceSession(std::shared_ptr<StreamSource> source)
    : Channel(source->core()), source_(std::move(source)) {}

Result<std::string> SourceSession::Open(Lane& lane, std::string_view /*peer_terms*/) {
  if (Status status = OpenChannel(lane, 1024); !status.ok()) return status;
  return Encode(kStreamTerms, source_->name_, uint64_t{source_->options_.chunk_bytes});
}

Status SourceSession::OnAccepted(std::string_view peer_terms) {
  if (peer_terms == Encode(kStreamTerms)) return {};
  return {Code::kRefused, "that service is not a stream receiver; check the service name"};
}

void SourceSession::OnChannelReady() {
  if (source_->linger_.stopped()) {
    Close(kSourceGone);
    return;
  }
  source_->sessions_.push_back(this);
  source_->problem_ = {Code::kUnavailable, "its lanes were being rebuilt"};
  source_->PumpSoon();
}

void SourceSession::Introduce(const OutStream& stream) {
  if (!introduced_.insert(stream.number_).second) return;
  Tell(StreamRecord::kOpen, stream.number_, static_cast<uint8_t>(stream.chunks_taken_ > 0),
       stream.name_);
}

void SourceSession::Offer(OutChunk& chunk, uint64_t oldest_chunk) {
  offered_.insert(chunk.number);
  ++chunk.lanes;
  const Result<RemoteKey> key = lane().KeyTo(chunk.buffer.Part(0, chunk.bytes), Rights::kRead);
  if (!key.ok()) {
    Break(key.status());
    return;
  }
  Introduce(*chunk.stream);
  Tell(StreamRecord::kOffer, chunk.stream->number_, chunk.number, oldest_chunk, chunk.offset,
       static_cast<uint32_t>(chunk.bytes), chunk.checksum, key->address, key->key);
}

bool SourceSession::OnRecord(uint8_t kind, std::string_view body) {
  uint64_t number = 0;
  if (kind == static_cast<uint8_t>(StreamRecord::kTaken)) {
    if (!Decode(body, number) || offered_.erase(number) == 0) return false;
    source_->OnTaken(source_->chunks_.at(number));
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
  source_->OnResult(number, {code, Printable(reason, kMaxStreamReasonBytes)});
  return true;
}

void SourceSession::OnEnded(const Status& /*reason*/) { source_->OnSessionEnded(*this, offered_); }

void SourceSession::OnSafe() {
  for (const uint64_t number : offered_) {
    OutChunk& chunk = source_->chunks_.at(number);
    --chunk.lanes;
    // Unless another lane has it now, it waits in the queue, or is no longer wanted.
    source_->MaybeFree(chunk);
  }
}

}  // namespace fenceline::internal
