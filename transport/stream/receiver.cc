#include "transport/stream/receiver.h"

#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

// After this many bad copies of one chunk, another lane gets to try.
constexpr uint32_t kPullsOfOneOffer = 3;

Status ReceiverDestroyed() {
  return {Code::kCancelled, "the receiver or its engine was destroyed"};
}

// The same, to its source.
Status ReceiverEnded() { return {Code::kStale, "the receiver has ended; send it again"}; }

}  // namespace

Inflow::Inflow(StreamReceiver& receiver, uint64_t name, size_t chunk_bytes)
    : receiver_(receiver),
      name_(name),
      chunk_bytes_(chunk_bytes),
      pump_timer_(receiver.core().timers(), [this] { Pump(); }),
      absence_timer_(receiver.core().timers(),
                     [this] {
                       End({Code::kTimeout, "the source has been gone for " +
                                                FormatDuration(receiver_.options().timeout)});
                     }),
      spill_file_(std::make_shared<SpillFile>(receiver.options().spill_folder,
                                              receiver.options().max_spill_bytes)),
      full_timer_(receiver.core().timers(), [this] { OnSpillFileFull(true); }) {
  absence_timer_.Set(Later(receiver.core().now(), receiver.options().timeout));
}

Status Inflow::Join(ReceiverSession& session) {
  if (pool_ == nullptr) {
    const size_t bytes = receiver_.options().chunks * chunk_bytes_;
    const size_t limit = receiver_.options().max_pool_bytes;
    if (bytes > limit - receiver_.pool_bytes) {
      return Failure(
          bytes > limit ? Code::kRefused : Code::kUnavailable,
          "the receiver needs {} for this source, beyond its max_pool_bytes; raise that, "
          "or use smaller chunks",
          FormatSize(bytes));
    }
    const auto pool =
        BufferPool::Create(receiver_.core(), receiver_.options().chunks, chunk_bytes_);
    if (!pool.ok()) return pool.status();
    pool_ = *pool;
    receiver_.pool_bytes += bytes;
  }
  sessions_.push_back(&session);
  absence_timer_.Cancel();
  return {};
}

void Inflow::Leave(ReceiverSession& session) {
  std::erase(sessions_, &session);
  offers_.remove_if([&](const Offer& offer) { return offer.session == &session; });
  if (sessions_.empty() && !ended_) {
    absence_timer_.Set(Later(receiver_.core().now(), receiver_.options().timeout));
  }
}

// A stream that is whole needs its source no more.
void Inflow::End(const Status& reason) {
  if (std::exchange(ended_, true)) return;
  const std::shared_ptr<Inflow> self = shared_from_this();
  pump_timer_.Cancel();
  absence_timer_.Cancel();
  full_timer_.Cancel();
  while (!sessions_.empty()) sessions_.back()->Close();
  for (const auto& entry : std::exchange(streams_, {})) {
    entry.second->Detach();
    if (!entry.second->whole()) entry.second->Fail(reason);
  }
  if (std::exchange(pool_, nullptr) != nullptr)
    receiver_.pool_bytes -= receiver_.options().chunks * chunk_bytes_;
  receiver_.Forget(name_);
}

bool Inflow::OnOpen(ReceiverSession& session, std::string_view body) {
  uint64_t number = 0;
  uint8_t has_begun = 0;
  std::string_view name;
  if (!Decode(body, number, has_begun, name) || name.size() > stream::kMaxNameBytes) return false;
  if (number < oldest_stream_) return true;
  std::shared_ptr<InStream>& stream = streams_[number];
  if (stream == nullptr) {
    stream = std::make_shared<InStream>(receiver_.shared_from_this(), *this, number);
    if (receiver_.leaving()) {
      stream->Fail(ReceiverEnded());
    } else if (has_begun == 0) {
      receiver_.Announce(stream, name);
    } else {
      // As if it had ended with a chunk that we lack.
      stream->OnEnd(1, 0, {});
    }
  } else if (const std::optional<Status>& result = stream->result()) {
    session.Tell(StreamRecord::kResult, number, result->code(),
                 result->message().substr(0, kMaxStreamReasonBytes));
  }
  return true;
}

