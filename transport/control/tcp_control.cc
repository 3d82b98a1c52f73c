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
#include "transport/base/workers.h"
#include "transport/control/connection.h"

namespace fenceline::internal {
namespace {

using namespace std::chrono_literals;

// Connections that have not proved the secret yet. Past this many, the oldest makes room. As
// many again may claim to be a link's, and wait for a loop that is not driven.
constexpr size_t kMaxStrangers = 256;
// How long a step of a handshake may wait for a loop that is not driven.
constexpr Duration kLongestHandshakeWait = 750ms;
// How long to stop accepting when the process is out of descriptors.
constexpr Duration kAcceptPause = 100ms;

constexpr ChannelId kBell{0};

TimePoint Now() { return std::chrono::steady_clock::now(); }

Status TooManyStrangers() {
  return {Code::kUnavailable, "too many connections have not identified themselves"};
}

struct Channel {
  ControlConnection connection;
  TimePoint expires_at = kNever;         // While it is a stranger.
  TimePoint busy_at = TimePoint::min();  // When its peer last said that it was.
  Duration keep_alive = {};
  TimePoint alarm_at = kNever;
  // What the sink knows.
  std::optional<std::pair<DialStep, std::string>> told_step = {};
  bool told_open = false;
  bool closed_by_sink = false;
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
    channels_.emplace(id, Channel{.connection = {SettingFor(id), text, bell_, Now()}});
    dialling_.insert(id);
    next_dial_step_ = {};
    RouseStandIn(Now() + handshake_wait());
    return id;
  }

  void Send(ChannelId id, std::string_view frame) override {
    const std::scoped_lock lock(mutex_);
    const auto found = channels_.find(id);
    if (found == channels_.end()) return;
    found->second.connection.Send(frame);
    if (found->second.connection.end()) has_news_.insert(id);
  }

  void KeepAlive(ChannelId id, Duration interval) override {
    const std::scoped_lock lock(mutex_);
    const auto found = channels_.find(id);
    if (found == channels_.end() || !found->second.connection.open()) return;
    found->second.keep_alive = interval;
    found->second.alarm_at = Later(Later(Now(), interval), interval / 4);
    RouseStandIn(found->second.alarm_at);
  }

  // The channel itself is freed later: the sink may be reading one of its frames.
  void Close(ChannelId id) override {
    const std::scoped_lock lock(mutex_);
    const auto found = channels_.find(id);
    if (found == channels_.end()) return;
    found->second.closed_by_sink = true;
    End(id, {});
  }

  void Poll(TimePoint now, Sink& sink) override {
    const std::scoped_lock lock(mutex_);
    now_ = now;
    std::array<epoll_event, 64> ready;  // NOLINT(*-member-init): the kernel fills it.
    // Enough rounds to hear every channel once, so that none is judged silent with words unread.
    for (size_t rounds = channels_.size() / ready.size() + 1; rounds > 0; --rounds) {
      const int count = epoll_wait(epoll_.get(), ready.data(), ready.size(), 0);
      for (const epoll_event& event : std::span(ready).first(std::max(count, 0))) {
        OnReady(ChannelId{event.data.u64});
      }
      if (std::cmp_less(count, ready.size())) break;
    }
    if (now >= next_dial_step_) AdvanceDials(now);
    if (now >= next_expiry_) {
      ReportNews(sink);  // It shows who is busy.
      ExpireStrangers();
    }
    if (now >= resume_accepting_) WatchListeners(true);
    ReportNews(sink);
  }

  Duration Arm(TimePoint now, Waits& descriptors) override {
    const std::scoped_lock lock(mutex_);
    descriptors.push_back(Readable(epoll_.get()));
    if (!has_news_.empty()) return {};
    return Until(now, std::min({resume_accepting_, next_dial_step_,
                                strangers_.empty() ? kNever : next_expiry_}));
  }

 private:
  Duration handshake_wait() const { return std::min(kLongestHandshakeWait, stranger_timeout_ / 4); }

