// The side of streaming that writes.
#pragma once

#include <fenceline/stream.h>

#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "transport/core/buffer_pool.h"
#include "transport/core/channel.h"
#include "transport/core/lane_keeper.h"
#include "transport/core/operation.h"
#include "transport/stream/linger.h"
#include "transport/stream/protocol.h"
#include "transport/stream/range_set.h"
#include "transport/stream/reserve.h"

namespace fenceline::internal {

class OutStream;
class SourceSession;
class StreamSource;

// From its first byte until the receiver has taken it.
struct OutChunk : ListNode<OutChunk> {
  uint64_t number = 0;
  Shared<OutStream> stream;
  Buffer buffer;
  uint64_t offset = 0;
  size_t bytes = 0;
  size_t fillers = 0;  // Parts that are claimed, and not filled yet.
  uint64_t checksum = 0;
  TimePoint made_at;
};

// Once it is closed, it is emitted with its result.
class OutStream : public Counted, public Output {
 public:
  // The bytes of a write that are still to be claimed.
  using Write = RangeSet::Range;
  struct Part {
    OutChunk& chunk;
    uint64_t offset = 0;
    std::span<std::byte> bytes;
  };

  OutStream(StreamSource& source, std::string_view name);

  // Writing: BeginWrite(), then Claim() and OnFilled() for each part, then EndWrite(). Several
  // writes may be under way. No offset means the end. If the caller `waits` for room, later appends
  // come after all of it.
  Result<Write> BeginWrite(std::optional<uint64_t> offset, uint64_t bytes, bool waits);
  // If so, Claim() does not need the time.
  bool Continues(const Write& write) const;
  bool HasRoom(const Write& write);
  // Nothing if there is no room.
  std::optional<Part> Claim(Write& write);
  void OnFilled(const Part& part, const Status& status);
  Status EndWrite(const Write& write);
  Status Usable() const;
  // When a wait that began at `began` has seen no chunk move for too long. Then call TimeOut().
  TimePoint StallsAt(TimePoint began) const;
  void TimeOut();

  Status Close();
  bool closing() const { return closing_; }
  void Fail(const Status& reason);
  const std::optional<Status>& result() const { return result_; }

 private:
  friend class SourceSession;
  friend class StreamSource;

  void Seal();
  void Finish(const Status& result, Outcome outcome);

  const Shared<StreamSource> source_;
  const std::string name_;
  uint64_t number_ = 0;
  OutChunk* open_ = nullptr;
  uint64_t size_ = 0;
  RangeSet written_;  // Chunks arrive in any order, so a second write might lose to the first.
  uint64_t chunks_made_ = 0;
  uint64_t chunks_taken_ = 0;
  size_t writers_ = 0;
  bool closing_ = false;
  TimePoint closed_at_;
  bool accepted_ = false;
  bool started_ = false;  // The receiver may have a byte of it, or its end.
  std::optional<Status> result_;
  // The lane that has opened it, or ended it, and is waited on.
  const SourceSession* told_ = nullptr;
  bool told_end_ = false;
  Timer close_timer_;
};

class SourceSession final : public Channel {
 public:
  explicit SourceSession(StreamSource& source);

  const std::set<uint64_t>& offered() const { return offered_; }
  void Introduce(const OutStream& stream);
  void Forget(uint64_t stream) { introduced_.erase(stream); }
  // Returns false if it lacks the key.
  bool Offer(OutChunk& chunk, uint64_t oldest_chunk);

 private:
  Status Open(std::string_view /*peer_terms*/) override { return OpenChannel(1024); }
  std::string Terms() override;
  Status OnAccepted(std::string_view peer_terms) override;
  void OnChannelReady() override;
  void OnChannelKeys() override;
  bool was_useful() const override { return was_useful_; }
  bool OnRecord(uint8_t kind, std::string_view body) override;
  void OnEnded(const Status& reason) override;

  const Shared<StreamSource> source_;
  std::set<uint64_t> introduced_;
  std::set<uint64_t> offered_;
  bool was_useful_ = false;
};

class StreamSource : public StreamEnd, private LaneKeeper::Owner {
 public:
  StreamSource(Core& core, Consumer* consumer, std::string_view address,
               stream::SourceOptions options);

  // Checks the options. Call Dial() once the region is registered.
  Result<Region*> Allocate();
  void Dial();
  Status Open(OutStream& stream);

 private:
  friend class OutStream;
  friend class SourceSession;

  Session& NewSession() override { return New<SourceSession>(*this); }
  void OnNoLane(const Outage& outage) override;
  void GiveUpOpenStreams() override;
  Owed owed() const override;
  void OnStopped() override;
  void ShowUnfinished(Oldest& oldest) const override;

  OutChunk& NewChunk(OutStream& stream, uint64_t offset);
  // The chunk is sealed and filled.
  void Complete(OutChunk& chunk);
  void Free(OutChunk& chunk);
  void SealAll();
  void Review(const OutStream& stream);
  void Pump();
  static void Announce(OutStream& stream, SourceSession& session);
  void OnTaken(OutChunk& chunk);
  void OnResult(uint64_t number, const Status& result);
  void OnSessionEnded(SourceSession& session);

  const std::string address_;
  stream::SourceOptions options_;
  const uint64_t name_;
  std::list<LaneKeeper> keepers_;
  std::vector<SourceSession*> sessions_;  // Those that are ready.
  Outage outage_;
  TimePoint last_progress_;

  Shared<BufferPool> pool_;
  Reserve reserve_;
  std::map<uint64_t, OutChunk> chunks_;
  List<OutChunk> to_offer_;
  uint64_t last_chunk_ = 0;
  std::map<uint64_t, Shared<OutStream>> streams_;  // Until the receiver has answered.
  std::set<uint64_t> to_review_;
  uint64_t last_stream_ = 0;
  Timer pump_timer_;
  Timer seal_timer_;
};

}  // namespace fenceline::internal
