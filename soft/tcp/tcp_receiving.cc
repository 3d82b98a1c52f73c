// How a tcp link reads frames. Payloads whose table has come go straight into place. All else comes
// through the device's room for arrivals, where messages then stay.
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <utility>

#include "soft/tcp/tcp_link.h"

namespace fenceline::internal {
namespace {

// What is read blind may turn out to be a payload, and is then copied twice. So it is little,
// unless messages are known to come.
constexpr size_t kBlindBytes = size_t{16} << 10;
constexpr size_t kMessageBytes = size_t{128} << 10;
constexpr size_t kTailBytes = sizeof(FrameHeader) + kMaxFrameBlocks * sizeof(Block);
constexpr size_t kMostPiecesRead = 256;

}  // namespace

void TcpLink::Receive() {
  size_t turn = 0;
  for (bool drained = false; !drained && turn < kTurnBytes;) turn += ReadOnce(drained);
  if (turn == 0 || is_shut()) return;
  device_.Moved();
  links_.OnInput(*this);
}

size_t TcpLink::ReadOnce(bool& drained) {
  drained = true;
  // A message that came in parts is put behind what is read now.
  const std::span<std::byte> room = device_.room_for_arrivals();
  if (room.size() < kMessageBytes + kCopiedSendBytes) return 0;

  size_t direct = 0;
  for (const Block& block : std::span(in_table_).subspan(in_block_)) {
    if (block.kind == Block::Kind::kSend) break;
    direct += block.bytes;
  }
  if (direct > 0) direct -= in_filled_;

  size_t blind = expects_message() ? kMessageBytes : kBlindBytes;
  ssize_t count = 0;
  if (direct == 0) {
    count = recv(socket_.get(), room.data(), blind, 0);
  } else {
    std::array<iovec, kMostPiecesRead + 1> pieces;  // NOLINT(*-member-init): it is filled here.
    size_t used = 0;
    size_t covered = 0;
    for (const iovec& piece : in_.rest()) {
      if (covered == direct || used == kMostPiecesRead) break;
      covered += (pieces[used++] = piece).iov_len;
    }
    blind = std::exchange(direct, covered) == covered ? kTailBytes : 0;
    pieces[used++] = {.iov_base = room.data(), .iov_len = blind};
    msghdr message{.msg_iov = pieces.data(), .msg_iovlen = used};
    count = recvmsg(socket_.get(), &message, 0);
  }
  if (count < 0 && errno == EAGAIN) return 0;
  if (count <= 0) {
    count < 0 ? BreakForErrno() : Break(WorkError::kUnreachable);
    return 0;
  }

  const size_t in_place = std::min<size_t>(count, direct);
  if (in_place > 0) OnPayload(in_place);
  const std::span<const std::byte> input = room.first(count - in_place);
  device_.KeepArrivals(input.size());
  kept_a_message_ = false;
  if (!Parse(input)) return 0;
  if (!kept_a_message_) device_.ReturnArrivals(room);
  drained = std::cmp_less(count, direct + blind);
  return count;
}

bool TcpLink::Parse(std::span<const std::byte> input) {
  while (true) {
    if (in_block_ == in_table_.size()) {
      if (input.empty()) return true;
      if (!ParseTable(input)) return false;
      OnPayload(0);
    } else if (expects_message()) {
      std::optional<std::span<const std::byte>> message =
          Collect(input, in_table_[in_block_].bytes);
      if (!message) return true;
      if (partial_is_spent_) {
        const std::span<std::byte> kept = device_.room_for_arrivals().first(message->size());
        CopyBytes(*message, kept.data());
        device_.KeepArrivals(kept.size());
        message = kept;
      }
      device_.Received(*message);
      kept_a_message_ = true;
      ++in_block_;
      OnPayload(0);
    } else {
      if (input.empty()) return true;
      const iovec& piece = in_.rest().front();
      const size_t bytes = std::min(piece.iov_len, input.size());
      std::memcpy(piece.iov_base, input.data(), bytes);
      input = input.subspan(bytes);
      OnPayload(bytes);
    }
  }
}

// The whole table is checked before any of its payloads is placed.
bool TcpLink::ParseTable(std::span<const std::byte>& input) {
  if (!in_table_bytes_) {
    const auto bytes = Collect(input, sizeof(FrameHeader));
    if (!bytes) return true;
    FrameHeader header;
    std::memcpy(&header, bytes->data(), sizeof header);
    if (header.blocks > kMaxFrameBlocks) return Break(WorkError::kOther, EPROTO);
    if (!OnPlaced(header.placed)) return false;
    if (header.blocks == 0) return true;
    in_table_bytes_ = header.blocks * sizeof(Block);
  }
  const auto table = Collect(input, *in_table_bytes_);
  if (!table) return true;
  in_table_bytes_.reset();
  in_table_.resize(table->size() / sizeof(Block));
  std::memcpy(in_table_.data(), table->data(), table->size());
  in_block_ = 0;
  in_.Clear();
  const auto add = [&](std::span<std::byte> piece) { in_.Add(piece.data(), piece.size()); };
  return std::ranges::all_of(in_table_, [&](const Block& block) {
    if (block.kind != Block::Kind::kSend) return Accept(block, add);
    return block.bytes <= kCopiedSendBytes || Break(WorkError::kLength);
  });
}

// Afterwards the first block that is left is a message, or lacks bytes.
void TcpLink::OnPayload(size_t bytes) {
  in_.Drop(bytes);
  in_filled_ += bytes;
  for (; in_block_ < in_table_.size() && !expects_message(); ++in_block_) {
    const Block& block = in_table_[in_block_];
    if (in_filled_ < block.bytes) return;
    in_filled_ -= block.bytes;
    OnFilled(block);
  }
}

std::optional<std::span<const std::byte>> TcpLink::Collect(std::span<const std::byte>& input,
                                                           size_t bytes) {
  if (std::exchange(partial_is_spent_, false)) partial_.clear();
  const std::span<const std::byte> taken =
      input.first(std::min(input.size(), bytes - partial_.size()));
  input = input.subspan(taken.size());
  if (taken.size() == bytes) return taken;
  partial_.insert(partial_.end(), taken.begin(), taken.end());
  if (partial_.size() < bytes) return std::nullopt;
  partial_is_spent_ = true;
  return partial_;
}

}  // namespace fenceline::internal
