#include "transport/control/connection.h"

#include <sys/epoll.h>

#include <array>
#include <cerrno>
#include <utility>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/base/wire.h"
#include "transport/device.h"

namespace fenceline::internal {
namespace {

// Unsent bytes for a peer that does not read.
constexpr size_t kMaxBacklogBytes = size_t{16} << 20;
constexpr size_t kLengthBytes = sizeof(uint32_t);

}  // namespace

ControlConnection::ControlConnection(const Setting& setting, std::string_view address,
                                     std::shared_ptr<const Descriptor> bell, TimePoint now)
    : setting_(setting), dials_(true), ends_{.remote = std::string(address), .local_host = {}} {
  const Result<HostPort> parsed = ParseAddress(address);
  if (!parsed.ok()) {
    End(parsed.status());
    return;
  }
  subject_ = Printable(parsed->host);
  const std::vector<SocketAddress>* known = setting_.names.Find(ends_.remote, now);
  name_was_known_ = known != nullptr;
  name_was_known_ ? lookup_.emplace(*known) : lookup_.emplace(*parsed, std::move(bell));
}

ControlConnection::ControlConnection(const Setting& setting, Descriptor accepted,
                                     std::string remote)
    : setting_(setting), dials_(false), ends_{.remote = std::move(remote), .local_host = {}} {
  BeginHandshake(std::move(accepted));
}

void ControlConnection::Advance(TimePoint now) {
  if (lookup_ || connector_) Connect(now);
  if (socket_) Read();
  if (socket_) Flush();
}

void ControlConnection::Connect(TimePoint now) {
  if (lookup_) {
    std::optional<Addresses> addresses = lookup_->Take();
    if (!addresses) return;
    lookup_.reset();
    if (!addresses->ok()) return End(addresses->status());
    if (!name_was_known_) setting_.names.Note(ends_.remote, **addresses, now);
    connector_.emplace(std::move(**addresses), setting_.epoll, setting_.key);
    step_ = DialStep::kConnection;
  }
  Result<Descriptor> socket = connector_.value().Advance(now);
  subject_ = connector_.value().address();
  if (!socket.ok()) return End(socket.status());
  if (!*socket) return;
  ends_.reached = subject_;
  connector_.reset();
  step_ = DialStep::kOpening;
  BeginHandshake(std::move(*socket));
}

void ControlConnection::BeginHandshake(Descriptor socket) {
  socket_ = std::move(socket);
  SocketAddress local;
  getsockname(socket_.get(), local.get(), &local.size);
  ends_.local_host = local.Host();
  Watch(dials_ ? EPOLL_CTL_MOD : EPOLL_CTL_ADD);
  if (!dials_) return;
  authenticator_.emplace(setting_.secret, dials_, out_);
  Flush();
}

// Up to a limit, so that one talkative peer cannot hold the loop.
void ControlConnection::Read() {
  in_.erase(0, std::exchange(consumed_, 0));
  std::array<char, 16384> buffer;  // NOLINT(*-member-init): the kernel fills it.
  for (int reads = 0; reads < 16 && socket_ && !link_token_; ++reads) {
    const ssize_t count = recv(socket_.get(), buffer.data(), buffer.size(), 0);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (count < 0) return End(SystemFailure("the connection broke", errno));
    if (count == 0) {
      return End({Code::kUnavailable,
                  open_ || !dials_ ? "it closed the connection"
                                   : "it took the connection, and closed it in the handshake"});
    }
    in_.append(buffer.data(), count);
    if (!authenticator_) Identify();
    if (authenticator_ && !open_) Authenticate();
  }
}

// The side that is dialled says nothing until it knows whether a control plane or a device calls.
void ControlConnection::Identify() {
  if (!kLinkOpening.starts_with(std::string_view(in_).substr(0, kLinkOpening.size()))) {
    authenticator_.emplace(setting_.secret, dials_, out_);
  } else if (in_.size() >= kLinkOpening.size() + kLinkTokenBytes) {
    // A link sends nothing more before it is answered, so what has more is no token.
    link_token_ = in_.substr(kLinkOpening.size());
    Watch(EPOLL_CTL_DEL);
  }
}

void ControlConnection::Authenticate() {
  const Status status = authenticator_.value().Advance(in_, out_);
  Flush();
  if (!status.ok()) return End(status);
  step_ = DialStep::kProof;
  open_ = authenticator_.value().done();
}

std::optional<std::string_view> ControlConnection::NextFrame() {
  const std::string_view rest = std::string_view(in_).substr(consumed_);
  if (!open_ || rest.size() < kLengthBytes) return std::nullopt;
  const size_t size = Load<uint32_t>(rest.data());
  if (size > kMaxFrameBytes) {
    End(Failure(Code::kUnavailable, "it sent a control frame of {} bytes; the limit is {}", size,
                kMaxFrameBytes));
    return std::nullopt;
  }
  if (rest.size() < kLengthBytes + size) return std::nullopt;
  consumed_ += kLengthBytes + size;
  return rest.substr(kLengthBytes, size);
}

void ControlConnection::Send(std::string_view frame) {
  if (!open_ || end_) return;
  if (out_.size() > kMaxBacklogBytes) {
    return End({Code::kUnavailable, "it stopped reading its control connection"});
  }
  Writer{out_}(frame);
  Flush();
}

// A failure is left for Read() to find, after the peer's last words.
void ControlConnection::Flush() {
  if (!out_.empty()) {
    const ssize_t sent = send(socket_.get(), out_.data(), out_.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      out_.erase(0, sent);
    } else if (errno != EAGAIN && errno != EINTR) {
      out_.clear();
    }
  }
  if (std::exchange(wants_output_, !out_.empty()) != !out_.empty()) Watch(EPOLL_CTL_MOD);
}

void ControlConnection::Watch(int operation) {
  epoll_event event{.events = EPOLLIN | (wants_output_ ? EPOLLOUT : 0U),
                    .data = {.u64 = setting_.key}};
  epoll_ctl(setting_.epoll, operation, socket_.get(), &event);
}

void ControlConnection::End(const Status& reason) {
  if (end_) return;
  end_ = reason;
  lookup_.reset();
  connector_.reset();
  if (!socket_) return;
  // A child that was forked a moment ago may not have dropped its copy yet.
  epoll_ctl(setting_.epoll, EPOLL_CTL_DEL, socket_.get(), nullptr);
  shutdown(socket_.get(), SHUT_WR);
  socket_ = Descriptor();
}

}  // namespace fenceline::internal
