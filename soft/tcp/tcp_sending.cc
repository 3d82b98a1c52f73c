// How a tcp link turns its queue into frames.
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstring>

#include "soft/tcp/tcp_link.h"

namespace fenceline::internal {
namespace {

// An acknowledgement waits for one frame at most.
constexpr size_t kFramePayloadBytes = size_t{512} << 10;
// Up to this, joining the pieces costs less than the kernel's handling of a list.
constexpr size_t kJoinedFrameBytes = 2048;

}  // namespace

size_t TcpLink::Post(std::span<const Work> batch, std::span<const OpId> ops) {
  size_t accepted = 0;
  while (accepted < batch.size() && Enqueue(batch[accepted], ops[accepted])) ++accepted;
  if (!waits_to_send_) Transmit();
  return accepted;
}

void TcpLink::Transmit() {
  for (size_t turn = 0; !is_shut();) {
    if (out_.empty() && !BuildFrame()) return WaitToSend(false);
    if (turn >= kTurnBytes) return WaitToSend(true);
    const ssize_t sent = SendRestOfFrame();
    if (sent < 0 && errno == EAGAIN) return WaitToSend(true);
    // The peer's last words and acknowledgements may still be unread, and Receive() finds the end.
    if (sent < 0 && (errno == EPIPE || errno == ECONNRESET)) return WaitToSend(true);
    if (sent < 0) return void(BreakForErrno());
    turn += sent;
    out_sent_ += sent;
    out_sent_ == out_bytes_ ? out_.Clear() : out_.Drop(sent);
    for (; departed_ < departures_.size(); ++departed_) {
      if (out_table_.size() + departures_[departed_].end > out_sent_) break;
      OnSent(*departures_[departed_].transfer);
    }
    device_.Moved();
  }
}

// With no block to send, a frame still carries the acknowledgement.
bool TcpLink::BuildFrame() {
  if (!has_blocks_to_send() && placed_told_ == placed()) return false;
  FrameHeader header{.blocks = 0, .placed = placed_told_ = placed()};
  out_table_.resize(sizeof header);
  out_.Clear();
  out_.Add(nullptr, 0);
  departures_.clear();
  size_t payload = 0;
  for (; header.blocks < kMaxFrameBlocks && payload < kFramePayloadBytes; ++header.blocks) {
    Transfer* const transfer = NextToSend();
    if (transfer == nullptr) break;
    const Block block =
        Cut(*transfer, NextPayload(*transfer, kFramePayloadBytes - payload),
            [&](std::span<const std::byte> piece) { out_.Add(piece.data(), piece.size()); });
    const auto entry = std::as_bytes(std::span(&block, 1));
    out_table_.insert(out_table_.end(), entry.begin(), entry.end());
    payload += block.bytes;
    if (block.kind == Block::Kind::kRead) {
      OnSent(*transfer);  // The peer may answer as soon as it has the table.
    } else if (IsLast(block)) {
      departures_.push_back({.end = payload, .transfer = transfer});
    }
  }
  std::memcpy(out_table_.data(), &header, sizeof header);
  out_.rest().front() = {.iov_base = out_table_.data(), .iov_len = out_table_.size()};
  out_bytes_ = out_table_.size() + payload;
  out_sent_ = departed_ = 0;
  return true;
}

ssize_t TcpLink::SendRestOfFrame() {
  const std::span<iovec> pieces = out_.rest();
  if (out_bytes_ - out_sent_ <= kJoinedFrameBytes) {
    std::array<std::byte, kJoinedFrameBytes> joined;  // NOLINT(*-member-init): it is filled here.
    size_t bytes = 0;
    for (const iovec& piece : pieces) {
      std::memcpy(&joined[bytes], piece.iov_base, piece.iov_len);
      bytes += piece.iov_len;
    }
    return send(socket_.get(), joined.data(), bytes, MSG_NOSIGNAL);
  }
  const msghdr message{.msg_iov = pieces.data(),
                       .msg_iovlen = std::min<size_t>(pieces.size(), IOV_MAX)};
  return sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
}

}  // namespace fenceline::internal
