#include "transport/control/tcp_control.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <future>
#include <map>
#include <optional>
#include <set>
#include <system_error>
#include <thread>
#include <utility>

#include "transport/base/descriptor.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/base/wire.h"
#include "transport/control/address.h"
#include "transport/control/authenticator.h"

namespace fenceline::internal {
namespace {

using namespace std::chrono_literals;

// Connections that have not proved the secret yet. Past this many, the oldest makes room.
constexpr size_t kMaxStrangers = 256;
// Unsent bytes for a peer that does not read.
constexpr size_t kMaxBacklogBytes = size_t{16} << 20;
constexpr Duration kLookupNap = 2ms;
// How long to stop accepting when the process is out of descriptors.
constexpr Duration kAcceptPause = 100ms;
constexpr size_t kLengthBytes = sizeof(uint32_t);

using Addresses = Result<std::vector<SocketAddress>>;

struct Channel {
  bool dials = false;
  std::string remote;
  Descriptor socket;
  std::future<Addresses> lookup;
  std::vector<SocketAddress> untried;  // Last first.
  bool connecting = false;
  bool wants_output = false;
  std::optional<Authenticator> authenticator;
  bool open = false;  // Authenticated, and known to the sink.
  TimePoint accepted_at;
  std::string in;
  std::string out;
  bool ended = false;
  Status failure;  // Why it ended, if the sink is to be told.
};

class TcpControl final : public ControlPlane {
 public:
  TcpControl(Secret secret, Descriptor epoll, const EngineOptions& options)
      : secret_(secret),
        may_listen_anywhere_(secret.present() || options.allow_unauthenticated),
        stranger_timeout_(options.peer_timeout),
        epoll_(std::move(epoll)) {}

  Result<std::string> Listen(std::string_view text) override {
    const Result<HostPort> parsed = ParseAddress(text);
    if (!parsed.ok()) return parsed.status();
    const Addresses addresses = Resolve(*parsed, Lookup::kMayBlock);
    if (!addresses.ok()) return addresses.status();
    Result<std::string> bound = Status();
    for (const SocketAddress& address : *addresses) {
      bound = ListenOn(address);
      // A name may have an address of a family that this machine lacks.
      const int error = bound.status().vendor_code();
      if (error != EADDRNOTAVAIL && error != EAFNOSUPPORT) break;
    }
    return bound;
  }

  Status CheckAddress(std::string_view text) const override {
    const Result<HostPort> parsed = ParseAddress(text);
    if (!parsed.ok() || parsed->port != 0) return parsed.status();
    return Failure(Code::kInvalidArgument,
                   "cannot dial '{}': give the port that the server is listening on",
                   Printable(text));
  }

  ChannelId Dial(std::string_view text) override {
    const ChannelId id{++last_id_};
    Channel& channel = channels_[id];
    channel.dials = true;
    channel.remote = text;
    const Result<HostPort> parsed = ParseAddress(text);
    if (!parsed.ok()) {
      End(id, channel, parsed.status());
    } else if (const Addresses numeric = Resolve(*parsed, Lookup::kNumericOnly); numeric.ok()) {
      Connect(id, channel, numeric);
    } else {
      StartLookup(id, channel, *parsed);
    }
    return id;
  }

  void Send(ChannelId id, std::string_view frame) override {
    Channel* channel = Find(id);
    if (channel == nullptr || !channel->open) return;
    if (channel->out.size() > kMaxBacklogBytes) {
      End(id, *channel, {Code::kUnavailable, "it stopped reading its control connection"});
      return;
    }
    Writer(channel->out)(frame);
    if (!channel->wants_output) Flush(id, *channel);
  }

  void Close(ChannelId id) override {
    if (const auto found = channels_.find(id); found != channels_.end()) {
      End(id, found->second, {});
      found->second.failure = {};
    }
  }

