// The side of streaming that writes. All of it is guarded by the loop's lock.
#pragma once

#include <fenceline/stream.h>

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "transport/channel/buffer_pool.h"
#include "transport/channel/channel.h"
#include "transport/core/lane_keeper.h"
#include "transport/runtime/loop.h"
#include "transport/stream/linger.h"
#include "transport/stream/protocol.h"
#include "transport/stream/range_set.h"

namespace fenceline::internal {

class SourceSession;

// Its slot is used again only when no lane that was told of it can still read it.
struct OutChunk : ListNode<OutChunk> {
  uint64_t number = 0;
  std::shared_ptr<OutStream> stream;
  BufferPool::Buffer buffer;
  uint64_t offset = 0;
  size_t bytes = 0;
  size_t fillers = 0;  // Threads that are copying into it.
  uint64_t checksum = 0;
  size_t lanes = 0;
  bool taken = false;
};

class OutStream final : public Task, public std::enable_shared_from_this<OutStream> {
 public:
  using Fill = stream::Writer::Fill;

  OutStream(std::shared_ptr<StreamSource> source, uint64_t number, std::string_view name);

  Loop& loop() const;
  // No offset means the end. Returns how much it wrote, which is all if it may `wait`.
  Result<uint64_t> Write(std::optional<uint64_t> offset, uint64_t bytes, const Fill& fill,
                         bool wait);
  // Takes `on_closed` only if it succeeds.
  Status Close(Callback<void(const Status&)>& on_closed);
  Status AwaitResult();
  bool closing() const { return closing_; }
  void Finish(const Status& result);

 private:
  friend class SourceSession;
  friend class StreamSource;

  void Run(Loop& loop) override;
  Status Usable() const;
  bool HasRoom(uint64_t offset) const;
  Status AwaitRoom(uint64_t offset);
  void Seal();
  void OnCloseTimer();

  const std::shared_ptr<StreamSource> source_;
  const uint64_t number_;
  const std::string name_;
  OutChunk* open_ = nullptr;
  uint64_t size_ = 0;
  RangeSet written_;  // Chunks arrive in any order, so a second write might lose to the first.
  uint64_t chunks_made_ = 0;
  uint64_t chunks_taken_ = 0;
  size_t writers_ = 0;
  bool closing_ = false;
  std::optional<Status> result_;
  // The lane that has opened it, or ended it, and is waited on.
  const SourceSession* told_ = nullptr;
  bool told_end_ = false;
  Timer timer_;
  Callback<void(const Status&)> on_closed_;
  std::shared_ptr<OutStream> self_;  // While its task is queued.
};

class SourceSession final : public Channel {
 public:
  explicit SourceSession(std::shared_ptr<StreamSource> source);

  size_t load() const { return offered_.size(); }
  void Introduce(const OutStream& stream);
  void Forget(uint64_t stream) { introduced_.erase(stream); }
  // It may break the lane.
  void Offer(OutChunk& chunk, uint64_t oldest_chunk);

 private:
  Result<std::string> Open(Lane& lane, std::string_view peer_terms) override;
  Status OnAccepted(std::string_view peer_terms) override;
  void OnChannelReady() override;
  void OnRetiring() override { Close(); }
  bool OnRecord(uint8_t kind, std::string_view body) override;
  void OnDone(LaneOp& /*op*/) override {}
  void OnEnded(const Status& reason) override;
  void OnSafe() override;

  const std::shared_ptr<StreamSource> source_;
  std::set<uint64_t> introduced_;
  std::set<uint64_t> offered_;
};

class StreamSource final : public Tenant,
                           private LaneKeeper::Owner,
                           public std::enable_shared_from_this<StreamSource> {
 public:
  StreamSource(std::shared_ptr<Loop> loop, std::string_view address, stream::SourceOptions options);

  Loop& loop() const { return *loop_; }
  Core& core() const { return loop_->core(); }
  Status Start();
  Result<std::shared_ptr<OutStream>> Open(std::string_view name);
  void Shutdown() override;
  void End();

 private:
  friend class OutStream;
  friend class SourceSession;

  std::shared_ptr<LaneUser> NewLaneUser() override;
  void OnNoLane(const Status& reason) override;

  Linger::Owed Owed() const;
  void Stop();
  Status Timeout() const;
  OutChunk& NewChunk(OutStream& stream, uint64_t offset);
  // The chunk is sealed and filled.
  void Complete(OutChunk& chunk);
  void MaybeFree(OutChunk& chunk);
  void SealAll();
  void Review(const OutStream& stream);
  void PumpSoon();
  void Pump();
  void Announce(OutStream& stream, SourceSession& session) const;
  void OnTaken(OutChunk& chunk);
  void OnResult(uint64_t number, const Status& result);
  void OnSessionEnded(SourceSession& session, const std::set<uint64_t>& offered);

  const std::shared_ptr<Loop> loop_;
  const std::string address_;
  stream::SourceOptions options_;
  uint64_t name_ = 0;
  TaskGroup tasks_;
  std::list<LaneKeeper> keepers_;
  std::vector<SourceSession*> sessions_;  // Those that are ready.
  Status problem_;
  TimePoint last_progress_;

  std::shared_ptr<BufferPool> pool_;
  std::map<uint64_t, OutChunk> chunks_;
  List<OutChunk> to_offer_;
  uint64_t last_chunk_ = 0;
  std::map<uint64_t, std::shared_ptr<OutStream>> streams_;  // Until the receiver has answered.
  std::set<uint64_t> to_review_;
  uint64_t last_stream_ = 0;
  Timer pump_timer_;
  Timer seal_timer_;
  Linger linger_;
};

}  // namespace fenceline::internal
