// Batch transfer: one-sided reads and writes between registered memory, over one rail or many, and
// certainty about when an aborted transfer has stopped touching memory. docs/transfer.md is the
// guide; <fenceline/engine.h> has the rules on threads.
#pragma once

#include <fenceline/bytes.h>
#include <fenceline/callback.h>
#include <fenceline/engine.h>
#include <fenceline/status.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace fenceline::internal {
class HostedExposure;
class TransferDriver;
struct Delivery;
struct PreparedPlan;
struct SegmentState;
}  // namespace fenceline::internal

namespace fenceline::transfer {

// Of a batch in all of its regions, and pages of a loan in each.
inline constexpr size_t kMaxBlocks = size_t{1} << 24;
inline constexpr size_t kMaxNotificationBytes = size_t{64} << 10;
inline constexpr size_t kMaxNameBytes = 255;

enum class Op : uint8_t { kWrite, kRead };
// What peers may do.
enum class Access : uint8_t { kRead = 1, kWrite = 2, kReadWrite = 3 };

// `local` counts from the start of a region of the batch's memory, and `remote` from the start of
// one of its segment.
struct Block {
  uint64_t local = 0;
  uint64_t remote = 0;
  uint64_t bytes = 0;
};

// A region of a batch's memory, and the region of its segment that goes with it.
struct RegionPair {
  uint32_t local = 0;
  uint32_t remote = 0;
  // What moves between these two, in place of the batch's blocks.
  std::optional<std::span<const Block>> blocks = {};
};

// One block for each pair of page numbers. The lists must be equally long.
Result<std::vector<Block>> Pages(size_t page_bytes, std::span<const uint32_t> local,
                                 std::span<const uint32_t> remote);

// Memory of ours that peers may reach: a named segment, or pages that are lent for one request.
// Destroying it takes the memory back, and returns once that is safe to reuse.
class Exposure {
 public:
  // What a peer passes to Agent::Open(): the segment's name, or the ticket for lent pages.
  const std::string& name() const;

  // Stops the peers that use it, and fences those that do not answer. `on_safe` then runs exactly
  // once, also if this object or its agent is destroyed first, and from then on no peer touches the
  // memory through it. If this fails, `on_safe` is not called.
  Status TakeBack(Callback<void()> on_safe);

 private:
  friend struct internal::Access;
  detail::Handle<internal::HostedExposure> handle_;
};

// A peer's exposure. From its first use it stands for that one exposure of that one process: if the
// peer restarts or takes it back, batches fail with kStale, and never reach what came after.
// Destroying it cancels its batches, which are answered as usual.
class Segment {
 public:
  // Connects every rail ahead of the first batch, and blocks until each is ready or has failed. One
  // that is ready is enough for success. With a timeout of zero it only starts that, and asks.
  Status WaitUntilReady(Duration timeout);
  // These are known for a ticket, and otherwise once the peer has answered.
  std::optional<uint64_t> size(size_t region = 0) const;
  std::optional<size_t> regions() const;
  // As if a batch with `more` had been refused for this reason. It is for one that could not be
  // made, so that Submit() never saw it.
  void FailSeries(const Status& reason) const;

 private:
  friend struct internal::Access;
  detail::Handle<internal::SegmentState> handle_;
};

struct Batch {
  Op op = Op::kWrite;
  // The blocks' bytes in it are lent until the batch is done.
  const Memory* memory = nullptr;
  const Segment* segment = nullptr;
  // Copied. They move in any order, so their destinations should not overlap.
  std::span<const Block> blocks = {};
  // Counts from submission, and covers connecting and retries.
  Duration timeout = std::chrono::seconds(10);
  // Copied. The peer's on_notification gets it, at most once, after all blocks have moved. The
  // batch is done when that has returned, or if the peer has set none, when the bytes are visible.
  std::optional<Bytes> notify = {};
  // Copied. The blocks move in each of these. By default they move in every region, from number N
  // to number N. Both sides must then have as many, and those of one side must be equally large.
  std::optional<std::span<const RegionPair>> regions = {};
  // It is one of a series, as when layers are sent while later ones are computed. Every later
  // notification on this Segment waits for its bytes too. If it fails, or is refused other than
  // with Submit()'s kBusy, none of those is sent and their batches fail; open the segment again to
  // start over.
  bool more = false;
};

// A batch that is checked and copied once, to be submitted any number of times.
class Prepared {
 private:
  friend class Agent;
  std::shared_ptr<const detail::Handle<internal::PreparedPlan>> plan_;
};

// Of one block: kNotStarted says that its destination is untouched, and stays so.
using Fate = Status::Outcome;

struct Report {
  Status status;
  std::vector<Fate> blocks;  // Those of the first pair of regions, then of the second, and so on.
  Fate notification = Fate::kNotStarted;
  // False if a write may still land, because the peer could not be asked. Its TakeBack() settles
  // it.
  bool peer_is_quiet = true;
};

// A notification that is handled after its callback has returned. If this is destroyed unconfirmed,
// the sender's batch fails with kHandlerFailed.
class Receipt {
 public:
  // Lets the sender's batch finish. Until then only the batch's timeout applies.
  void Confirm();

