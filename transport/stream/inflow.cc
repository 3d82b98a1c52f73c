// One source's streams and offers, and which chunk is pulled next.
#include <algorithm>
#include <set>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/stream/receiver.h"

namespace fenceline::internal {
namespace {

// ReceiverDestroyed(), as its source is told.
Status ReceiverEnded() { return {Code::kStale, "the receiver has ended; send it again"}; }

}  // namespace

Inflow::Inflow(StreamReceiver& receiver, uint64_t name, size_t chunk_bytes)
    : Counted(receiver.core()),
      receiver_(receiver),
      name_(name),
      chunk_bytes_(chunk_bytes),
      pump_timer_(receiver.core().timers(), [this] { Pump(); }),
      absence_timer_(receiver.core().timers(),
                     [this] {
                       // A busy application opens no lane, and has done nothing wrong.
                       const TimePoint due =
                           Later(core().LastHeldUp(source_).value_or(TimePoint::min()),
                                 receiver_.options().timeout);
                       if (due > core().now()) return absence_timer_.Set(due);
                       End({Code::kTimeout, "the source has been gone for " +
                                                RoundDuration(receiver_.options().timeout)});
                     }),
      spill_file_(std::make_shared<SpillFile>(receiver.options().spill_folder,
                                              receiver.options().max_spill_bytes)),
      full_timer_(receiver.core().timers(), [this] { OnSpillFileFull(true); }) {
  absence_timer_.Set(receiver.core().After(receiver.options().timeout));
}

Status Inflow::Join(ReceiverSession& session) {
  const size_t bytes = receiver_.options().chunks * chunk_bytes_;
  if (const size_t limit = receiver_.options().max_pool_bytes;
      !pool_ && bytes > limit - receiver_.pool_bytes) {
    return Failure(bytes > limit ? Code::kRefused : Code::kUnavailable,
                   "the receiver needs {} for this source, beyond its max_pool_bytes; raise that, "
                   "or use smaller chunks",
                   FormatSize(bytes));
  }
  if (!pool_ || !pool_->region().status().ok()) {
    const auto pool = BufferPool::Create(core(), receiver_.options().chunks, chunk_bytes_);
    if (!pool.ok()) return pool.status();
    if (!std::exchange(pool_, *pool)) receiver_.pool_bytes += bytes;
  }
  session.lane().Await(pool_->region());
  sessions_.push_back(&session);
  source_ = session.lane().peer_incarnation();
  absence_timer_.Cancel();
  return {};
}

void Inflow::Leave(ReceiverSession& session) {
  std::erase(sessions_, &session);
  offers_.remove_if([&](const Offer& offer) { return offer.session == &session; });
  if (sessions_.empty() && !ended_) {
    absence_timer_.Set(core().After(receiver_.options().timeout));
  }
}

// A stream that is whole needs its source no more.
void Inflow::End(const Status& reason) {
  if (std::exchange(ended_, true)) return;
  pump_timer_.Cancel();
  absence_timer_.Cancel();
  full_timer_.Cancel();
  offers_.clear();
  for (ReceiverSession* session : std::exchange(sessions_, {})) session->Close();
  for (const auto& entry : std::exchange(streams_, {})) {
    entry.second->Detach();
    if (!entry.second->whole()) entry.second->Fail(reason);
  }
  if (std::exchange(pool_, nullptr))
    receiver_.pool_bytes -= receiver_.options().chunks * chunk_bytes_;
  if (std::exchange(reserve_, {}).exists())
    receiver_.pool_bytes -= receiver_.options().chunks * chunk_bytes_;
  receiver_.Forget(name_);
}

bool Inflow::OnOpen(ReceiverSession& session, std::string_view body) {
  uint64_t number = 0;
  uint8_t has_begun = 0;
  std::string_view name;
  if (!Decode(body, number, has_begun, name) || name.size() > stream::kMaxNameBytes) return false;
  if (number < oldest_stream_) return true;
  Shared<InStream>& stream = streams_[number];
  if (!stream) {
    stream = New<InStream>(receiver_, *this, number, name);
    if (receiver_.leaving()) {
      stream->Fail(ReceiverEnded());
    } else if (has_begun == 0) {
      stream->Announce();
    } else {
      // As if it had ended with a chunk that we lack.
      stream->OnEnd(1, 0, {});
    }
  } else if (const std::optional<Status>& result = stream->result()) {
    session.Tell(StreamRecord::kResult, number, result->code(),
                 result->message().substr(0, kMaxStreamReasonBytes));
  } else if (stream->wants_chunks()) {
    session.Tell(StreamRecord::kAccepted, number);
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
  pulled_.RaiseFloor(oldest);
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
  if (pulled_.IsNew(offer.chunk)) return found->second.get();
  ++core().counters().stream_chunks_repeated;
  return nullptr;
}

void Inflow::PumpSoon() {
  if (!offers_.empty()) pump_timer_.Soon();
}

void Inflow::Pump() {
  const auto is_for_sink = [&](const Offer& offer) {
    const auto found = streams_.find(offer.stream);
    return found != streams_.end() && found->second->wants_chunks() && !found->second->has_reader();
  };
  if (pool_->available() == 0 && std::ranges::any_of(offers_, is_for_sink)) Unblock();
  const bool sinks_have_some =
      pool_->available() == 0 && streams_.size() > 1 &&
      std::ranges::any_of(streams_, [](const auto& entry) { return entry.second->is_writing(); });
  for (auto next = offers_.begin(); next != offers_.end();) {
    InStream* stream = Wanting(*next);
    Buffer buffer = stream != nullptr ? BufferFor(*stream, sinks_have_some) : nullptr;
    if (stream != nullptr && !buffer) {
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
    ++stream->pulls;
    offer.session->Pull(offer, std::move(buffer));
  }
}

// Readers' chunks can move to the spill file. A sink's stay for as long as it likes.
Buffer Inflow::BufferFor(const InStream& stream, bool sinks_have_some) {
  if (!stream.wants_chunks()) return nullptr;
  if (pool_->available() > 0) return pool_->Take();
  if (!sinks_have_some || stream.has_buffers()) return nullptr;
  const size_t bytes = pool_->count() * chunk_bytes_;
  const bool existed = reserve_.exists();
  if (!existed && bytes > receiver_.options().max_pool_bytes - receiver_.pool_bytes) return nullptr;
  const bool has_buffer = reserve_.HasBuffer(receiver_, *pool_);
  if (!existed && reserve_.exists()) receiver_.pool_bytes += bytes;
  return has_buffer ? reserve_.Take() : nullptr;
}

void Inflow::OnPullEnded(const Offer& offer) {
  const auto found = streams_.find(offer.stream);
  if (found != streams_.end() && found->second->pulls > 0) --found->second->pulls;
}

void Inflow::OnPulled(const Offer& offer, Buffer buffer) {
  OnPullEnded(offer);
  if (InStream* stream = Wanting(offer)) {
    pulled_.Add(offer.chunk);
    ++core().counters().stream_chunks_pulled;
    core().counters().stream_received_bytes += offer.bytes;
    offer.session->received_bytes += offer.bytes;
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

StreamEnd::Owed Inflow::owed() const {
  using enum StreamEnd::Owed;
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

void Inflow::TellAccepted(uint64_t stream) {
  for (ReceiverSession* session : sessions_) session->Tell(StreamRecord::kAccepted, stream);
  PumpSoon();
}

void Inflow::Unblock() {
  if (pool_->available() > 0 || offers_.empty()) return;
  for (const auto& entry : streams_) {
    const bool had_buffers = entry.second->has_buffers();
    entry.second->Spill();
    // It may have one of the reserve now.
    if (had_buffers && !entry.second->has_buffers()) PumpSoon();
  }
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
    full_timer_.Set(core().After(receiver_.options().timeout / 2));
  }
}

}  // namespace fenceline::internal
