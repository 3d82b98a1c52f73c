// One rail at one end: a bare device with at most one link and one grant, and calls that wait.
//
// Both ends run the same check in step, and `is_target()` tells them apart. A call that cannot do
// its part throws Error, which fails the check on both. One thread at a time uses a rail.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "check/peer.h"
#include "transport/base/pages.h"
#include "transport/base/wire.h"

namespace fenceline::check {

// For anything that a working device does at once.
inline constexpr Duration kPatience = std::chrono::seconds(10);
inline constexpr size_t kMiB = size_t{1} << 20;

// Devices make keys in a different way for each.
enum class MemoryKind : uint8_t { kPlain, kPool, kReadOnlyPool };
std::string_view ToString(MemoryKind kind);

inline std::span<std::byte> BytesOf(const Segment& segment) {
  return {segment.data, segment.bytes};
}
inline Segment First(const Segment& segment, size_t bytes) {
  return {segment.data, bytes, segment.region};
}

// Both ends have done their part, and nothing crosses.
struct NoPath : Error {
  using Error::Error;
};

// The same operation, again and again, until one fails.
struct Traffic {
  Opcode opcode = Opcode::kWrite;
  Segment local;
  RemoteKey remote = {};
  size_t count = 1;
  size_t depth = 1;
  size_t shift = 0;  // Every other one takes its bytes from this much further on.
};

class Rail {
 public:
  // If the device does not open, status() says why, and every check fails.
  Rail(uint32_t index, RailName name);

  // Runs one check, takes down what it has left, and returns the finding of both ends.
  Finding Run(Peer& peer, Role role, Role target, const std::function<Finding(Rail&)>& check);

  uint32_t index() const { return index_; }
  const RailName& name() const { return name_; }
  const Status& status() const { return status_; }
  const Limits& limits() const { return device_->limits(); }
  // Of the whole run.
  size_t rails() const { return peer_->rails(); }
  Duration elapsed() const { return Now() - peer_->met_at(); }
  // The target grants memory, and the other end posts.
  bool is_target() const { return is_target_; }

  // Notes go over the control plane. Swap() gives the other end's value, when it has come as far.
  void Tell(std::string note = {}) { peer_->Send(index_, {.body = std::move(note)}); }
  std::string Hear();
  uint64_t Swap(uint64_t ours = 0);
  bool Either(bool ours) { return Swap(ours ? 1 : 0) != 0 || ours; }
  bool BothCanRead() { return !Either(!limits().can_read); }

  // These last until the check has ended.
  Segment Allocate(size_t bytes, MemoryKind kind = MemoryKind::kPlain);
  Segment Register(const MemoryRange& range, std::shared_ptr<void> owner);
  // Of the last registration.
  const std::string& warning() const { return result_->warning; }

  // Both ends call these. A link is up when a message has crossed it each way, else NoPath.
  void Connect();
  // The target grants `memory`.
  RemoteKey Share(const Segment& memory, Rights rights);
  // When it returns at the target, a message has followed the other end's writes.
  void Announce();

  void Start(const Traffic& traffic);
  void StopPosting() { traffic_.count = 0; }
  size_t succeeded() const { return succeeded_; }
  // The first since Start().
  WorkError error() const { return error_; }
  // Waits for its end. The message of a failure lacks its subject.
  Status Finish(Duration patience = kPatience);
  Status Perform(const Traffic& traffic, Duration patience = kPatience) {
    Start(traffic);
    return Finish(patience);
  }

  // Each is a fence, and returns when the device says that it is complete.
  void Revoke();
  void Close();
  void Disconnect();
  // Destroys the device with no word to anybody. The next check has a new one.
  void Vanish();
  // Frees the memory, which nothing may use any more.
  void Free();

  // Moves the network until `done`. Returns false after `patience`.
  bool Await(const std::function<bool()>& done, Duration patience = kPatience);

 private:
  struct Region {
    RegionId id;
    std::shared_ptr<void> owner;
  };

  void Open();
  Finding Attempt(const std::function<Finding(Rail&)>& check);
  Finding Confer(const Finding& ours);
  // As Await(), whatever becomes of the other end.
  bool Drive(const std::function<bool()>& done, Duration patience);
  void Command(DeviceEvent::Kind end, std::string_view what);
  void SendMessage();
  void Post();
  bool Poll();

  const uint32_t index_;
  const RailName name_;
  Status status_;
  Peer* peer_ = nullptr;
  Role role_ = Role::kListener;
  bool is_target_ = false;
  TimePoint peer_polled_at_;

  std::vector<Region> regions_;
  Segment message_;
  LinkId link_;
  GrantId grant_;
  bool is_up_ = false;
  WorkError link_error_ = WorkError::kNone;
  size_t arrivals_ = 0;                       // That no call has waited for yet.
  std::optional<DeviceEvent::Kind> awaited_;  // The end of the one command that is running.
  std::optional<CommandResult> result_;

  Traffic traffic_{.count = 0};
  uint64_t last_id_ = 0;
  size_t posted_ = 0;
  size_t in_flight_ = 0;
  size_t succeeded_ = 0;
  WorkError error_ = WorkError::kNone;
  std::string error_words_;

  std::unique_ptr<Device> device_;  // Last, so that it ends before the memory.
};

}  // namespace fenceline::check
