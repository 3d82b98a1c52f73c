#include "transport/control/tcp_control.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/base/wire.h"
#include "transport/base/workers.h"
#include "transport/control/authenticator.h"
#include "transport/control/connector.h"
#include "transport/control/name_lookup.h"

namespace fenceline::internal {
namespace {

using namespace std::chrono_literals;

// Connections that have not proved the secret yet. Past this many, the oldest makes room.
constexpr size_t kMaxStrangers = 256;
// Unsent bytes for a peer that does not read.
constexpr size_t kMaxBacklogBytes = size_t{16} << 20;
// How long a new connection may wait for a loop that is not driven, before it hears from us.
constexpr Duration kLongestAcceptWait = 750ms;
// How long to stop accepting when the process is out of descriptors.
constexpr Duration kAcceptPause = 100ms;
constexpr size_t kLengthBytes = sizeof(uint32_t);

constexpr ChannelId kBell{0};

TimePoint Now() { return std::chrono::steady_clock::now(); }

struct Channel {
  bool dials = false;
  std::string remote;
  Descriptor socket;
  std::optional<NameLookup> lookup;
  std::optional<Connector> connector;
  std::optional<DialStep> step;  // What the sink was told last.
  std::string subject;
  bool wants_output = false;
  std::optional<Authenticator> authenticator;
  bool open = false;  // Authenticated, and known to the sink.
  TimePoint accepted_at;
  Duration keep_alive{};
  TimePoint alarm_at = kNever;
  std::string in;
  std::string out;
  bool ended = false;
  Status failure;  // Why it ended, if the sink is to be told.
};

// The mutex is shared with one thread, which stands in while the loop is not driven. It is never
// held while the sink runs, as that may take long.
class TcpControl final : public ControlPlane {
 public:
  TcpControl(Secret secret, Descriptor epoll, Descriptor bell, const EngineOptions& options)
      : secret_(secret),
        may_listen_anywhere_(secret.present() || options.allow_unauthenticated),
        stranger_timeout_(options.peer_timeout),
        epoll_(std::move(epoll)),
        bell_(std::make_shared<const Descriptor>(std::move(bell))) {
    Watch(EPOLL_CTL_ADD, bell_->get(), kBell, EPOLLIN);
  }

  ~TcpControl() override {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    alarm_.notify_one();
    // A child that was forked a moment ago may not have dropped its copy yet.
    for (const auto& [id, fd] : listeners_) shutdown(fd.get(), SHUT_RDWR);
  }

  std::optional<Result<std::string>> Listen(std::string_view text) override {
    const Result<HostPort> parsed = ParseAddress(text);
    if (!parsed.ok()) return parsed.status();
    const std::scoped_lock lock(mutex_);
    const auto lookup = listen_lookups_.try_emplace(std::string(text), *parsed, bell_).first;
    const std::optional<Addresses> addresses = lookup->second.Take();
    if (!addresses) return std::nullopt;
    listen_lookups_.erase(lookup);
    if (!addresses->ok()) return addresses->status();
    Result<std::string> bound = Status();
    for (const SocketAddress& address : **addresses) {
      bound = ListenOn(address);
      // A name may have an address of a family that this machine lacks.
      const int error = bound.status().vendor_code();
      if (error != EADDRNOTAVAIL && error != EAFNOSUPPORT) break;
    }
    if (bound.ok()) RouseStandIn({});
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
    const std::scoped_lock lock(mutex_);
    const ChannelId id{++last_id_};
    Channel& channel = channels_[id];
    channel.dials = true;
    channel.remote = text;
    const Result<HostPort> parsed = ParseAddress(text);
    if (parsed.ok()) {
      channel.subject = Printable(parsed->host);
      channel.lookup.emplace(*parsed, bell_);
      dialling_.insert(id);
      next_dial_step_ = {};
    } else {
      End(id, channel, parsed.status());
    }
    return id;
  }

  void Send(ChannelId id, std::string_view frame) override {
    const std::scoped_lock lock(mutex_);
    Channel* channel = Find(id);
    if (channel == nullptr || !channel->open) return;
    if (channel->out.size() > kMaxBacklogBytes) {
      End(id, *channel, {Code::kUnavailable, "it stopped reading its control connection"});
      return;
    }
    Writer(channel->out)(frame);
    if (!channel->wants_output) Flush(id, *channel);
  }

  void KeepAlive(ChannelId id, Duration interval) override {
    const std::scoped_lock lock(mutex_);
    Channel* channel = Find(id);
    if (channel == nullptr || !channel->open) return;
    channel->keep_alive = interval;
    channel->alarm_at = Later(Later(Now(), interval), interval / 4);
    RouseStandIn(channel->alarm_at);
  }

  void Close(ChannelId id) override {
    const std::scoped_lock lock(mutex_);
    if (const auto found = channels_.find(id); found != channels_.end()) {
      End(id, found->second, {});
      found->second.failure = {};
    }
  }