bool Inflow::OnOffer(ReceiverSession& session, std::string_view body) {
  Offer offer{.session = &session, .key = {}};
  uint64_t oldest = 0;
  if (!Decode(body, offer.stream, offer.chunk, oldest, offer.offset, offer.bytes, offer.checksum,
              offer.key.address, offer.key.key) ||
      offer.bytes == 0 || offer.bytes > chunk_bytes_ ||
      offer.offset > stream::kMaxStreamBytes - offer.bytes ||
      offers_.size() >= 2 * stream::kMaxChunks) {
    return false;
  }
  oldest_chunk_ = std::max(oldest_chunk_, oldest);
  pulled_.erase(pulled_.begin(), pulled_.lower_bound(oldest_chunk_));
  offers_.push_back(offer);
  PumpSoon();
  return true;
}

bool Inflow::OnEnd(std::string_view body) {
  uint64_t number = 0;
  uint64_t chunks = 0;
  uint64_t size = 0;
  Code code{};
  std::string_view reason;
  if (!Decode(body, number, chunks, size, code, reason) || code > Code::kStale ||
      size > stream::kMaxStreamBytes)
    return false;
  const auto found = streams_.find(number);
  if (found != streams_.end())
    found->second->OnEnd(chunks, size, {code, Printable(reason, kMaxStreamReasonBytes)});
  return true;
}

bool Inflow::OnForget(std::string_view body) {
  uint64_t oldest = 0;
  if (!Decode(body, oldest)) return false;
  oldest_stream_ = std::max(oldest_stream_, oldest);
  while (!streams_.empty() && streams_.begin()->first < oldest_stream_) {
    const auto entry = streams_.extract(streams_.begin());
    entry.mapped()->Detach();
    entry.mapped()->Fail({Code::kStale, "the source has given the stream up"});
  }
  PumpSoon();
  return true;
}

// Null if its chunk is of no use, now or later.
InStream* Inflow::Wanting(const Offer& offer) {
  const auto found = streams_.find(offer.stream);
  if (found == streams_.end() || found->second->result()) return nullptr;
  if (offer.chunk >= oldest_chunk_ && !pulled_.contains(offer.chunk)) return found->second.get();
  ++receiver_.core().counters().stream_chunks_repeated;
  return nullptr;
}

void Inflow::PumpSoon() {
  if (!ended_ && !offers_.empty() && !pump_timer_.pending())
    pump_timer_.Set(receiver_.core().now());
}

void Inflow::Pump() {
  const auto is_for_sink = [&](const Offer& offer) {
    const auto found = streams_.find(offer.stream);
    return found != streams_.end() && found->second->wants_chunks() && !found->second->has_reader();
  };
  if (pool_->available() == 0 && std::ranges::any_of(offers_, is_for_sink)) Unblock();
  for (auto next = offers_.begin(); next != offers_.end();) {
    const InStream* stream = Wanting(*next);
    if (stream != nullptr && (!stream->wants_chunks() || pool_->available() == 0)) {
      ++next;
      continue;
    }
    const Offer offer = *next;
    next = offers_.erase(next);
    if (stream == nullptr) {
      offer.session->Tell(StreamRecord::kTaken, offer.chunk);
      continue;
    }
    full_timer_.Cancel();
    offer.session->Pull(offer, pool_->Take());
    if (!offer.session->live()) next = offers_.begin();
  }
}

void Inflow::OnPulled(const Offer& offer, BufferPool::Buffer buffer) {
  if (InStream* stream = Wanting(offer)) {
    pulled_.insert(offer.chunk);
    ++receiver_.core().counters().stream_chunks_pulled;
    receiver_.core().counters().stream_received_bytes += offer.bytes;
    stream->OnChunk(offer.offset, offer.bytes, std::move(buffer));
  }
  offer.session->Tell(StreamRecord::kTaken, offer.chunk);
  PumpSoon();
}

// The source is told, as it confirms no result while an older stream of its own lacks one.
void Inflow::GiveUpOpenStreams() {
  std::erase_if(streams_, [&](const auto& entry) {
    InStream& stream = *entry.second;
    if (stream.result() || (stream.whole() && !stream.has_reader())) return false;
    TellResult(entry.first, ReceiverEnded());
    stream.Detach();
    if (!stream.whole()) stream.Fail(ReceiverDestroyed());
    return true;
  });
}

Linger::Owed Inflow::Owed() const {
  using enum Linger::Owed;
  const auto may_succeed = [](const auto& entry) {
    return entry.second->result().value_or(Status()).ok();
  };
  if (std::ranges::any_of(streams_, may_succeed))
    return sessions_.empty() ? kToAbsentPeer : kSuccess;
  return sessions_.empty() || streams_.empty() ? kNothing : kFailure;
}

// On every lane, as the source waits on only one of them.
void Inflow::TellResult(uint64_t stream, const Status& result) {
  for (ReceiverSession* session : sessions_) {
    session->Tell(StreamRecord::kResult, stream, result.code(),
                  result.message().substr(0, kMaxStreamReasonBytes));
  }
  PumpSoon();
}

