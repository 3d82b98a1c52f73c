#pragma once

#include <fenceline/engine.h>

#include <map>
#include <string>
#include <string_view>

#include "transport/base/list.h"
#include "transport/base/random.h"
#include "transport/base/repeat_filter.h"
#include "transport/base/slot_map.h"
#include "transport/core/control_plane.h"
#include "transport/core/frames.h"
#include "transport/core/timers.h"
#include "transport/device.h"

namespace fenceline::internal {

class Core;
class Lane;
class LaneKeeper;
class Peer;

using PeerId = Id<Peer>;

// Handshake frames are repeated after this, then at doubling intervals.
inline constexpr Duration kFirstResend = std::chrono::milliseconds(2);

// The pause before the next try, with jitter. It doubles `backoff`; the first pause is zero.
Duration NextPause(Duration& backoff, Duration limit, Random& random);

// One control connection: its greeting, its heartbeats and the lanes that were opened over it. Only
// the side that dialled opens lanes, so two engines that dial each other have nothing to agree on.
// Lanes end with their connection. A dialled peer dials again while it has keepers.
class Peer {
 public:
  Peer(Core& core, PeerId id, std::string address);
  Peer(Core& core, PeerId id, ChannelId channel, const ControlPlane::Ends& ends);

  void OnDialled(const ControlPlane::Ends& ends);
  void OnFrame(std::string_view bytes);
  void OnClosed(const Status& reason);

  void Disconnect(const Status& reason, LogLevel level);
  // This side has changed, so what was refused before may be welcome now.
  void Restart(const Status& reason);
  // Says goodbye, and dials no more.
  void Leave();

  // Adds the identities.
  void Send(Frame frame);

  void AddKeeper(LaneKeeper& keeper);
  void RemoveKeeper(LaneKeeper& keeper);
  void AddLane(Generation name, Lane& lane) { lanes_[name] = &lane; }
  void RemoveLane(Generation name);
  Generation OldestOpeningLane() const;

  bool up() const { return state_ == State::kUp; }
  bool dialled() const { return dialled_; }
  const std::string& name() const { return name_; }
  Incarnation incarnation() const { return incarnation_; }
  LinkOptions link_options() const;

 private:
  enum class State : uint8_t { kResting, kDialling, kGreeting, kUp, kGone };

  bool unused() const { return dialled_ && keepers_.empty() && lanes_.empty(); }
  void OnTimer();
  void FreeSoon();
  void Rest(const Status& reason);
  Frame Greeting(FrameType type) const;
  void OnHello(const Frame& hello);
  void OnGreetingAnswered(const Frame& answer);
  void ComeUp(const Frame& greeting);
  void NoteRefusal(const Status& reason, bool superseded);
  void OnLaneFrame(const Frame& frame);
  void OnLaneOpen(const Frame& open);
  Status AcceptLane(const Frame& open);

  Core& core_;
  const PeerId id_;
  const bool dialled_;
  const std::string name_;
  std::string local_host_;
  State state_;
  ChannelId channel_{};
  Incarnation incarnation_{};  // The last one that was up.
  std::string last_refusal_;

  List<LaneKeeper> keepers_;
  std::map<Generation, Lane*> lanes_;
  // A repeated kLaneOpen must not bring back a lane that has ended.
  RepeatFilter<> accepted_;

  Timer timer_;
  TimePoint last_heard_;
  Duration interval_{};  // Between greetings, then between heartbeats.
  Duration backoff_{};
};

}  // namespace fenceline::internal