  void Poll(TimePoint now, Sink& sink) override {
    const std::scoped_lock lock(mutex_);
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
    if (now >= next_dial_step_) AdvanceDials(sink);
    while (!strangers_.empty() && now >= StrangerDeadline()) {
      EvictStranger(Failure(Code::kUnavailable, "silent for {}", RoundDuration(stranger_timeout_)));
    }
    if (now >= resume_accepting_) WatchListeners(true);
    ReportEnded(sink);
  }

  Duration Arm(TimePoint now, Waits& descriptors) override {
    const std::scoped_lock lock(mutex_);
    descriptors.push_back(Readable(epoll_.get()));
    if (!ended_.empty()) return {};
    return Until(now, std::min({resume_accepting_, next_dial_step_,
                                strangers_.empty() ? kNever : StrangerDeadline()}));
  }

 private:
  template <typename Call>
  void Unlocked(const Call& call) {
    mutex_.unlock();
    call();
    mutex_.lock();
  }

  // If the system has no thread to give now, the next heartbeat asks again.
  void RouseStandIn(TimePoint needed_at) {
    if (!has_stand_in_) {
      Callback<void()> job = [this] { StandIn(); };
      has_stand_in_ = stand_in_.TryRun(job);
    }
    if (needed_at < stand_in_wakes_at_) alarm_.notify_one();
  }

  // It shows that the process lives: by an empty frame to each peer, and by our opening to whoever
  // dials.
  void StandIn() {
    const Duration accept_wait = std::min(kLongestAcceptWait, stranger_timeout_ / 4);
    std::unique_lock lock(mutex_);
    while (!stopping_) {
      const TimePoint now = Now();
      for (const auto& [id, fd] : listeners_) {
        if (now - now_ >= accept_wait / 2) Accept(fd.get(), now, kMaxStrangers);
      }
      stand_in_wakes_at_ = now + (listeners_.empty() ? Duration(1h) : accept_wait);
      for (auto& [id, channel] : channels_) {
        if (channel.ended) continue;
        if (now >= channel.alarm_at) {
          if (channel.out.empty()) Writer(channel.out)(std::string_view());
          Flush(id, channel);
          channel.alarm_at = Later(now, channel.keep_alive);
        }
        stand_in_wakes_at_ = std::min(stand_in_wakes_at_, channel.alarm_at);
      }
      alarm_.wait_until(lock, stand_in_wakes_at_);
    }
  }

  Channel* Find(ChannelId id) {
    const auto found = channels_.find(id);
    return found == channels_.end() || found->second.ended ? nullptr : &found->second;
  }

