// How a tcp link comes up and ends. The dialler connects to the control plane's port, and opens
// with the acceptor's token. The answer is its own token. Frames follow only then.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "hw/socket_idle.h"
#include "soft/tcp/tcp_link.h"
#include "transport/base/errors.h"
#include "transport/control/address.h"

namespace fenceline::internal {
namespace {

// What the kernel has not sent cannot be overtaken by an acknowledgement or a small call.
constexpr int kUnsentBytes = 512 << 10;
// NATs and firewalls forget a silent connection, some after a few minutes.
constexpr int kKeepAliveSeconds = 30;

void SetOption(const Descriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

bool StaysInThisMachine(const Descriptor& socket) {
  SocketAddress local;
  SocketAddress remote;
  return getsockname(socket.get(), local.get(), &local.size) == 0 &&
         getpeername(socket.get(), remote.get(), &remote.size) == 0 &&
         (remote.IsLoopback() || remote.Host() == local.Host());
}

}  // namespace

Result<std::string> TcpLink::Attach(LinkId link, const LinkOptions& options) {
  id_ = link;
  dials_ = options.dials;
  address_to_dial_ = options.remote_address;
  // Now, while the peer can be told the cause.
  if (Status room = CheckRoomForDescriptors(dials_ ? 0 : 1, "cannot accept a link"); !room.ok())
    return room;
  return token_;
}

Status TcpLink::Connect(LinkId /*link*/, std::string_view remote_address) {
  if (remote_address.size() != kLinkTokenBytes) {
    return {Code::kUnavailable, "the peer's tcp address is malformed"};
  }
  peers_token_ = remote_address;
  if (dials_) return Dial();
  links_.expecting()[token_] = this;
  return {};
}

Status TcpLink::Dial() {
  const Result<HostPort> parsed = ParseAddress(address_to_dial_);
  const Addresses addresses =
      parsed.ok() ? Resolve(*parsed, Lookup::kNumericOnly) : parsed.status();
  if (!addresses.ok()) return addresses.status();
  const SocketAddress& address = addresses->front();
  socket_ = NewSocket(address);
  if (!socket_ ||
      (connect(socket_.get(), address.get(), address.size) != 0 && errno != EINPROGRESS) ||
      !device_.Watch(EPOLL_CTL_ADD, socket_.get(), EPOLLIN, *this)) {
    const int error = errno;
    return SystemFailure("cannot connect a link to " + address_to_dial_, error);
  }
  state_ = State::kConnecting;
  SendOpening();
  return {};
}

// A new socket has room for all of it.
void TcpLink::SendOpening() {
  const std::string opening = std::string(kLinkOpening) + peers_token_;
  if (send(socket_.get(), opening.data(), opening.size(), MSG_NOSIGNAL) >= 0) {
    state_ = State::kAwaitingAnswer;
  } else if (errno != EAGAIN) {
    return void(BreakForErrno());
  }
  WaitToSend(state_ == State::kConnecting);
}

void TcpLink::ReadAnswer() {
  std::array<std::byte, kLinkTokenBytes> bytes{};
  const ssize_t size = recv(socket_.get(), bytes.data(), bytes.size() - partial_.size(), 0);
  if (size < 0 && errno == EAGAIN) return;
  if (size <= 0) return void(size < 0 ? BreakForErrno() : Break(WorkError::kUnreachable));
  std::span<const std::byte> input = std::span(bytes).first(size);
  const auto answer = Collect(input, kLinkTokenBytes);
  if (!answer) return;
  if (!std::ranges::equal(*answer, std::as_bytes(std::span(token_)))) {
    return void(Break(WorkError::kUnreachable, EPROTO));
  }
  ComeUp();
}

void TcpLink::Adopt(Descriptor socket) {
  links_.expecting().erase(token_);
  socket_ = std::move(socket);
  if (!device_.Watch(EPOLL_CTL_ADD, socket_.get(), EPOLLIN, *this) ||
      send(socket_.get(), peers_token_.data(), peers_token_.size(), MSG_NOSIGNAL) < 0) {
    return void(BreakForErrno());
  }
  ComeUp();
}

void TcpLink::ComeUp() {
  SetOption(socket_, IPPROTO_TCP, TCP_NOTSENT_LOWAT, kUnsentBytes);
  SetOption(socket_, IPPROTO_TCP, TCP_KEEPIDLE, kKeepAliveSeconds);
  SetOption(socket_, SOL_SOCKET, SO_KEEPALIVE, 1);
  if (StaysInThisMachine(socket_)) {
    // There is no network to be fair to, and the pacing of BBR would cost a timer for each packet.
    // Every kernel has Reno, and lets every user choose it.
    constexpr std::string_view kReno = "reno";
    setsockopt(socket_.get(), IPPROTO_TCP, TCP_CONGESTION, kReno.data(), kReno.size());
  }
  state_ = State::kUp;
  device_.LinkUp(id_);
}

void TcpLink::OnReady(uint32_t events) {
  if (state_ == State::kConnecting) return SendOpening();
  if (state_ == State::kAwaitingAnswer) return ReadAnswer();
  if ((events & ~uint32_t{EPOLLOUT}) != 0) Receive();
  if (!waits_to_send_ || (events & EPOLLOUT) != 0) Transmit();
}

void TcpLink::Poll() {
  Receive();
  if (!waits_to_send_) Transmit();
}

void TcpLink::WaitToSend(bool waits) {
  if (std::exchange(waits_to_send_, waits) == waits) return;
  links_.OnWaitingToSend(waits);
  device_.Watch(EPOLL_CTL_MOD, socket_.get(), EPOLLIN | (waits ? EPOLLOUT : 0U), *this);
}

Duration TcpLink::IdleTime(LinkId /*link*/) { return IdleTimeOfSocket(socket_.get()); }

bool TcpLink::BreakForErrno() {
  return Break(errno == EFAULT ? WorkError::kLocalProtection : WorkError::kUnreachable, errno);
}

void TcpLink::Shut(WorkError /*cause*/) {
  links_.expecting().erase(token_);
  links_.OnShut(*this);
  if (!socket_) return;
  WaitToSend(false);
  device_.Watch(EPOLL_CTL_DEL, socket_.get(), 0, *this);
  if (has_unfinished_work()) {
    // Nobody wants what the kernel still holds, and on a slow path it would delay the next link.
    const linger abort{.l_onoff = 1, .l_linger = 0};
    setsockopt(socket_.get(), SOL_SOCKET, SO_LINGER, &abort, sizeof abort);
  } else {
    // A child that was forked a moment ago may not have dropped its copy yet.
    shutdown(socket_.get(), SHUT_WR);
  }
  socket_ = Descriptor();
}

void TcpLink::Pieces::Add(const void* data, size_t bytes) {
  // NOLINTNEXTLINE(*-const-cast): one type serves both directions.
  all_.push_back({.iov_base = const_cast<void*>(data), .iov_len = bytes});
}

void TcpLink::Pieces::Drop(size_t bytes) {
  while (bytes > 0) {
    iovec& piece = all_[first_];
    const size_t taken = std::min(piece.iov_len, bytes);
    piece.iov_base = static_cast<std::byte*>(piece.iov_base) + taken;
    piece.iov_len -= taken;
    bytes -= taken;
    if (piece.iov_len == 0) ++first_;
  }
}

void TcpLink::Pieces::Clear() {
  all_.clear();
  first_ = 0;
}

}  // namespace fenceline::internal