 private:
  friend struct internal::Access;
  detail::Handle<internal::Delivery> handle_;
};

// Valid until the callback returns.
struct Notification {
  // Makes the sender wait for the receipt, whatever the callback does. A second receipt is empty.
  Receipt Defer() const;

  std::string_view exposure;  // Its name().
  Bytes payload;
  internal::Delivery* delivery = nullptr;
};

enum class BatchId : uint64_t {};

struct AgentOptions {
  // Agents reach those with the same name. Each agent of one engine needs its own.
  std::string service = "transfer";
  // Blocks are cut into slices of at most this size. Zero means 1 MiB, or with several rails 256
  // KiB.
  size_t slice_bytes = 0;
  // How often a slice is tried again after its link has failed.
  uint32_t retries = 8;
  // Links that this agent opens: one for each rail of each peer. At the limit, the peer that has
  // been idle for longest loses its links. Every idle peer does after `idle_timeout`. Zero means
  // 1,024 for each rail.
  size_t max_links = 0;
  Duration idle_timeout = std::chrono::minutes(1);
  // Beyond this many unfinished batches it pushes back with kBusy.
  size_t max_batches = 65536;
  std::function<void(const Notification&)> on_notification = {};
};

// Both sides of batch transfer. To be reached, its engine must listen and be driven, as by a
// Runner. Destroying it cancels every batch and takes back every exposure, and their callbacks have
// run by then.
class Agent {
 public:
  static Result<Agent> Start(Engine& engine, AgentOptions options = {});

  // Names all regions of `memory`, or `part` of one, which must not be empty. Destroying the Memory
  // takes it back.
  Result<Exposure> Expose(std::string_view name, const Memory& memory,
                          Access access = Access::kReadWrite);
  Result<Exposure> Expose(std::string_view name, const Memory& memory, Access access, Bytes part);
  // Lends those pages of every region of `memory`, which must be equally large. Whoever has the
  // ticket sees a segment with as many regions, each made of those pages in this order. Only pages
  // that are lent for reading may repeat.
  Result<Exposure> Lend(const Memory& memory, size_t page_bytes, std::span<const uint32_t> pages,
                        Access access = Access::kWrite);

  // Returns at once. The peer is dialled when it is first needed, and a name that it has not
  // exposed yet is waited for.
  Result<Segment> Open(std::string_view address, std::string_view name);

  // Starts a batch. If that fails nothing moves, and neither callback is called. Otherwise
  // `on_done` runs exactly once, when the network has let go of the batch's memory. A batch that
  // fails first gets `on_failure`, by its deadline, although its memory may have to wait for a
  // fence.
  Result<BatchId> Submit(const Batch& batch, Callback<void(const Report&)> on_done,
                         Callback<void(const Status&)> on_failure = {});
  Result<Prepared> Prepare(const Batch& batch);
  Result<BatchId> Submit(const Prepared& batch, Callback<void(const Report&)> on_done,
                         Callback<void(const Status&)> on_failure = {});

  // Fails the batch with kCancelled. Returns false if it has failed or finished already.
  bool Cancel(BatchId id);

  // Blocks until the batch is done, and drives the loop if no other thread does. It waits out
  // back-pressure.
  Report Run(const Batch& batch);

 private:
  friend struct internal::Access;
  detail::Handle<internal::TransferDriver> handle_;
};

}  // namespace fenceline::transfer
