// The side of streaming that pulls.
#pragma once

#include <fenceline/stream.h>

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "transport/base/repeat_filter.h"
#include "transport/core/channel.h"
#include "transport/stream/linger.h"
#include "transport/stream/protocol.h"
#include "transport/stream/reserve.h"
#include "transport/stream/waiting_room.h"

namespace fenceline::internal {

class InStream;
class Inflow;
class ReceiverSession;
class StreamReceiver;

Status ReceiverDestroyed();

// A chunk for a sink to write, or with `size` the call of its finish.
struct SinkJob {
  Shared<InStream> stream;
  Buffer buffer = {};
  uint64_t offset = 0;
  size_t bytes = 0;
  std::optional<Result<uint64_t>> size = {};
};

class InStream : public Counted {
 public:
  // The kinds of its outputs.
  enum : uint8_t { kAnnouncement, kSinkJobs };

  InStream(StreamReceiver& receiver, Inflow& inflow, uint64_t number, std::string_view name);

  StreamReceiver& receiver() const { return *receiver_; }
  const std::string& name() const { return name_; }
  void Fail(const Status& reason);

  // With a sink. `consumer` is told when there are jobs. Any number may be under way.
  Status StartSinking(Consumer& consumer);
  bool has_jobs() const { return !jobs_.empty(); }
  std::optional<SinkJob> NextJob();
  void OnJobDone(SinkJob job, const Status& status);

  // With a reader. Call Read() only if CanRead().
  Status StartReading();
  bool CanRead();
  Result<size_t> Read(std::span<std::byte> into);

  // For its source's state.
  void Announce() { announcement_.Emit(); }
  bool wants_chunks() const { return answered_ && !result_; }
  const std::optional<Status>& result() const { return result_; }
  void OnChunk(uint64_t offset, size_t bytes, Buffer buffer);
  void OnEnd(uint64_t chunks, uint64_t size, const Status& status);
  // Its consumer has, or will get, every byte.
  bool whole() const { return answered_ && size_.has_value(); }
  bool has_reader() const { return waiting_.has_value(); }
  bool is_writing() const { return writes_ > 0; }
  bool has_buffers() const {
    return pulls > 0 || writes_ > 0 || (waiting_ && waiting_->buffers() > 0);
  }
  size_t pulls = 0;  // Under way.
  void Detach() { inflow_ = nullptr; }
  // Frees the chunks that wait for its reader.
  void Spill();
  const std::optional<WaitingRoom>& waiting() const { return waiting_; }

 private:
  Status Answer();
  void SetResult(const Status& result);
  void MaybeFinishSink();

  const Shared<StreamReceiver> receiver_;
  Inflow* inflow_;
  const uint64_t number_;
  const std::string name_;
  Output announcement_;
  bool answered_ = false;
  uint64_t chunks_ = 0;
  std::optional<uint64_t> size_;  // Known at the end.
  std::optional<Status> result_;

  enum class Sink : uint8_t { kNone, kWriting, kFinishing } sink_ = Sink::kNone;
  Output has_jobs_;
  std::list<SinkJob> jobs_;
  size_t writes_ = 0;
  std::optional<WaitingRoom> waiting_;
};

// One source, across its lanes.
class Inflow : public Counted {
 public:
  struct Offer {
    ReceiverSession* session = nullptr;
    uint64_t stream = 0;
    uint64_t chunk = 0;
    uint64_t offset = 0;
    uint32_t bytes = 0;
    uint64_t checksum = 0;
    RemoteKey key;
    uint32_t tries = 0;
  };

  Inflow(StreamReceiver& receiver, uint64_t name, size_t chunk_bytes);

  size_t chunk_bytes() const { return chunk_bytes_; }
  Status Join(ReceiverSession& session);
  void Leave(ReceiverSession& session);
  void End(const Status& reason);

  bool OnOpen(ReceiverSession& session, std::string_view body);
  bool OnOffer(ReceiverSession& session, std::string_view body);
  bool OnEnd(std::string_view body);
  bool OnForget(std::string_view body);
  // The bytes are checked.
  void OnPulled(const Offer& offer, Buffer buffer);
  void OnPullEnded(const Offer& offer);

  // The receiver is about to end. Only the streams that it owes a result stay.
  void GiveUpOpenStreams();
  // What its source has yet to hear of.
  StreamEnd::Owed owed() const;
  void TellResult(uint64_t stream, const Status& result);
  void TellAccepted(uint64_t stream);
  void PumpSoon();
  // For a reader that lacks its next byte, and for a sink: if chunks that came early fill the pool,
  // they move out.
  void Unblock();
  // A reader has made room.
  void OnRead();
  const std::shared_ptr<SpillFile>& spill_file() const { return spill_file_; }

 private:
  InStream* Wanting(const Offer& offer);
  void OnSpillFileFull(bool has_waited);
  void Pump();
  // Empty if the stream has to wait.
  Buffer BufferFor(const InStream& stream, bool sinks_have_some);

  StreamReceiver& receiver_;
  const uint64_t name_;
  const size_t chunk_bytes_;
  bool ended_ = false;
  Incarnation source_{};
  Shared<BufferPool> pool_;
  Reserve reserve_;
  std::vector<ReceiverSession*> sessions_;
  std::map<uint64_t, Shared<InStream>> streams_;
  uint64_t oldest_stream_ = 0;
  std::list<Offer> offers_;
  // A chunk is offered again if its lane broke, and must be handed over only once.
  RepeatFilter<> pulled_;
  Timer pump_timer_;
  Timer absence_timer_;
  const std::shared_ptr<SpillFile> spill_file_;
  Timer full_timer_;
};

class ReceiverSession final : public Channel {
 public:
  explicit ReceiverSession(StreamReceiver& receiver);

  void Pull(const Inflow::Offer& offer, Buffer buffer);

 private:
  struct Read : LaneOp {
    Inflow::Offer offer;
    Buffer buffer;
    Segment segment;
  };

  Status Open(std::string_view peer_terms) override;
  std::string Terms() override { return Encode(kStreamTerms); }
  bool OnRecord(uint8_t kind, std::string_view body) override;
  void OnDone(LaneOp& op) override;
  void OnEnded(const Status& reason) override;
  void OnFenced() override { inflow_->PumpSoon(); }
  void Post(Read& read);

  const Shared<StreamReceiver> receiver_;
  Shared<Inflow> inflow_;
  Pool<Read> reads_;
};

class StreamReceiver : public StreamEnd, private Service {
 public:
  StreamReceiver(Core& core, Consumer* consumer, stream::ReceiverOptions options)
      : StreamEnd(core, consumer), options_(std::move(options)) {}

  Status Start();
  // From now on it takes no more bytes, and only delivers results.
  void GiveUpOpenStreams() override;
  bool leaving() const { return leaving_; }
  const stream::ReceiverOptions& options() const { return options_; }

  Result<Inflow*> InflowFor(uint64_t name, size_t chunk_bytes);
  void Forget(uint64_t name) { inflows_.erase(name); }
  size_t pool_bytes = 0;

 private:
  Session& NewSession() override { return New<ReceiverSession>(*this); }
  Owed owed() const override;
  void OnStopped() override;
  void OnRegistered(const Region& region) override;

  const stream::ReceiverOptions options_;
  bool leaving_ = false;
  std::map<uint64_t, Shared<Inflow>> inflows_;
};

}  // namespace fenceline::internal
