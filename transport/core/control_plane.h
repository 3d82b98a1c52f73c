#pragma once

#include <fenceline/status.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "transport/base/clock.h"
#include "transport/base/descriptor.h"
#include "transport/base/waits.h"

namespace fenceline::internal {

// Never reused by one control plane.
enum class ChannelId : uint64_t {};

inline constexpr size_t kMaxFrameBytes = size_t{64} << 10;

// What a dial is waiting for.
enum class DialStep : uint8_t {
  kAddresses,   // The resolver, which has time limits of its own.
  kConnection,  // The peer's kernel.
  kOpening,     // Its process's first words.
  kProof,       // Its proof of the secret.
};

// Carries small frames between engines: handshakes, heartbeats and fences. A frame arrives whole,
// but may be lost, late, repeated or out of order, or come by a later channel. A channel is
// reported only after its peer has proved the secret.
class ControlPlane {
 public:
  struct Ends {
    std::string remote;        // For people.
    std::string local_host;    // For LinkOptions.
    std::string reached = {};  // The same: the number and port that a dial has reached.
  };

  // Called from Poll() only. It may call the control plane.
  class Sink {
   public:
    // A dial has come to `step`. `subject` is the name or the number that it is trying.
    virtual void OnDialling(ChannelId channel, DialStep step, std::string_view subject) = 0;
    virtual void OnDialled(ChannelId channel, const Ends& ends) = 0;
    virtual void OnAccepted(ChannelId channel, const Ends& ends) = 0;
    virtual void OnFrame(ChannelId channel, std::string_view frame) = 0;
    // The peer's process lives, but its loop is not driven. See KeepAlive().
    virtual void OnBusy(ChannelId channel) = 0;
    // The last event of a channel, also on a dial that failed. kRefused means the secrets differ.
    virtual void OnClosed(ChannelId channel, const Status& reason) = 0;
    // A connection was turned away before it became a channel.
    virtual void OnStranger(std::string_view remote, const Status& reason) = 0;
    // A connection is a link's, by its own account. As Device::AdoptSocket().
    virtual bool OnLinkSocket(Descriptor& socket, std::string_view token) = 0;

   protected:
    ~Sink() = default;
  };

  virtual ~ControlPlane() = default;

  // Returns the address that it bound; or nothing while it looks a name up, so poll and ask again.
  virtual std::optional<Result<std::string>> Listen(std::string_view address) = 0;
  // Whether `address` is well formed. It looks nothing up.
  virtual Status CheckAddress(std::string_view address) const = 0;
  // Never blocks. OnDialled() or OnClosed() follows, or, if the network is silent, neither.
  virtual ChannelId Dial(std::string_view address) = 0;
  virtual void Send(ChannelId channel, std::string_view frame) = 0;
  // A watchdog. If this is not called again soon after `interval`, the peer gets OnBusy() at that
  // interval, for as long as this process runs. Duration::max() turns it off.
  virtual void KeepAlive(ChannelId channel, Duration interval) = 0;
  // Nothing more is reported for the channel.
  virtual void Close(ChannelId channel) = 0;

  virtual void Poll(TimePoint now, Sink& sink) = 0;
  // As Device::Arm().
  virtual Duration Arm(TimePoint now, Waits& descriptors) = 0;
};

}  // namespace fenceline::internal
