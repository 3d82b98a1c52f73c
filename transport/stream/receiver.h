// The side of streaming that pulls. All of it is guarded by the loop's lock, but for Workers.
#pragma once

#include <fenceline/stream.h>

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "transport/channel/buffer_pool.h"
#include "transport/channel/channel.h"
#include "transport/runtime/loop.h"
#include "transport/base/workers.h"
#include "transport/stream/linger.h"
#include "transport/stream/protocol.h"
#include "transport/stream/waiting_room.h"

namespace fenceline::internal {

class Inflow;
class ReceiverSession;

class InStream : public std::enable_shared_from_this<InStream> {
 public:
  InStream(std::shared_ptr<StreamReceiver> receiver, Inflow& inflow, uint64_t number);

  Loop& loop() const;
  // Takes `sink` only if it succeeds.
  Status Consume(std::shared_ptr<const stream::Sink>& sink);
  Status StartReading();
  Result<size_t> Read(std::span<std::byte> into, Duration timeout);
  void Fail(const Status& reason);

  // For its source's state.
  bool wants_chunks() const { return answered_ && !result_; }
  const std::optional<Status>& result() const { return result_; }
  void OnChunk(uint64_t offset, size_t bytes, BufferPool::Buffer buffer);
  void OnEnd(uint64_t chunks, uint64_t size, const Status& status);
  // Its consumer has, or will get, every byte.
  bool whole() const { return answered_ && size_.has_value(); }
  bool has_reader() const { return waiting_.has_value(); }
  void Detach() { inflow_ = nullptr; }
  // Frees the chunks that wait for its reader.
  void Spill();
  const std::optional<WaitingRoom>& waiting() const { return waiting_; }

 private:
  Status Answer();
  void SetResult(const Status& result);
  void MaybeFinishSink();

  const std::shared_ptr<StreamReceiver> receiver_;
  Inflow* inflow_;
  const uint64_t number_;
  bool answered_ = false;
  uint64_t chunks_ = 0;
  std::optional<uint64_t> size_;  // Known at the end.
  std::optional<Status> result_;
  std::shared_ptr<const stream::Sink> sink_;  // Until it is told to finish.
  size_t writes_ = 0;
  std::optional<WaitingRoom> waiting_;
};

// One source, across its lanes.
class Inflow : public std::enable_shared_from_this<Inflow> {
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
  void OnPulled(const Offer& offer, BufferPool::Buffer buffer);

  // The receiver is about to end. Only the streams that it owes a result stay.
  void GiveUpOpenStreams();
  // What its source has yet to hear of.
  Linger::Owed Owed() const;
  void TellResult(uint64_t stream, const Status& result);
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

  StreamReceiver& receiver_;
  const uint64_t name_;
  const size_t chunk_bytes_;
  bool ended_ = false;
  std::shared_ptr<BufferPool> pool_;
  std::vector<ReceiverSession*> sessions_;
  std::map<uint64_t, std::shared_ptr<InStream>> streams_;
  uint64_t oldest_stream_ = 0;
  std::list<Offer> offers_;
  // A chunk is offered again if its lane broke, and must be handed over only once.
  std::set<uint64_t> pulled_;
  uint64_t oldest_chunk_ = 0;
  Timer pump_timer_;
  Timer absence_timer_;
  const std::shared_ptr<SpillFile> spill_file_;
  Timer full_timer_;
};

class ReceiverSession final : public Channel {
 public:
  explicit ReceiverSession(std::shared_ptr<StreamReceiver> receiver);

  // It may break the lane.
  void Pull(const Inflow::Offer& offer, BufferPool::Buffer buffer);

 private:
  struct Read : LaneOp {
    Inflow::Offer offer;
    BufferPool::Buffer buffer;
    Segment segment;
  };

  Result<std::string> Open(Lane& lane, std::string_view peer_terms) override;
  bool OnRecord(uint8_t kind, std::string_view body) override;
  void OnDone(LaneOp& op) override;
  void OnEnded(const Status& reason) override;
  void OnSafe() override;
  void Post(Read& read);

  const std::shared_ptr<StreamReceiver> receiver_;
  std::shared_ptr<Inflow> inflow_;
  std::deque<Read> reads_;
  std::vector<Read*> free_reads_;
};

class StreamReceiver final : public Service,
                             public Tenant,
                             private Task,
                             public std::enable_shared_from_this<StreamReceiver> {
 public:
  using OnStream = std::shared_ptr<const std::function<void(stream::Incoming)>>;

  StreamReceiver(std::shared_ptr<Loop> loop, stream::ReceiverOptions options);

  Loop& loop() const { return *loop_; }
  Core& core() const { return loop_->core(); }
  const stream::ReceiverOptions& options() const { return options_; }
  Status Start(OnStream& on_stream);
  void Shutdown() override;
  void End();
  // It takes no more bytes, and only delivers results.
  bool leaving() const { return leaving_; }

  Result<std::shared_ptr<Inflow>> InflowFor(uint64_t name, size_t chunk_bytes);
  void Forget(uint64_t name) { inflows_.erase(name); }
  void Announce(const std::shared_ptr<InStream>& stream, std::string_view name);
  // `job` runs with the lock released.
  void RunIo(Callback<void()> job);

  size_t pool_bytes = 0;
  size_t unfinished_sinks = 0;

 private:
  std::shared_ptr<LaneUser> NewLaneUser() override;
  void Run(Loop& loop) override;
  void BeginLeaving();
  Linger::Owed Owed() const;
  void Stop();

  const std::shared_ptr<Loop> loop_;
  const stream::ReceiverOptions options_;
  TaskGroup tasks_;
  bool leaving_ = false;
  OnStream on_stream_;
  std::map<uint64_t, std::shared_ptr<Inflow>> inflows_;
  std::deque<Callback<void()>> jobs_;  // For the loop.
  std::unique_ptr<Workers> threads_;
  Linger linger_;
};

}  // namespace fenceline::internal