void Inflow::Unblock() {
  if (pool_->available() > 0 || offers_.empty()) return;
  for (const auto& entry : streams_) entry.second->Spill();
  pool_->available() > 0 ? PumpSoon() : OnSpillFileFull(false);
}

void Inflow::OnRead() {
  full_timer_.Cancel();
  PumpSoon();
}

// Nothing is pulled now, which pushes back on the writers. If that cannot end, or has gone on for
// too long, the stream that holds the most gives way.
void Inflow::OnSpillFileFull(bool has_waited) {
  std::set<const InStream*> offered;
  for (const Offer& offer : offers_) {
    const auto found = streams_.find(offer.stream);
    if (found != streams_.end() && found->second->wants_chunks())
      offered.insert(found->second.get());
  }
  InStream* largest = nullptr;
  size_t buffers = 0;
  bool may_end = false;
  for (const auto& [number, stream] : streams_) {
    const std::optional<WaitingRoom>& room = stream->waiting();
    if (!room || room->bytes() == 0) continue;
    buffers += room->buffers();
    // One that needs no more chunks may be closed, and is then read across its holes.
    may_end = may_end || room->has_next_byte() || !offered.contains(stream.get());
    if (largest == nullptr || room->bytes() > largest->waiting()->bytes()) largest = stream.get();
  }
  // Otherwise a buffer is being pulled into, or is with a sink.
  if (largest == nullptr || offered.empty() || buffers < pool_->count()) return;
  if (has_waited || !may_end) {
    largest->Fail(Failure(
        Code::kUnavailable,
        "what waits for this stream's reader has filled max_spill_bytes, {}, and holds up the "
        "rest; raise that, write more in order, or take the stream with SaveTo() or Consume()",
        FormatSize(receiver_.options().max_spill_bytes)));
  } else if (!full_timer_.pending()) {
    // Before the source's own timeout, which could not name the cause.
    full_timer_.Set(Later(receiver_.core().now(), receiver_.options().timeout / 2));
  }
}

ReceiverSession::ReceiverSession(std::shared_ptr<StreamReceiver> receiver)
    : Channel(receiver->core()), receiver_(std::move(receiver)) {}

