// A lane's work: splitting it, posting it, and waiting for a device that takes no more.
#include <algorithm>
#include <utility>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/core/core.h"

namespace fenceline::internal {
namespace {

// Refusals further apart than this have nothing to do with each other.
constexpr Duration kRefusalGap = std::chrono::milliseconds(100);

}  // namespace

void Lane::Submit(LaneOp& op) {
  if (!posts_at_once() || !queue_.empty()) {
    Enqueue(op);
    return Push();
  }
  op.hold = nullptr;
  op.pieces = nullptr;
  op.work.link = link_;
  op.work.id = core_.posted_.Insert({.lane = this, .op = &op}).Pack();
  op.posted = core_.device().Post({&op.work, 1}) == 1;
  if (op.posted) {
    ++outstanding_;
    ++core_.counters().operations_posted;
    progressed_ = true;
    return;
  }
  core_.posted_.Take(Core::PostedId::Unpack(op.work.id));
  queue_.PushBack(op);
  OnRefused();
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
        room.data(), std::min({room.size(), queue_.size(), max_outstanding_ - outstanding_}));
    for (Work& work : batch) {
      LaneOp& op = queue_.TakeFront();
      op.posted = true;
      work = op.work;
      work.link = link_;
      work.id = core_.posted_.Insert({.lane = this, .op = &op}).Pack();
    }
    const size_t accepted = batch.empty() ? 0 : core_.device().Post(batch);
    outstanding_ += accepted;
    core_.counters().operations_posted += accepted;
    progressed_ = progressed_ || accepted > 0;
    if (accepted == batch.size() && accepted > 0) continue;
    for (size_t i = batch.size(); i-- > accepted;) {
      LaneOp& refused = *core_.posted_.Take(Core::PostedId::Unpack(batch[i].id)).op;
      refused.posted = false;
      queue_.PushFront(refused);
    }
    return OnRefused();
  }
}

// The streak outlasts withdrawn work, or short deadlines would hide a device that is stuck.
[[gnu::noinline]] void Lane::OnRefused() {
  const bool is_recent = core_.now() - std::exchange(last_refusal_, core_.now()) < kRefusalGap;
  const bool goes_on = !std::exchange(progressed_, false) && is_recent;
  blocked_since_ = goes_on ? std::min(blocked_since_, core_.now()) : core_.now();
  core_.blocked_.PushBack(*this);
}

Duration Lane::blocked_for() const { return Until(blocked_since_, core_.now()); }

void Lane::RetryPosting() {
  Flush();
  // With work in flight a full queue is ordinary back-pressure, and so it is while other public
  // links have the initiators. Otherwise the device may go on saying "try again" for ever, as it
  // does for a dead peer.
  if (linked() && outstanding_ == 0 && !is_public_ &&
      blocked_for() >= core_.settings().stall_timeout) {
    Break(Failure(Code::kInterrupted, "the device accepted no work for {}",
                  FormatDuration(core_.settings().stall_timeout)));
  }
}

[[gnu::noinline]] void Lane::OnFailedOrLateCompletion(const DeviceEvent& event) {
  if (event.error != WorkError::kNone) {
    failed_ = true;
    ++core_.counters().operations_failed;
    core_.statistics().operation_errors.Add(event.error);
    if (live()) {
      error_ = event.error;
      Break({Code::kInterrupted, fmt::format("an operation failed ({})", ToString(event.error)),
             event.vendor_code});
    }
  }
  AdvanceClosing();
}

}  // namespace fenceline::internal