  ControlConnection::Setting SettingFor(ChannelId id) {
    return {.secret = secret_,
            .names = names_,
            .epoll = epoll_.get(),
            .key = static_cast<uint64_t>(id)};
  }

  // If the system has no thread to give now, the next heartbeat asks again.
  void RouseStandIn(TimePoint needed_at) {
    if (!has_stand_in_) {
      Callback<void()> job = [this] { StandIn(); };
      has_stand_in_ = stand_in_.TryRun(job);
    }
    if (needed_at < stand_in_wakes_at_) alarm_.notify_one();
  }

  // It shows that the process lives: it finishes handshakes, and sends each peer empty frames.
  void StandIn() {
    std::unique_lock lock(mutex_);
    while (!stopping_) {
      const TimePoint now = Now();
      if (now - now_ >= handshake_wait() / 2) AdvanceHandshakes(now);
      const bool expects_handshakes = !listeners_.empty() || !dialling_.empty();
      stand_in_wakes_at_ = now + (expects_handshakes ? handshake_wait() : Duration(1h));
      for (auto& [id, channel] : channels_) {
        if (now >= channel.alarm_at) {
          if (!channel.connection.has_unsent_bytes()) channel.connection.Send({});
          channel.alarm_at = Later(now, channel.keep_alive);
        }
        stand_in_wakes_at_ = std::min(stand_in_wakes_at_, channel.alarm_at);
      }
      alarm_.wait_until(lock, stand_in_wakes_at_);
    }
  }

  void AdvanceHandshakes(TimePoint now) {
    for (const auto& [id, fd] : listeners_) Accept(fd.get(), now, kMaxStrangers);
    for (const ChannelId id : std::set(strangers_)) Advance(id, now);
    AdvanceDials(now);
    // The loop may only be asleep, and would not see what was read here.
    if (!has_news_.empty()) eventfd_write(bell_->get(), 1);
  }

  void AdvanceDials(TimePoint now) {
    next_dial_step_ = kNever;
    for (const ChannelId id : std::set(dialling_)) Advance(id, now);
  }

  void Advance(ChannelId id, TimePoint now) {
    Channel& channel = channels_.at(id);
    ControlConnection& connection = channel.connection;
    const bool was_open = connection.open();
    connection.Advance(now);
    has_news_.insert(id);
    next_dial_step_ = std::min(next_dial_step_, connection.next_try());
    if (connection.link_token() && strangers_.erase(id) > 0) {
      waiting_links_.insert(id);
      if (waiting_links_.size() > kMaxStrangers) End(*waiting_links_.begin(), TooManyStrangers());
    }
    if (was_open || (!connection.open() && !connection.end())) return;
    strangers_.erase(id);
    dialling_.erase(id);
    // Until the loop has heard of it.
    channel.keep_alive = stranger_timeout_ / 4;
    channel.alarm_at = now + channel.keep_alive;
  }

  void End(ChannelId id, const Status& reason) {
    channels_.at(id).connection.End(reason);
    strangers_.erase(id);
    waiting_links_.erase(id);
    dialling_.erase(id);
    has_news_.insert(id);
  }

  void OnReady(ChannelId id) {
    if (id == kBell) {
      eventfd_t rings = 0;
      eventfd_read(bell_->get(), &rings);
      next_dial_step_ = {};
    } else if (const auto listener = listeners_.find(id); listener != listeners_.end()) {
      // A few at a time, so that real peers in a flood get to speak before they become the oldest.
      if (!Accept(listener->second.get(), now_, 16)) WatchListeners(false);
    } else if (channels_.contains(id)) {
      Advance(id, now_);
    }
  }

  void ReportNews(Sink& sink) {
    while (!has_news_.empty()) Report(has_news_.extract(has_news_.begin()).value(), sink);
  }