Result<std::string> ReceiverSession::Open(Lane& lane, std::string_view peer_terms) {
  std::string_view protocol;
  uint64_t name = 0;
  uint64_t chunk_bytes = 0;
  if (!Decode(peer_terms, protocol, name, chunk_bytes) || protocol != kStreamTerms) {
    return Status(Code::kRefused, "that service is a stream receiver; check the service name");
  }
  const Result<std::shared_ptr<Inflow>> inflow = receiver_->InflowFor(name, chunk_bytes);
  Status status = inflow.ok() ? OpenChannel(lane, 1024) : inflow.status();
  if (status.ok()) status = (*inflow)->Join(*this);
  if (!status.ok()) return status;
  inflow_ = *inflow;
  return Encode(kStreamTerms);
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

void ReceiverSession::Pull(const Inflow::Offer& offer, BufferPool::Buffer buffer) {
  if (free_reads_.empty()) free_reads_.push_back(&reads_.emplace_back());
  Read& read = *free_reads_.back();
  free_reads_.pop_back();
  read.offer = offer;
  read.buffer = std::move(buffer);
  read.segment = read.buffer.Part(0, offer.bytes);
  read.work = {
      .opcode = Opcode::kRead, .link = {}, .local = {&read.segment, 1}, .remote = offer.key};
  Post(read);
}

void ReceiverSession::Post(Read& read) {
  Start(read);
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
  free_reads_.push_back(&read);
  inflow_->OnPulled(read.offer, std::move(read.buffer));
}

void ReceiverSession::OnEnded(const Status& /*reason*/) {
  if (inflow_ == nullptr) return;
  inflow_->Leave(*this);
  if (lane().peers_last_word() == kSourceGone)
    inflow_->End({Code::kCancelled, "the source has ended"});
}

void ReceiverSession::OnSafe() {
  for (Read& read : reads_) read.buffer = {};
  if (inflow_ != nullptr) inflow_->PumpSoon();
}

StreamReceiver::StreamReceiver(std::shared_ptr<Loop> loop, stream::ReceiverOptions options)
    : Task(tasks_),
      loop_(std::move(loop)),
      options_(std::move(options)),
      linger_(*loop_, [this] { return Owed(); }, [this] { Stop(); }) {}

Status StreamReceiver::Start(OnStream& on_stream) {
  if (loop_->closed()) return EngineClosed();
  constexpr uint32_t kMaxWorkers = 256;
  if (options_.chunks == 0 || options_.chunks > stream::kMaxChunks ||
      options_.io_threads > kMaxWorkers) {
    return Failure(Code::kInvalidArgument, "give 1 to {} chunks, and at most {} io_threads",
                   stream::kMaxChunks, kMaxWorkers);
  }
  Status status = Channel::CheckDevice(core().limits(), "streaming");
  if (status.ok()) status = core().AddService(options_.service, *this);
  if (!status.ok()) return status;
  if (options_.io_threads > 0 && !loop_->host().has_virtual_time()) {
    threads_ = std::make_unique<Workers>(options_.io_threads, "fenceline-io");
  }
  on_stream_ = std::move(on_stream);
  loop_->tenants().PushBack(*this);
  return {};
}

void StreamReceiver::BeginLeaving() {
  leaving_ = true;
  loop_->Tick();
  for (const auto& entry : inflows_) entry.second->GiveUpOpenStreams();
}

// An application may leave as soon as it has its stream, and the source must still hear of that.
void StreamReceiver::Shutdown() {
  if (linger_.started()) return;
  loop_->tenants().Remove(*this);
  BeginLeaving();
  linger_.Start();
}

Linger::Owed StreamReceiver::Owed() const {
  Linger::Owed most = Linger::Owed::kNothing;
  for (const auto& entry : inflows_) most = std::max(most, entry.second->Owed());
  return most;
}

void StreamReceiver::Stop() {
  core().RemoveService(options_.service);
  while (!inflows_.empty()) inflows_.begin()->second->End(ReceiverDestroyed());
}

void StreamReceiver::End() {
  // The sinks are waited for in any case, so their time does not count against the source's.
  BeginLeaving();
  loop_->Finish(tasks_, kNever, [&] { return unfinished_sinks == 0; });
  Shutdown();
  loop_->Finish(tasks_, kNever, [&] { return linger_.stopped(); });
  // Jobs for the loop are done below, and those for threads by their destructor.
  for (bool more = true; more; more = unfinished_sinks > 0) {
    loop_->Finish(tasks_, kNever, [] { return true; });
    OnStream on_stream = std::move(on_stream_);
    std::unique_ptr<Workers> threads = std::move(threads_);
    const Loop::Unlock unlock(*loop_);
    on_stream = nullptr;
    threads = nullptr;
  }
}

Result<std::shared_ptr<Inflow>> StreamReceiver::InflowFor(uint64_t name, size_t chunk_bytes) {
  const Limits& limits = core().limits();
  const size_t most =
      std::min({stream::kMaxChunkBytes, limits.max_transfer_bytes, limits.max_grant_bytes});
  const auto found = inflows_.find(name);
  if (found != inflows_.end() && found->second->chunk_bytes() == chunk_bytes) return found->second;
  if (found != inflows_.end() || chunk_bytes == 0 || chunk_bytes > most) {
    return Failure(Code::kRefused, "the receiver takes chunks of up to {}; lower chunk_bytes",
                   FormatSize(most));
  }
  return inflows_[name] = std::make_shared<Inflow>(*this, name, chunk_bytes);
}

std::shared_ptr<LaneUser> StreamReceiver::NewLaneUser() {
  return std::make_shared<ReceiverSession>(shared_from_this());
}

void StreamReceiver::Announce(const std::shared_ptr<InStream>& stream, std::string_view name) {
  stream::Incoming incoming;
  incoming.stream_ = stream;
  incoming.name_ = name;
  jobs_.emplace_back([on_stream = on_stream_, incoming = std::move(incoming)]() mutable {
    (*on_stream)(std::move(incoming));
  });
  core().tasks().Push(*this);
}

void StreamReceiver::RunIo(Callback<void()> job) {
  if (threads_ != nullptr) {
    threads_->Run(std::move(job));
    return;
  }
  jobs_.push_back(std::move(job));
  core().tasks().Push(*this);
}

// One at a time, so that a callback which destroys the receiver finds the rest queued.
void StreamReceiver::Run(Loop& loop) {
  const std::shared_ptr<StreamReceiver> self = shared_from_this();
  Callback<void()> job = std::move(jobs_.front());
  jobs_.pop_front();
  if (!jobs_.empty()) core().tasks().Push(*this);
  loop.CallUser(tasks_, [&] { std::exchange(job, {})(); });
}

}  // namespace fenceline::internal
