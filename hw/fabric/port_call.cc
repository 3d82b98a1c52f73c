#include "hw/fabric/port_call.h"

#include <rdma/fi_cm.h>
#include <sys/epoll.h>

#include <cerrno>

namespace fenceline::internal {
namespace {

struct Previous {
  int (*close)(int);
  int (*socket)(int, int, int);
  int (*accept)(int, sockaddr*, socklen_t*);
  int (*shm_open)(const char*, int, mode_t);
  int (*connect)(int, const sockaddr*, socklen_t);
  ssize_t (*recv)(int, void*, size_t, int);
  int (*getsockname)(int, sockaddr*, socklen_t*);
  int (*epoll_wait)(int, epoll_event*, int, int);
};
Previous previous;  // NOLINT(*-non-const-global-variables)

bool IsAtLimit(int result) { return result < 0 && (errno == EMFILE || errno == ENFILE); }

template <typename Open>
int OpenWithSpare(Spares& spares, Open open) {
  const int fd = open();
  return IsAtLimit(fd) && spares.GiveUpALinks() ? open() : fd;
}

// Left in the queue, the connection would keep the listener readable.
void TurnAway(int listener, Spares& spares) {
  spares.RestoreLastResort();
  spares.GiveUpLastResort();
  const int socket = previous.accept(listener, nullptr, nullptr);
  spares.is_stuck = IsAtLimit(socket);
  if (socket >= 0) previous.close(socket);
  spares.RestoreLastResort();
}

}  // namespace

void PortCall::Redirect(ImportTable& imports) {
  imports.Redirect("close", previous.close, [](int fd) {
    if (current_ == nullptr) return previous.close(fd);
    if (current_->sockets_ != nullptr) current_->sockets_->OnClosed(fd);
    const int error = errno;
    const int result = previous.close(fd);
    current_->spares_.RestoreLastResort();
    if (result == 0) errno = error;
    return result;
  });
  RedirectOpening(imports);
  RedirectWatching(imports);
}

void PortCall::RedirectOpening(ImportTable& imports) {
  imports.Redirect("socket", previous.socket, [](int family, int type, int protocol) {
    const auto open = [&] { return previous.socket(family, type, protocol); };
    return current_ == nullptr ? open() : OpenWithSpare(current_->spares_, open);
  });
  imports.Redirect("accept", previous.accept, [](int listener, sockaddr* peer, socklen_t* size) {
    const auto open = [&] { return previous.accept(listener, peer, size); };
    if (current_ == nullptr) return open();
    const int socket = OpenWithSpare(current_->spares_, open);
    if (IsAtLimit(socket)) {
      TurnAway(listener, current_->spares_);
      errno = EAGAIN;
    }
    if (socket >= 0 && current_->sockets_ != nullptr) current_->sockets_->OnAccepted(socket);
    return socket;
  });
  // The provider closes it as soon as it is mapped.
  imports.Redirect("shm_open", previous.shm_open, [](const char* name, int flags, mode_t mode) {
    const int file = previous.shm_open(name, flags, mode);
    const bool again = current_ != nullptr && IsAtLimit(file) &&
                       (current_->spares_.GiveUpLastResort() || current_->spares_.GiveUpALinks());
    return again ? previous.shm_open(name, flags, mode) : file;
  });
}

void PortCall::RedirectWatching(ImportTable& imports) {
  imports.Redirect("connect", previous.connect, [](int socket, const sockaddr* to, socklen_t size) {
    if (current_ != nullptr && current_->sockets_ != nullptr) {
      current_->sockets_->OnDialled(socket, *to);
    }
    return previous.connect(socket, to, size);
  });
  imports.Redirect("recv", previous.recv, [](int socket, void* into, size_t room, int flags) {
    const ssize_t bytes = previous.recv(socket, into, room, flags);
    if (bytes > 0 && current_ != nullptr && current_->sockets_ != nullptr &&
        (flags & MSG_PEEK) == 0) {
      current_->sockets_->OnReceived(
          socket, {static_cast<const std::byte*>(into), static_cast<size_t>(bytes)});
    }
    return bytes;
  });
  imports.Redirect("getsockname", previous.getsockname,
                   [](int socket, sockaddr* name, socklen_t* size) {
                     if (current_ != nullptr) current_->last_named_ = socket;
                     return previous.getsockname(socket, name, size);
                   });
  imports.Redirect(
      "epoll_wait", previous.epoll_wait, [](int set, epoll_event* events, int room, int timeout) {
        if (timeout == 0 || current_ == nullptr || current_->to_interrupt_ == nullptr) {
          return previous.epoll_wait(set, events, room, timeout);
        }
        // This ends the wait at once, and the read before its next one.
        fi_cq_signal(current_->to_interrupt_);
        return previous.epoll_wait(set, events, room, 0);
      });
}

int PortCall::SocketOf(fid& endpoint) {
  sockaddr_storage name{};
  size_t size = sizeof name;
  current_->last_named_ = -1;
  return fi_getname(&endpoint, &name, &size) == 0 ? current_->last_named_ : -1;
}

ssize_t PortCall::ReadAsIfWaiting(fid_cq& queue, void* entries, size_t count) {
  // With less, its clock could tick before it gets as far as waiting.
  constexpr int kTimeoutMilliseconds = 2;
  current_->to_interrupt_ = &queue;
  const ssize_t result = fi_cq_sread(&queue, entries, count, nullptr, kTimeoutMilliseconds);
  current_->to_interrupt_ = nullptr;
  return result;
}

}  // namespace fenceline::internal
