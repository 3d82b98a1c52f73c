#include "check/peer.h"

#include <fenceline/version.h>

#include <algorithm>
#include <thread>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/base/wire.h"

namespace fenceline::check {
namespace {

using namespace std::chrono_literals;

// The ends run in step, so they must run the same code.
constexpr std::string_view kProgram = "fenceline check";
constexpr Duration kSilence = 10s;
constexpr Duration kLongestNap = 2ms;
constexpr Duration kDialPause = 100ms;
// No end gets this far ahead of the other.
constexpr size_t kMaxNotes = 64;

// The rails open their devices themselves, and this one costs nothing.
std::unique_ptr<ControlPlane> OpenControl(const EngineOptions& trust) {
  return OpenParts(ParseDeviceName("tcp").value(), trust).value().control;
}

std::string FamiliesOf(DeviceName name) {
  for (RailName& rail : name.rails) rail.detail.clear();
  return name.ToString();
}

}  // namespace

Peer::Peer(const Options& options)
    : options_(options),
      control_(OpenControl(options.trust)),
      address_(options.address()),
      notes_(options.device.rails.size()) {
  const TimePoint limit = Later(Now(), options.wait);
  if (options.role == Role::kListener) {
    Listen(limit);
  } else if (const Status status = control_->CheckAddress(address_); !status.ok()) {
    throw Error(status);
  }
  Meet(limit);
  Greet();
}

void Peer::Listen(TimePoint limit) {
  for (; Now() < limit; std::this_thread::sleep_for(kLongestNap)) {
    if (const auto bound = control_->Listen(address_)) {
      return options_.on_listening(bound->value());
    }
  }
  throw Error(Failure(Code::kTimeout, "the look-up of '{}' has not ended; give a number",
                      Printable(address_)));
}

void Peer::Meet(TimePoint limit) {
  const bool dials = options_.role == Role::kConnector;
  if (dials) control_->Dial(address_);
  for (Poll(nullptr); !channel_; Poll(nullptr)) {
    if (closed_.code() == Code::kRefused) throw Error(closed_);
    if (!closed_.ok()) {
      if (last_refusal_.empty()) options_.on_note("waiting for the listener: " + closed_.message());
      last_refusal_ = std::exchange(closed_, {}).message();
      std::this_thread::sleep_for(kDialPause);
      control_->Dial(address_);
    }
    if (Now() > limit) {
      throw Error(Failure(Code::kTimeout,
                          "the other end has not come within {}{}{}; run `fenceline check --{} "
                          "ADDR` there, or give a longer --deadline",
                          RoundDuration(options_.wait), last_refusal_.empty() ? "" : ": ",
                          last_refusal_, dials ? "listen" : "connect"));
    }
    Sleep({}, kLongestNap);
  }
}

void Peer::Greet() {
  const std::string ours = FamiliesOf(options_.device);
  control_->Send(*channel_, Encode(kProgram, std::string_view(FENCELINE_VERSION), ours));
  for (const TimePoint limit = Now() + kSilence; !greeting_ && closed_.ok() && Now() < limit;) {
    Sleep({}, kLongestNap);
    Poll(nullptr);
  }
  const std::string greeting = greeting_.value_or("");
  std::string_view program;
  std::string_view version;
  std::string_view theirs;
  Decode(greeting, program, version, theirs);
  if (program != kProgram) {
    throw Error(
        Failure(Code::kRefused,
                "{} does not answer as `{}` does, or is busy with another; run that on both ends",
                Printable(ends_.remote), kProgram));
  }
  if (version != FENCELINE_VERSION) {
    throw Error(Failure(Code::kRefused,
                        "the other end is fenceline {}, and this is {}; install the same on both",
                        Printable(version, 64), FENCELINE_VERSION));
  }
  if (theirs != ours) {
    throw Error(Failure(Code::kRefused,
                        "the other end has the rails '{}', and this has '{}'; give both the same "
                        "kinds and as many, with --device",
                        Printable(theirs), ours));
  }
}

void Peer::Send(uint32_t rail, const Note& note) {
  const std::scoped_lock lock(mutex_);
  control_->Send(*channel_, Encode(rail, note.kind, note.body));
}

std::optional<Note::Kind> Peer::NextKind(uint32_t rail) {
  const std::scoped_lock lock(mutex_);
  if (!notes_[rail].empty()) return notes_[rail].front().kind;
  if (closed_.ok()) return std::nullopt;
  throw PeerLost(
      Failure(Code::kUnavailable, "the other end was lost: {}; run both again", closed_.message()));
}

Note Peer::Take(uint32_t rail) {
  const std::scoped_lock lock(mutex_);
  Note note = std::move(notes_[rail].front());
  notes_[rail].pop_front();
  return note;
}

void Peer::Poll(Device* device) {
  const std::scoped_lock lock(mutex_);
  const TimePoint now = Now();
  control_->Poll(now, *this);
  if (channel_ && closed_.ok() && now - heard_at_ > kSilence) {
    closed_ = Failure(Code::kUnavailable, "it has been silent for {}", RoundDuration(kSilence));
  }
  for (auto& [socket, token] : link_sockets_) {
    if (device != nullptr) device->AdoptSocket(socket, token);
  }
  std::erase_if(link_sockets_, [](const auto& entry) { return !entry.first; });
}

void Peer::Sleep(Waits descriptors, Duration longest) {
  std::unique_lock lock(mutex_);
  const timespec nap{
      .tv_nsec = std::min({longest, kLongestNap, control_->Arm(Now(), descriptors)}).count()};
  lock.unlock();
  ppoll(descriptors.data(), descriptors.size(), &nap, nullptr);
}

void Peer::OnDialled(ChannelId channel, const ControlPlane::Ends& ends) {
  channel_ = channel;
  ends_ = ends;
  met_at_ = heard_at_ = Now();
  // It is never wound again, so the control plane's own thread sends all heartbeats.
  control_->KeepAlive(channel, kSilence / 10);
}

void Peer::OnAccepted(ChannelId channel, const ControlPlane::Ends& ends) {
  callers_.emplace(channel, ends);
}

void Peer::OnBusy(ChannelId channel) {
  if (channel == channel_) heard_at_ = Now();
}

void Peer::OnFrame(ChannelId channel, std::string_view frame) {
  // The listener speaks second, so that a stray client neither ends it nor misreads it.
  if (const auto caller = callers_.extract(channel)) {
    if (channel_ || !frame.starts_with(Encode(kProgram))) {
      TurnAway(caller.mapped().remote, fmt::format("it is not `{}`", kProgram));
      return control_->Close(channel);
    }
    OnDialled(channel, caller.mapped());
  }
  if (channel != channel_) return;
  heard_at_ = Now();
  if (!greeting_) {
    greeting_ = frame;
    return;
  }
  uint32_t rail = 0;
  Note::Kind kind{};
  std::string_view body;
  if (Decode(frame, rail, kind, body) && rail < notes_.size() && kind <= Note::Kind::kFailure &&
      notes_[rail].size() < kMaxNotes) {
    notes_[rail].push_back({kind, std::string(body)});
  } else {
    closed_ = {Code::kUnavailable, "it has sent a malformed frame"};
  }
}

void Peer::OnClosed(ChannelId channel, const Status& reason) {
  if (callers_.erase(channel) > 0) return;
  closed_ = reason.ok() ? Status(Code::kUnavailable, "it has closed the connection") : reason;
}

void Peer::OnStranger(std::string_view remote, const Status& reason) {
  if (reason.code() == Code::kRefused) TurnAway(remote, reason.message());
}

// An engine dials again and again.
void Peer::TurnAway(std::string_view remote, std::string_view why) {
  if (channel_ || last_refusal_.ends_with(why)) return;
  last_refusal_ = fmt::format("{} was turned away: {}", Printable(remote), why);
  options_.on_note(last_refusal_);
}

// Only the rail's own thread may ask its device, which knows whether the token is right.
bool Peer::OnLinkSocket(Descriptor& socket, std::string_view token) {
  if (!channel_) return false;
  if (link_sockets_.size() == 2 * kMaxRails) link_sockets_.pop_front();
  link_sockets_.emplace_back(std::move(socket), token);
  return true;
}

}  // namespace fenceline::check
