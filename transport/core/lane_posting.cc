// A lane's work: splitting it, posting it, and waiting for a device that takes no more.
#include <algorithm>
#include <ranges>
#include <utility>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/core/core.h"

namespace fenceline::internal {
namespace {

// Refusals further apart than this have nothing to do with each other.
constexpr Duration kRefusalGap = std::chrono::milliseconds(100);
constexpr size_t kLongestErrorBytes = 512;

}  // namespace

[[gnu::noinline]] void Lane::SubmitBehindOthers(LaneOp& op) {
  Enqueue(op);
  Push();
}

void Lane::Enqueue(LaneOp& op, Lease* lease) {
  if (lease != nullptr) Await(lease->region());
  Enqueue(op);
  if (!live()) return;
  if (lease != nullptr) op.hold = &lease->HoldOn(*this);
  if (NeedsSplitting(op.work.local)) Split(op);
}

bool Lane::NeedsSplitting(std::span<const Segment> local) const {
  size_t bytes = 0;
  for (const Segment& segment : local) bytes += segment.bytes;
  return local.size() > core_.limits().max_segments || bytes > max_transfer_bytes_;
}

void Lane::Split(LaneOp& op) {
  Pieces& pieces = pieces_.Take();
  pieces.whole = &op;
  pieces.segments.clear();
  for (const Segment& segment : op.work.local) {
    for (size_t at = 0; at < segment.bytes; at += max_transfer_bytes_) {
      pieces.segments.push_back(
          {segment.data + at, std::min(segment.bytes - at, max_transfer_bytes_), segment.region});
    }
  }
  pieces.rest.clear();
  Work work = op.work;
  for (std::span<const Segment> left = pieces.segments; !left.empty();) {
    size_t count = 0;
    size_t bytes = 0;
    while (count < std::min(left.size(), core_.limits().max_segments) &&
           bytes + left[count].bytes <= max_transfer_bytes_) {
      bytes += left[count++].bytes;
    }
    LaneOp& piece = left.size() == pieces.segments.size() ? op : pieces.rest.emplace_back();
    work.local = left.first(count);
    piece.work = work;
    piece.pieces = &pieces;
    work.remote.address += bytes;
    left = left.subspan(count);
  }
  pieces.unfinished = 1 + pieces.rest.size();
  for (LaneOp& piece : pieces.rest) queue_.PushBack(piece);
}

[[gnu::noinline]] LaneOp* Lane::FinishPiece(Pieces& pieces) {
  if (--pieces.unfinished > 0) return nullptr;
  pieces_.Give(pieces);
  pieces.whole->pieces = nullptr;
  return pieces.whole;
}

bool Lane::Withdraw(LaneOp& op) {
  bool finished = !op.posted;
  const auto withdraw = [&](LaneOp& piece) {
    if (!piece.linked()) return;
    queue_.Remove(piece);
    finished = Finish(piece) != nullptr;
  };
  if (op.pieces != nullptr) std::ranges::for_each(op.pieces->rest, withdraw);
  withdraw(op);
  return finished;
}

void Lane::Flush() {
  auto& room = core_.batch_;
  while (may_post_ && !queue_.empty()) {
    const std::span<Work> batch(
        room.data(), std::min({room.size(), queue_.size(), max_outstanding_ - outstanding()}));
    queue_.TakeFront(batch.size(), [this, &posted = core_.posted_, link = link_,
                                    work = batch.data()](LaneOp& op) mutable {
      op.posted = true;
      op.lane = this;
      *work = op.work;
      work->link = link;
      work++->id = posted.Insert(&op).Pack();
    });
    if (rotation_ != nullptr) [[unlikely]]
      UsePresentKeys(batch);
    const size_t accepted = batch.empty() ? 0 : core_.device().Post(batch);
    posted_ += accepted;
    core_.counters().operations_posted += accepted;
    if (accepted < batch.size() || accepted == 0) return PutBack(batch.subspan(accepted));
  }
}

// The streak outlasts withdrawn work, or short deadlines would hide a device that is stuck.
[[gnu::noinline]] void Lane::PutBack(std::span<const Work> refused) {
  for (const Work& work : std::views::reverse(refused)) {
    LaneOp& op = *core_.posted_.Take(Core::PostedId::Unpack(work.id));
    op.posted = false;
    queue_.PushFront(op);
  }
  const bool is_recent = core_.now() - std::exchange(last_refusal_, core_.now()) < kRefusalGap;
  const uint64_t progress = posted_ + completed_;
  const bool goes_on = std::exchange(progress_at_refusal_, progress) == progress && is_recent;
  blocked_since_ = goes_on ? std::min(blocked_since_, core_.now()) : core_.now();
  if (!linked()) core_.blocked_.PushBack(*this);
}

Duration Lane::blocked_for() const { return Until(blocked_since_, core_.now()); }

void Lane::RetryPosting() {
  Flush();
  // With work in flight a full queue is ordinary back-pressure, and so it is while other public
  // links have the initiators. Otherwise the device may go on saying "try again" for ever, as it
  // does for a dead peer.
  if (!linked() || outstanding() > 0 || is_public_ || core_.now() < next_stall_check_) return;
  const bool is_crowded_out = core_.operations_in_flight() > 0;
  const Duration limit = is_crowded_out ? patience() : core_.settings().stall_timeout;
  next_stall_check_ = StallsAt(blocked_since_, limit);
  if (core_.now() < next_stall_check_) return;
  if (!is_crowded_out) return OnStall("the device accepted no work", limit);
  if (peer_ != nullptr) peer_->OnOutOfPatience();
  Displace({Code::kInterrupted, "other lanes' work has filled the device's queue"});
  // Those let go of it only when the endpoint is replaced.
  failed_ = true;
}

void Lane::UpdateMayPost() {
  may_post_ = ready() && awaited_.empty() && (rotation_ == nullptr || !rotation_->holds_back_work);
}

// It has failed, or the lane has ended or holds its work back.
[[gnu::noinline]] void Lane::OnUnusualCompletion(LaneOp& op, const DeviceEvent& event) {
  if (event.error == WorkError::kNone && ready()) {
    if (outstanding() == 0) news_.Defer();
    if (LaneOp* whole = Finish(op)) session_->OnCompleted(*whole);
    return;
  }
  if (event.error != WorkError::kNone) {
    failed_ = true;
    ++core_.counters().operations_failed;
    core_.statistics().operation_errors.Add(event.error);
    const std::string words = Printable(Bytes(event.message).text(), kLongestErrorBytes);
    OnDeviceError({Code::kInterrupted,
                   fmt::format("an operation failed ({}){}{}", ToString(event.error),
                               words.empty() ? "" : ": ", words),
                   event.vendor_code},
                  event.error);
  }
  AdvanceClosing();
}

}  // namespace fenceline::internal
