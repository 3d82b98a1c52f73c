#pragma once

#include <fenceline/engine.h>
#include <fenceline/state.h>

#include <array>
#include <map>
#include <string>
#include <string_view>

#include "transport/base/list.h"
#include "transport/base/random.h"
#include "transport/base/repeat_filter.h"
#include "transport/base/slot_map.h"
#include "transport/core/control_plane.h"
#include "transport/core/frames.h"
#include "transport/core/ledger.h"
#include "transport/core/outage.h"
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

Status PeerIsBusy();

// One control connection: its greeting, its heartbeats and the lanes that were opened over it. Only
// the side that dialled opens lanes, so two engines that dial each other have nothing to agree on.
// Lanes end with their connection, or when either side changes its epoch. A dialled peer dials
// again while it has keepers.
class Peer {
 public:
  Peer(Core& core, PeerId id, std::string address);
  Peer(Core& core, PeerId id, ChannelId channel, const ControlPlane::Ends& ends);

  void OnDialling(DialStep step, std::string_view subject);
  void OnDialled(const ControlPlane::Ends& ends);
  void OnFrame(std::string_view bytes);
  void OnBusy();
  void OnClosed(const Status& reason);

  // Our epoch has risen.
  void OnNewEpoch();
  // Says goodbye, and dials no more.
  void Leave();

  // Adds the identities.
  void Send(Frame frame);

  void AddKeeper(LaneKeeper& keeper);
  void RemoveKeeper(LaneKeeper& keeper);
  const List<LaneKeeper>& keepers() const { return keepers_; }
  void AddLane(Generation name, Lane& lane) { lanes_[name] = &lane; }
  void RemoveLane(Generation name);
  Generation OldestOpeningLane() const;

  bool up() const { return state_ == State::kUp; }
  bool dialled() const { return dialled_; }
  const std::string& name() const { return name_; }
  Incarnation incarnation() const { return incarnation_; }
  LinkOptions link_options() const;
  PeerStatus status() const;
  EngineState::Peer Describe(TimePoint now) const;
  void AddTo(Metrics& metrics) const;
  // From its start if it is dialled, and else once it has been up.
  const Ledger::Hold& account() const { return account_; }
  // While it is not up.
  const Outage& outage() const { return outage_; }

  // It has been up on this connection, which is still there.
  bool connected() const { return was_up_; }
  // The last time at which its loop is known not to have been driven.
  TimePoint last_busy() const;
  // The same, or at which a new epoch was still awaited on either side.
  TimePoint last_held_up() const;
  // Whether its loop has made two rounds since `time`, and so has had its chance to move what was
  // waiting then. If not, it is asked; ask again in a moment.
  bool HasRunSince(TimePoint time);
  // A lane of it has cost a shared endpoint. See LinkOptions::troubled.
  void NoteTrouble();
  // How long its lanes get to wind down for a shared endpoint. Running out of it costs the
  // endpoint, and so makes more lanes wind down. On a slow link that would never end, unless it
  // grew.
  Duration patience() const;
  void OnOutOfPatience();
  // For a test that stands in for a stopped process. The next heartbeat undoes it.
  void StopKeepingAlive();

 private:
  enum class State : uint8_t { kResting, kDialling, kGreeting, kUp, kGone };

  using Health = PeerStatus::State;

  // peer.cc: the connection.
  bool unused() const { return dialled_ && keepers_.empty() && lanes_.empty(); }
  void OnTimer();
  void Dial();
  void Disconnect(const Status& reason, LogLevel level, Health health = Health::kConnecting);
  Duration LongestPause(const Status& reason) const;
  void EndLanes(const Status& reason, Ending ending);
  void SetOutage(Health health, const Status& reason);
  void FreeSoon();
  Frame Greeting(FrameType type) const;
  void GreetAgain(const Status& reason);
  void OnHello(const Frame& hello);
  void OnGreetingAnswered(const Frame& answer);
  void ComeUp(const Frame& greeting);
  void NoteRefusal(const Status& reason, bool superseded);
  void OnLaneFrame(const Frame& frame);
  void OnLaneOpen(const Frame& open);
  Status AcceptLane(const Frame& open);

  // peer_liveness.cc
  void Heard();
  void OnHeartbeat(const Frame& heartbeat);
  // Both return when the next is due.
  TimePoint SendHeartbeat();
  TimePoint RepeatHello();
  // If it returns a time that has come, call OnSilence().
  TimePoint SilentAt();
  void OnSilence();
  std::string DescribeStep() const;

  Core& core_;
  const PeerId id_;
  const bool dialled_;
  const std::string name_;
  Ledger::Hold account_;
  std::string local_host_;
  std::string reached_;
  State state_;
  ChannelId channel_{};
  Incarnation incarnation_{};  // The last one that was up.
  std::string last_refusal_;

  List<LaneKeeper> keepers_;
  std::map<Generation, Lane*> lanes_;
  // A repeated kLaneOpen must not bring back a lane that has ended.
  RepeatFilter<> accepted_;

  bool was_up_ = false;
  TimePoint up_since_;
  TimePoint awaits_epoch_until_;
  Epoch their_epoch_{};                  // The newest on this connection.
  Health health_ = Health::kConnecting;  // While it is not up.
  TimePoint refused_since_;              // For its epoch.
  Outage outage_;
  bool has_failed_ = false;  // Since it was last up.
  TimePoint failed_at_;
  DialStep step_ = DialStep::kConnection;
  std::string subject_;  // Of that step.
  TimePoint troubled_until_;
  Duration patience_{};
  TimePoint patience_grew_at_;

  Timer timer_;
  TimePoint last_heard_;
  bool was_given_grace_ = false;  // Since then.
  bool is_busy_ = false;
  TimePoint last_busy_;
  TimePoint asked_at_ = kNever;
  std::array<TimePoint, 2> answered_{};  // When the last two were asked for, the older first.
  Duration heartbeat_;
  Duration resend_after_{};
  Duration backoff_{};
};

}  // namespace fenceline::internal
