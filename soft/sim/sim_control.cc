#include "soft/sim/sim_control.h"

#include <cerrno>
#include <utility>

#include "transport/base/errors.h"
#include "transport/control/address.h"

namespace fenceline::internal {
namespace {

ChannelId OtherEnd(ChannelId channel) { return ChannelId{static_cast<uint64_t>(channel) ^ 1}; }

std::string Canonical(const HostPort& address) {
  const bool is_v6 = address.host.find(':') != std::string::npos;
  return (is_v6 ? "[" + address.host + "]" : address.host) + ":" + std::to_string(address.port);
}

}  // namespace

SimControl::SimControl(std::shared_ptr<World> world, Process& process, std::string name,
                       const EngineOptions& options, Duration latency)
    : world_(std::move(world)),
      process_(process),
      name_(std::move(name)),
      secret_(options.secret),
      first_interval_(options.peer_timeout / 4),
      latency_(latency) {
  const auto lock = world_->Enter();
  process.control = this;
}

SimControl::~SimControl() {
  const auto lock = world_->Enter();
  CloseAll();
  for (News* news : inbox_) world_->news.Give(*news);
  process_.control = nullptr;
}

void SimControl::CloseAll() {
  std::erase_if(world_->listeners, [&](const auto& entry) { return entry.second == &process_; });
  while (!channels_.empty()) CloseLocked(channels_.begin()->first);
}

std::optional<Result<std::string>> SimControl::Listen(std::string_view text) {
  Result<HostPort> address = ParseAddress(text);
  if (!address.ok()) return address.status();
  const auto lock = world_->Enter();
  if (process_.dead) return Status(Code::kUnavailable, "the process has crashed");
  const bool any_port = address->port == 0;
  do {
    if (any_port) address->port = static_cast<uint16_t>(32768 | ++world_->last_port);
  } while (any_port && world_->listeners.contains(Canonical(*address)));
  std::string name = Canonical(*address);
  if (world_->listeners.emplace(name, &process_).second) return name;
  return Failure(Code::kUnavailable, "cannot listen on {}: it is in use; choose another port",
                 name);
}

Status SimControl::CheckAddress(std::string_view address) const {
  return ParseAddress(address).status();
}

ChannelId SimControl::Dial(std::string_view text) {
  const Result<HostPort> address = ParseAddress(text);
  const auto lock = world_->Enter();
  const ChannelId channel{world_->last_channel += 2};
  const std::string name = address.ok() ? Canonical(*address) : "";
  channels_[channel] = &process_;
  if (process_.lookup_time == Duration::zero()) {
    Connect(channel, name);
    return channel;
  }
  Receive(process_, NewsOf(News::Kind::kLookingUp, channel, name));
  world_->At(Later(world_->now(), process_.lookup_time), [&process = process_, channel, name] {
    SimControl* self = process.control;
    if (self == nullptr || !self->channels_.contains(channel)) return;
    self->Receive(process, self->NewsOf(News::Kind::kConnecting, channel, name));
    self->Connect(channel, name);
  });
  return channel;
}

void SimControl::Connect(ChannelId channel, const std::string& address) {
  const auto listener = world_->listeners.find(address);
  if (listener == world_->listeners.end() || process_.dead) {
    Tell(process_, NewsOf(News::Kind::kUnreachable, channel));
  } else if (listener->second->control->secret_ != secret_) {
    Tell(process_, NewsOf(News::Kind::kRefused, channel));
  } else {
    channels_[channel] = listener->second;
    Tell(*listener->second, NewsOf(News::Kind::kAccepted, OtherEnd(channel), name_));
  }
}

void SimControl::KeepAlive(ChannelId channel, Duration interval) {
  const auto lock = world_->Enter();
  Wind(channel, interval);
}

void SimControl::Wind(ChannelId channel, Duration interval) {
  if (!channels_.contains(channel)) return;
  Watchdog& watchdog = watchdogs_[channel];
  watchdog.interval = interval;
  watchdog.due = Later(Later(world_->now(), interval), interval / 4);
  Schedule(channel, watchdog);
}

void SimControl::Schedule(ChannelId channel, Watchdog& watchdog) {
  if (watchdog.due >= watchdog.looks_at) return;
  watchdog.looks_at = watchdog.due;
  world_->At(watchdog.due, [&process = process_, channel, when = watchdog.due] {
    if (process.control != nullptr) process.control->OnWatchdog(channel, when);
  });
}

void SimControl::OnWatchdog(ChannelId channel, TimePoint when) {
  const auto found = watchdogs_.find(channel);
  if (found == watchdogs_.end() || found->second.looks_at != when) return;
  Watchdog& watchdog = found->second;
  watchdog.looks_at = kNever;
  if (watchdog.due <= when) {
    // A paused process sets it again with its next heartbeat.
    if (process_.paused) return;
    Tell(*channels_.at(channel), NewsOf(News::Kind::kBusy, OtherEnd(channel)));
    watchdog.due = Later(when, watchdog.interval);
  }
  Schedule(channel, watchdog);
}

ControlNews& SimControl::NewsOf(News::Kind kind, ChannelId channel, std::string_view text) {
  News& news = world_->news.Take();
  news.kind = kind;
  news.channel = channel;
  news.text = text;
  return news;
}

void SimControl::Tell(Process& other, News& news) {
  world_->Carry(process_.machine, other.machine, world_->now() + latency_,
                [&world = *world_, &from = process_, &other, &news] {
                  if (other.control != nullptr && !other.dead) {
                    other.control->Receive(from, news);
                  } else if (news.kind == News::Kind::kAccepted && from.control != nullptr) {
                    news = {.kind = News::Kind::kUnreachable, .channel = OtherEnd(news.channel)};
                    from.control->Receive(other, news);
                  } else {
                    world.news.Give(news);
                  }
                });
}

void SimControl::Receive(Process& from, News& news) {
  if (news.kind == News::Kind::kAccepted) {
    channels_[news.channel] = &from;
    Tell(from, NewsOf(News::Kind::kDialled, OtherEnd(news.channel)));
  }
  // Until the loop has heard of the channel.
  if (news.kind == News::Kind::kAccepted || news.kind == News::Kind::kDialled) {
    Wind(news.channel, first_interval_);
  }
  inbox_.push_back(&news);
  process_.wake();
}

void SimControl::Send(ChannelId channel, std::string_view frame) {
  const auto lock = world_->Enter();
  if (const auto found = channels_.find(channel); found != channels_.end()) {
    Tell(*found->second, NewsOf(News::Kind::kFrame, OtherEnd(channel), frame));
  }
}

void SimControl::Close(ChannelId channel) {
  const auto lock = world_->Enter();
  CloseLocked(channel);
}

void SimControl::CloseLocked(ChannelId channel) {
  watchdogs_.erase(channel);
  if (const auto entry = channels_.extract(channel)) {
    Tell(*entry.mapped(), NewsOf(News::Kind::kClosed, OtherEnd(channel)));
  }
}

void SimControl::Poll(TimePoint /*now*/, Sink& sink) {
  {
    const auto lock = world_->Enter();
    if (inbox_.empty()) return;
    reading_.swap(inbox_);
  }
  Deliver(sink);
}

[[gnu::noinline]] void SimControl::Deliver(Sink& sink) {
  for (const News* each : reading_) {
    const News& news = *each;
    {
      const auto lock = world_->Enter();
      if (!channels_.contains(news.channel)) continue;
      if (news.kind >= News::Kind::kClosed) {
        channels_.erase(news.channel);
        watchdogs_.erase(news.channel);
      }
    }
    switch (news.kind) {
      case News::Kind::kLookingUp:
        sink.OnDialling(news.channel, DialStep::kAddresses, news.text);
        break;
      case News::Kind::kConnecting:
        sink.OnDialling(news.channel, DialStep::kConnection, news.text);
        break;
      case News::Kind::kBusy: sink.OnBusy(news.channel); break;
      case News::Kind::kDialled: sink.OnDialled(news.channel, {}); break;
      case News::Kind::kAccepted:
        sink.OnAccepted(news.channel, {.remote = news.text, .local_host = {}});
        break;
      case News::Kind::kFrame: sink.OnFrame(news.channel, news.text); break;
      case News::Kind::kClosed:
        sink.OnClosed(news.channel, {Code::kUnavailable, "it closed the connection"});
        break;
      case News::Kind::kUnreachable:
        sink.OnClosed(news.channel,
                      {Code::kUnavailable, "cannot connect: no simulated engine listens there",
                       ECONNREFUSED});
        break;
      case News::Kind::kRefused:
        sink.OnClosed(news.channel,
                      {Code::kRefused, "the secret differs; give client and server the same"});
        break;
    }
  }
  const auto lock = world_->Enter();
  for (News* news : reading_) world_->news.Give(*news);
  reading_.clear();
}

Duration SimControl::Arm(TimePoint /*now*/, Waits& /*descriptors*/) {
  const auto lock = world_->Enter();
  return inbox_.empty() ? world_->LongestSleep() : Duration::zero();
}

}  // namespace fenceline::internal