  void Watch(int operation, int fd, ChannelId id, uint32_t events) {
    epoll_event event{.events = events, .data = {.u64 = static_cast<uint64_t>(id)}};
    epoll_ctl(epoll_.get(), operation, fd, &event);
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

  // Returns false if there was no descriptor for a connection.
  bool Accept(int listener, TimePoint now, size_t most) {
    for (size_t left = most; left > 0; --left) {
      SocketAddress remote;
      Descriptor fd = Descriptor::Uninherited([&] {
        return accept4(listener, remote.get(), &remote.size, SOCK_NONBLOCK | SOCK_CLOEXEC);
      });
      // The kernel looks for a descriptor before it looks for a connection.
      const bool failed = !fd && errno != EAGAIN && errno != ECONNABORTED && errno != EINTR;
      pollfd waiting = Readable(listener);
      const bool starved = failed && poll(&waiting, 1, 0) > 0;
      if (starved && strangers_.empty()) return false;
      if (!strangers_.empty() && (starved || (fd && strangers_.size() >= kMaxStrangers))) {
        EvictStranger({Code::kUnavailable, "too many connections have not identified themselves"});
      }
      if (!fd) return true;
      const ChannelId id{++last_id_};
      Channel& channel = channels_[id];
      channel.remote = remote.ToString();
      channel.socket = std::move(fd);
      channel.accepted_at = now;
      strangers_.insert(id);
      Watch(EPOLL_CTL_ADD, channel.socket.get(), id, EPOLLIN);
      channel.authenticator.emplace(secret_, false, channel.out);
      Flush(id, channel);
    }
    return true;
  }

  TimePoint StrangerDeadline() const {
    return Later(channels_.at(*strangers_.begin()).accepted_at, stranger_timeout_);
  }

  void EvictStranger(const Status& reason) {
    const ChannelId id = *strangers_.begin();
    End(id, channels_.at(id), reason);
  }

  void TellStep(ChannelId id, Channel& channel, DialStep step, std::string subject, Sink& sink) {
    if (channel.step == step && channel.subject == subject) return;
    channel.step = step;
    channel.subject = std::move(subject);
    Unlocked([&] { sink.OnDialling(id, step, channel.subject); });
  }

  void AdvanceDials(Sink& sink) {
    next_dial_step_ = kNever;
    for (const ChannelId id : std::set(dialling_)) {
      if (Channel* channel = Find(id)) AdvanceDial(id, *channel, sink);
    }
  }

  void AdvanceDial(ChannelId id, Channel& channel, Sink& sink) {
    if (channel.lookup) {
      std::optional<Addresses> addresses = channel.lookup->Take();
      if (!addresses) return TellStep(id, channel, DialStep::kAddresses, channel.subject, sink);
      channel.lookup.reset();
      if (!addresses->ok()) return End(id, channel, addresses->status());
      channel.connector.emplace(std::move(**addresses), epoll_.get(), static_cast<uint64_t>(id));
    }
    Result<Descriptor> socket = channel.connector->Advance(now_);
    if (!socket.ok()) return End(id, channel, socket.status());
    std::string address = channel.connector->address();
    if (!*socket) {
      next_dial_step_ = std::min(next_dial_step_, channel.connector->next_try());
      return TellStep(id, channel, DialStep::kConnection, std::move(address), sink);
    }
    dialling_.erase(id);
    channel.connector.reset();
    channel.socket = std::move(*socket);
    channel.wants_output = true;
    channel.authenticator.emplace(secret_, true, channel.out);
    Flush(id, channel);
    TellStep(id, channel, DialStep::kOpening, std::move(address), sink);
  }

  void OnReady(ChannelId id, uint32_t events, Sink& sink) {
    if (id == kBell) {
      eventfd_t rings = 0;
      eventfd_read(bell_->get(), &rings);
      next_dial_step_ = {};
      return;
    }
    if (const auto listener = listeners_.find(id); listener != listeners_.end()) {
      // A few at a time, so that real peers in a flood get to speak before they become the oldest.
      if (!Accept(listener->second.get(), now_, 16)) WatchListeners(false);
      return;
    }
    Channel* channel = Find(id);
    if (channel == nullptr) return;
    if (channel->connector) return AdvanceDial(id, *channel, sink);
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
            count == 0 ? Status(Code::kUnavailable, channel.open || !channel.dials
                                                        ? "it closed the connection"
                                                        : "it took the connection, and closed it "
                                                          "during the handshake")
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
    if (channel.ended) return;
    if (!done) {
      if (channel.dials) TellStep(id, channel, DialStep::kProof, channel.subject, sink);
      return;
    }
    channel.open = true;
    strangers_.erase(id);
    SocketAddress local;
    getsockname(channel.socket.get(), local.get(), &local.size);
    const Ends ends{.remote = channel.remote, .local_host = local.Host()};
    Unlocked([&] { channel.dials ? sink.OnDialled(id, ends) : sink.OnAccepted(id, ends); });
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
      Unlocked(
          [&] { size > 0 ? sink.OnFrame(id, rest.substr(kLengthBytes, size)) : sink.OnBusy(id); });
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

  // A child that was forked a moment ago may not have dropped its copy yet.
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
    channel.connector.reset();
    dialling_.erase(id);
    strangers_.erase(id);
    ended_.push_back(id);
  }

  void ReportEnded(Sink& sink) {
    while (!ended_.empty()) {
      for (const ChannelId id : std::exchange(ended_, {})) {
        const auto entry = channels_.extract(id);
        const Channel& channel = entry.mapped();
        if (channel.failure.ok()) continue;
        Unlocked([&] {
          channel.dials || channel.open ? sink.OnClosed(id, channel.failure)
                                        : sink.OnStranger(channel.remote, channel.failure);
        });
      }
    }
  }

  const Secret secret_;
  const bool may_listen_anywhere_;
  const Duration stranger_timeout_;
  const Descriptor epoll_;
  const std::shared_ptr<const Descriptor> bell_;
  std::mutex mutex_;
  TimePoint now_;
  TimePoint resume_accepting_ = kNever;
  uint64_t last_id_ = 0;
  std::map<ChannelId, Descriptor> listeners_;
  std::map<ChannelId, Channel> channels_;
  std::set<ChannelId> strangers_;  // Oldest first, as ids rise.
  std::set<ChannelId> dialling_;   // Not connected yet.
  TimePoint next_dial_step_ = kNever;
  std::map<std::string, NameLookup> listen_lookups_;
  std::vector<ChannelId> ended_;

  bool has_stand_in_ = false;
  bool stopping_ = false;
  TimePoint stand_in_wakes_at_;
  std::condition_variable alarm_;
  Workers stand_in_{1, "fenceline-alive"};  // Last, so that its thread ends first.
};

}  // namespace

Result<std::unique_ptr<ControlPlane>> MakeTcpControl(const EngineOptions& options) {
  const Result<Secret> secret = Secret::From(options.secret);
  if (!secret.ok()) return secret.status();
  Descriptor epoll = Descriptor::Uninherited([] { return epoll_create1(EPOLL_CLOEXEC); });
  Descriptor bell;
  if (epoll) bell = Descriptor::Uninherited([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
  if (!bell) return SystemFailure("cannot create the control plane", errno);
  return {std::make_unique<TcpControl>(*secret, std::move(epoll), std::move(bell), options)};
}

}  // namespace fenceline::internal
