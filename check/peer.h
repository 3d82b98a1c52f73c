// The other end, over the control plane: for each rail, a stream of notes in order.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "check/check.h"

namespace fenceline::check {

using namespace internal;

inline TimePoint Now() { return std::chrono::steady_clock::now(); }

// It ends the whole run, where any other Error fails one check.
struct PeerLost : Error {
  using Error::Error;
};

struct Note {
  // Each end closes a check with one finding: kFailure or kFinding.
  enum class Kind : uint8_t { kStep, kFinding, kFailure };
  Kind kind = Kind::kStep;
  std::string body;
};

// Any thread may call it.
class Peer final : ControlPlane::Sink {
 public:
  // Returns when the other end has proved the secret, and has our version and kinds of rail.
  explicit Peer(const Options& options);

  const ControlPlane::Ends& ends() const { return ends_; }
  TimePoint met_at() const { return met_at_; }
  size_t rails() const { return notes_.size(); }
  void Send(uint32_t rail, const Note& note);
  // Throws PeerLost if no more can come.
  std::optional<Note::Kind> NextKind(uint32_t rail);
  Note Take(uint32_t rail);

  // Reads the control plane, and offers `device` the connections that are for links.
  void Poll(Device* device);
  // Until there is news here or on `descriptors`, and briefly: another thread may read ours.
  void Sleep(Waits descriptors, Duration longest);

 private:
  void Listen(TimePoint limit);
  void Meet(TimePoint limit);
  void Greet();
  void TurnAway(std::string_view remote, std::string_view why);

  void OnDialling(ChannelId /*channel*/, DialStep /*step*/, std::string_view /*what*/) override {}
  void OnDialled(ChannelId channel, const ControlPlane::Ends& ends) override;
  void OnAccepted(ChannelId channel, const ControlPlane::Ends& ends) override;
  void OnFrame(ChannelId channel, std::string_view frame) override;
  void OnBusy(ChannelId channel) override;
  void OnClosed(ChannelId channel, const Status& reason) override;
  void OnStranger(std::string_view remote, const Status& reason) override;
  bool OnLinkSocket(Descriptor& socket, std::string_view token) override;

  const Options& options_;
  std::mutex mutex_;
  const std::unique_ptr<ControlPlane> control_;
  const std::string address_;
  std::map<ChannelId, ControlPlane::Ends> callers_;  // That have said nothing yet.
  std::string last_refusal_;
  std::optional<ChannelId> channel_;
  ControlPlane::Ends ends_;
  TimePoint met_at_;
  TimePoint heard_at_;
  Status closed_;
  std::optional<std::string> greeting_;
  std::vector<std::deque<Note>> notes_;
  std::deque<std::pair<Descriptor, std::string>> link_sockets_;
};

}  // namespace fenceline::check