  void HandOver(ChannelId id, Sink& sink) {
    waiting_links_.erase(id);
    auto channel = channels_.extract(id);
    ControlConnection& connection = channel.mapped().connection;
    Descriptor socket = connection.TakeSocket();
    mutex_.unlock();
    if (!sink.OnLinkSocket(socket, connection.link_token().value())) {
      sink.OnStranger(connection.ends().remote,
                      {Code::kUnavailable, "it asked for a link that nobody here expects"});
    }
    mutex_.lock();
  }

  void Report(ChannelId id, Sink& sink) {
    const auto found = channels_.find(id);
    if (found == channels_.end()) return;
    Channel& channel = found->second;
    ControlConnection& connection = channel.connection;
    if (connection.link_token() && !connection.end()) return HandOver(id, sink);
    const auto tell = [&](const auto& call) {
      if (channel.closed_by_sink) return;
      mutex_.unlock();
      call();
      mutex_.lock();
    };
    const bool dials = connection.dials();
    if (dials && !channel.told_open) {
      const std::pair step(connection.step(), connection.subject());
      if (std::exchange(channel.told_step, step) != step) {
        tell([&] { sink.OnDialling(id, step.first, step.second); });
      }
    }
    // Once it is open, the other thread only sends.
    if (connection.open() && !std::exchange(channel.told_open, true)) {
      const Ends& ends = connection.ends();
      tell([&] { dials ? sink.OnDialled(id, ends) : sink.OnAccepted(id, ends); });
    }
    while (const std::optional<std::string_view> frame = connection.NextFrame()) {
      if (frame->empty()) channel.busy_at = now_;
      tell([&] { frame->empty() ? sink.OnBusy(id) : sink.OnFrame(id, *frame); });
    }
    if (const std::optional<Status> end = connection.end()) {
      tell([&] {
        dials || channel.told_open ? sink.OnClosed(id, *end)
                                   : sink.OnStranger(connection.ends().remote, *end);
      });
      channels_.erase(id);
    }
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
        End(*strangers_.begin(), TooManyStrangers());
      }
      if (!fd) return true;
      const ChannelId id{++last_id_};
      channels_.emplace(id,
                        Channel{.connection = {SettingFor(id), std::move(fd), remote.ToString()},
                                .expires_at = Later(now, stranger_timeout_)});
      next_expiry_ = std::min(next_expiry_, Later(now, stranger_timeout_));
      strangers_.insert(id);
    }
    return true;
  }

  void ExpireStrangers() {
    next_expiry_ = kNever;
    for (const ChannelId id : std::set(strangers_)) {
      Channel& stranger = channels_.at(id);
      if (now_ >= stranger.expires_at && MayBeABusyPeersLink(stranger.connection)) {
        stranger.expires_at = Later(now_, stranger_timeout_);
      }
      if (now_ < stranger.expires_at) {
        next_expiry_ = std::min(next_expiry_, stranger.expires_at);
      } else {
        End(id, Failure(Code::kUnavailable, "silent for {}", RoundDuration(stranger_timeout_)));
      }
    }
  }

  // A link gives its token only when its loop is next driven.
  bool MayBeABusyPeersLink(const ControlConnection& stranger) const {
    const auto host = [](const ControlConnection& connection) {
      const std::string_view remote = connection.ends().remote;
      return remote.substr(0, remote.rfind(':'));
    };
    return stranger.is_silent() && std::ranges::any_of(channels_, [&](const auto& entry) {
             const Channel& peer = entry.second;
             return now_ < Later(peer.busy_at, stranger_timeout_) &&
                    host(peer.connection) == host(stranger);
           });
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
  RecentNames names_;
  std::map<ChannelId, Descriptor> listeners_;
  std::map<ChannelId, Channel> channels_;
  std::set<ChannelId> strangers_;  // Oldest first, as ids rise.
  TimePoint next_expiry_ = kNever;
  std::set<ChannelId> waiting_links_;
  std::set<ChannelId> dialling_;  // Not open yet.
  TimePoint next_dial_step_ = kNever;
  std::map<std::string, NameLookup> listen_lookups_;
  std::set<ChannelId> has_news_;  // For the sink.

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
