#include "transport/control/connector.h"

#include <poll.h>
#include <sys/epoll.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "transport/base/errors.h"

namespace fenceline::internal {
namespace {

constexpr Duration kHeadStart = std::chrono::milliseconds(200);

// EINPROGRESS while it is still connecting.
int ErrorOf(int socket) {
  pollfd wait{.fd = socket, .events = POLLOUT, .revents = 0};
  if (poll(&wait, 1, 0) <= 0) return EINPROGRESS;
  int error = 0;
  socklen_t size = sizeof error;
  getsockopt(socket, SOL_SOCKET, SO_ERROR, &error, &size);
  SocketAddress local;
  SocketAddress remote;
  getsockname(socket, local.get(), &local.size);
  getpeername(socket, remote.get(), &remote.size);
  // Dialling a free local port can connect a socket to itself, which keeps the server from its
  // port.
  return error == 0 && local.ToString() == remote.ToString() ? ECONNREFUSED : error;
}

}  // namespace

Connector::Connector(std::vector<SocketAddress> addresses, int epoll, uint64_t key)
    : untried_(std::move(addresses)), epoll_(epoll), key_(key) {
  for (auto next = untried_.begin(); next != untried_.end(); ++next) {
    const auto other = std::find_if(next, untried_.end(), [&](const SocketAddress& address) {
      return address.storage.ss_family != next->storage.ss_family;
    });
    if (other != untried_.end()) std::rotate(next + 1, other, other + 1);
  }
  std::ranges::reverse(untried_);
}

Result<Descriptor> Connector::Advance(TimePoint now) {
  for (auto attempt = attempts_.begin(); attempt != attempts_.end();) {
    const int error = ErrorOf(attempt->socket.get());
    if (error == 0) {
      address_ = attempt->address;
      return std::move(attempt->socket);
    }
    if (error != EINPROGRESS) NoteFailure(attempt->address, error);
    attempt = error == EINPROGRESS ? attempt + 1 : attempts_.erase(attempt);
  }
  while (now >= next_try()) TryNext(now);
  if (attempts_.empty()) return failure_;
  return Descriptor();
}

void Connector::TryNext(TimePoint now) {
  SocketAddress address = untried_.back();
  untried_.pop_back();
  address_ = address.ToString();
  Descriptor socket = NewSocket(address);
  if (!socket ||
      (connect(socket.get(), address.get(), address.size) != 0 && errno != EINPROGRESS)) {
    return NoteFailure(address_, errno);
  }
  epoll_event event{.events = EPOLLIN | EPOLLOUT, .data = {.u64 = key_}};
  epoll_ctl(epoll_, EPOLL_CTL_ADD, socket.get(), &event);
  attempts_.push_back({.socket = std::move(socket), .address = address_});
  next_try_ = now + kHeadStart;
}

// A refusal comes from the host itself, and so says more than a family that has no route.
void Connector::NoteFailure(const std::string& address, int error) {
  next_try_ = {};
  if (failure_.vendor_code() == ECONNREFUSED) return;
  const Status failure = SystemFailure("cannot connect to " + address, error);
  const char* remedy =
      error == ECONNREFUSED ? "; nothing listens there, so start the server or check the port" : "";
  failure_ = {failure.code(), failure.message() + remedy, error};
}

}  // namespace fenceline::internal