  void Poll(TimePoint now, Sink& sink) override {
    now_ = now;
    std::array<epoll_event, 64> ready;  // NOLINT(*-member-init): the kernel fills it.
    // Enough rounds to hear every channel once, so that none is judged silent with words unread.
    for (size_t rounds = channels_.size() / ready.size() + 1; rounds > 0; --rounds) {
      const int count = epoll_wait(epoll_.get(), ready.data(), ready.size(), 0);
      for (const epoll_event& event : std::span(ready).first(std::max(count, 0))) {
        OnReady(ChannelId{event.data.u64}, event.events, sink);
      }
      if (std::cmp_less(count, ready.size())) break;
    }
    if (!lookups_.empty()) FinishLookups();
    while (!strangers_.empty() && now >= StrangerDeadline()) {
      EvictStranger(
          Failure(Code::kUnavailable, "silent for {}", FormatDuration(stranger_timeout_)));
    }
    if (now >= resume_accepting_) WatchListeners(true);
    ReportEnded(sink);
  }

  Duration Arm(TimePoint now, Waits& descriptors) override {
    descriptors.push_back(Readable(epoll_.get()));
    if (!ended_.empty()) return {};
    const TimePoint next =
        std::min(resume_accepting_, strangers_.empty() ? kNever : StrangerDeadline());
    return std::min(Until(now, next), lookups_.empty() ? Duration::max() : kLookupNap);
  }

 private:
  Channel* Find(ChannelId id) {
    const auto found = channels_.find(id);
    return found == channels_.end() || found->second.ended ? nullptr : &found->second;
  }

  void Watch(int operation, int fd, ChannelId id, uint32_t events) {
    epoll_event event{.events = events, .data = {.u64 = static_cast<uint64_t>(id)}};
    epoll_ctl(epoll_.get(), operation, fd, &event);
  }

  static Descriptor NewSocket(const SocketAddress& address) {
    Descriptor fd(socket(address.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    const int on = 1;
    // Accepted sockets inherit both. Reuse lets a restarted server bind its old address at once.
    if (fd) setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (fd) setsockopt(fd.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    return fd;
  }

  Result<std::string> ListenOn(SocketAddress address) {
    const std::string name = address.ToString();
    if (!address.IsLoopback() && !may_listen_anywhere_) {
      return Failure(
          Code::kInvalidArgument,
          "{} can be reached from other machines, and peers are given memory keys. Set a "
          "secret (--secret-file), listen on loopback, or opt out with "
          "allow_unauthenticated (--allow-unauthenticated)",
          name);
    }
    Descriptor fd = NewSocket(address);
    if (!fd || bind(fd.get(), address.get(), address.size) != 0 ||
        listen(fd.get(), SOMAXCONN) != 0 ||
        getsockname(fd.get(), address.get(), &address.size) != 0) {
      const int error = errno;
      const Status failure = SystemFailure("cannot listen on " + name, error);
      const char* remedy = error == EADDRINUSE      ? "; stop its owner or choose another port"
                           : error == EADDRNOTAVAIL ? "; give an address of this machine"
                                                    : "";
      return Status(failure.code(), failure.message() + remedy, error);
    }
    const ChannelId id{++last_id_};
    Watch(EPOLL_CTL_ADD, fd.get(), id, EPOLLIN);
    listeners_[id] = std::move(fd);
    return address.ToString();
  }

  void WatchListeners(bool on) {
    resume_accepting_ = on ? kNever : now_ + kAcceptPause;
    for (const auto& [id, fd] : listeners_) Watch(EPOLL_CTL_MOD, fd.get(), id, on ? EPOLLIN : 0U);
  }

  // A few at a time, so that real peers in a flood get to speak before they become the oldest.
  void Accept(int listener) {
    for (int left = 16; left > 0; --left) {
      SocketAddress remote;
      Descriptor fd(accept4(listener, remote.get(), &remote.size, SOCK_NONBLOCK | SOCK_CLOEXEC));
      const bool starved = !fd && errno != EAGAIN && errno != ECONNABORTED && errno != EINTR;
      if (starved && strangers_.empty()) WatchListeners(false);
      if (!strangers_.empty() && (starved || (fd && strangers_.size() >= kMaxStrangers))) {
        EvictStranger({Code::kUnavailable, "too many connections have not identified themselves"});
      }
      if (!fd) return;
      const ChannelId id{++last_id_};
      Channel& channel = channels_[id];
      channel.remote = remote.ToString();
      channel.socket = std::move(fd);
      channel.accepted_at = now_;
      strangers_.insert(id);
      Watch(EPOLL_CTL_ADD, channel.socket.get(), id, EPOLLIN);
      channel.authenticator.emplace(secret_, false, channel.out);
      Flush(id, channel);
    }
  }

  TimePoint StrangerDeadline() const {
    return Later(channels_.at(*strangers_.begin()).accepted_at, stranger_timeout_);
  }

  void EvictStranger(const Status& reason) {
    const ChannelId id = *strangers_.begin();
    End(id, channels_.at(id), reason);
  }

  // getaddrinfo cannot be cancelled, so its thread shares nothing with us but the future.
  void StartLookup(ChannelId id, Channel& channel, const HostPort& address) {
    std::packaged_task<Addresses()> task([address] { return Resolve(address, Lookup::kMayBlock); });
    channel.lookup = task.get_future();
    try {
      std::thread(std::move(task)).detach();
      lookups_.insert(id);
    } catch (const std::system_error& error) {
      End(id, channel, SystemFailure("cannot start a name look-up", error.code().value()));
    }
  }

  void FinishLookups() {
    for (const ChannelId id : std::exchange(lookups_, {})) {
      Channel* channel = Find(id);
      if (channel == nullptr) continue;
      if (channel->lookup.wait_for(0s) == std::future_status::ready) {
        Connect(id, *channel, channel->lookup.get());
      } else {
        lookups_.insert(id);
      }
    }
  }

  void Connect(ChannelId id, Channel& channel, const Addresses& addresses) {
    if (!addresses.ok()) {
      End(id, channel, addresses.status());
      return;
    }
    channel.untried.assign(addresses->rbegin(), addresses->rend());
    ConnectToNext(id, channel, EHOSTUNREACH);
  }

  void ConnectToNext(ChannelId id, Channel& channel, int error) {
    while (!channel.untried.empty()) {
      const SocketAddress address = channel.untried.back();
      channel.untried.pop_back();
      DropSocket(channel);
      channel.socket = NewSocket(address);
      if (channel.socket && (connect(channel.socket.get(), address.get(), address.size) == 0 ||
                             errno == EINPROGRESS)) {
        channel.connecting = channel.wants_output = true;
        Watch(EPOLL_CTL_ADD, channel.socket.get(), id, EPOLLIN | EPOLLOUT);
        return;
      }
      error = errno;
    }
    End(id, channel, SystemFailure("cannot connect", error));
  }

  void OnConnected(ChannelId id, Channel& channel) {
    int error = 0;
    socklen_t size = sizeof error;
    getsockopt(channel.socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    SocketAddress local;
    SocketAddress remote;
    getsockname(channel.socket.get(), local.get(), &local.size);
    getpeername(channel.socket.get(), remote.get(), &remote.size);
    // Dialling a free local port can connect a socket to itself, which keeps the server from its
    // port.
    if (error == 0 && local.ToString() == remote.ToString()) error = ECONNREFUSED;
    if (error != 0) {
      ConnectToNext(id, channel, error);
      return;
    }
    channel.connecting = false;
    channel.authenticator.emplace(secret_, true, channel.out);
    Flush(id, channel);
  }

  void OnReady(ChannelId id, uint32_t events, Sink& sink) {
    if (const auto listener = listeners_.find(id); listener != listeners_.end()) {
      Accept(listener->second.get());
      return;
    }
    Channel* channel = Find(id);
    if (channel == nullptr) return;
    if (channel->connecting) {
      OnConnected(id, *channel);
      return;
    }
    if ((events & ~uint32_t{EPOLLOUT}) != 0) Read(id, *channel, sink);
    if ((events & EPOLLOUT) != 0 && !channel->ended) Flush(id, *channel);
  }

  // Reads up to a limit, so that one talkative peer cannot hold the loop.
  void Read(ChannelId id, Channel& channel, Sink& sink) {
    std::array<char, 16384> buffer;  // NOLINT(*-member-init): the kernel fills it.
    for (int reads = 0; reads < 16 && !channel.ended; ++reads) {
      const ssize_t count = recv(channel.socket.get(), buffer.data(), buffer.size(), 0);
      if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
      if (count <= 0) {
        End(id, channel,
            count == 0 ? Status(Code::kUnavailable, "it closed the connection")
                       : SystemFailure("the connection broke", errno));
        return;
      }
      channel.in.append(buffer.data(), count);
      if (!channel.open) Authenticate(id, channel, sink);
      if (channel.open) Deliver(id, channel, sink);
    }
  }

  void Authenticate(ChannelId id, Channel& channel, Sink& sink) {
    if (!channel.authenticator) return;
    const Status status = channel.authenticator->Advance(channel.in, channel.out);
    const bool done = channel.authenticator->done();
    Flush(id, channel);
    if (!status.ok()) End(id, channel, status);
    if (channel.ended || !done) return;
    channel.open = true;
    strangers_.erase(id);
    SocketAddress local;
    getsockname(channel.socket.get(), local.get(), &local.size);
    const Ends ends{.remote = channel.remote, .local_host = local.Host()};
    channel.dials ? sink.OnDialled(id, ends) : sink.OnAccepted(id, ends);
  }

  void Deliver(ChannelId id, Channel& channel, Sink& sink) {
    std::string_view rest = channel.in;
    while (!channel.ended && rest.size() >= kLengthBytes) {
      const size_t size = Load<uint32_t>(rest.data());
      if (size > kMaxFrameBytes) {
        End(id, channel,
            Failure(Code::kUnavailable, "it sent a control frame of {} bytes; the limit is {}",
                    size, kMaxFrameBytes));
      }
      if (channel.ended || rest.size() < kLengthBytes + size) break;
      sink.OnFrame(id, rest.substr(kLengthBytes, size));
      rest.remove_prefix(kLengthBytes + size);
    }
    channel.in.erase(0, channel.in.size() - rest.size());
  }

  // A failure is left for Read() to find, after the peer's last words.
  void Flush(ChannelId id, Channel& channel) {
    if (!channel.out.empty()) {
      const ssize_t sent =
          send(channel.socket.get(), channel.out.data(), channel.out.size(), MSG_NOSIGNAL);
      if (sent >= 0) {
        channel.out.erase(0, sent);
      } else if (errno != EAGAIN && errno != EINTR) {
        channel.out.clear();
      }
    }
    if (channel.wants_output == channel.out.empty()) {
      channel.wants_output = !channel.out.empty();
      Watch(EPOLL_CTL_MOD, channel.socket.get(), id,
            EPOLLIN | (channel.wants_output ? EPOLLOUT : 0U));
    }
  }

  // A forked child may hold a copy of the socket, so closing ours is not enough.
  void DropSocket(Channel& channel) {
    if (!channel.socket) return;
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, channel.socket.get(), nullptr);
    shutdown(channel.socket.get(), SHUT_WR);
    channel.socket = Descriptor();
  }

  // The channel itself is freed later: the sink may be reading one of its frames.
  void End(ChannelId id, Channel& channel, const Status& failure) {
    if (std::exchange(channel.ended, true)) return;
    channel.failure = failure;
    DropSocket(channel);
    strangers_.erase(id);
    ended_.push_back(id);
  }

  void ReportEnded(Sink& sink) {
    while (!ended_.empty()) {
      for (const ChannelId id : std::exchange(ended_, {})) {
        const auto entry = channels_.extract(id);
        const Channel& channel = entry.mapped();
        if (channel.failure.ok()) continue;
        if (channel.dials || channel.open) {
          sink.OnClosed(id, channel.failure);
        } else {
          sink.OnStranger(channel.remote, channel.failure);
        }
      }
    }
  }

  const Secret secret_;
  const bool may_listen_anywhere_;
  const Duration stranger_timeout_;
  Descriptor epoll_;
  TimePoint now_;
  TimePoint resume_accepting_ = kNever;
  uint64_t last_id_ = 0;
  std::map<ChannelId, Descriptor> listeners_;
  std::map<ChannelId, Channel> channels_;
  std::set<ChannelId> strangers_;  // Oldest first, as ids rise.
  std::set<ChannelId> lookups_;
  std::vector<ChannelId> ended_;
};

}  // namespace

Result<std::unique_ptr<ControlPlane>> MakeTcpControl(const EngineOptions& options) {
  const Result<Secret> secret = Secret::From(options.secret);
  if (!secret.ok()) return secret.status();
  Descriptor epoll(epoll_create1(EPOLL_CLOEXEC));
  if (!epoll) return SystemFailure("cannot create the control plane", errno);
  return {std::make_unique<TcpControl>(*secret, std::move(epoll), options)};
}

}  // namespace fenceline::internal
