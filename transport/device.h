// The one interface between the transports and any network, real or simulated.
//
// It promises only what the weakest device does:
//  - Nothing is ordered: not operations, not completions, not the bytes of one write. Announce data
//    by immediate data on the write, or by a message posted after the writes completed.
//  - A successful write has been placed. A successful read has filled its buffer. A successful
//    send has freed its buffer, and may never arrive.
//  - What is placed may be out of the target's sight, in a buffer of its NIC. It is visible there
//    from a later arrival over the same link on, and from that link's kLinkClosed on.
//  - A failed operation may have landed, in part, or may land later. Its local buffers stay lent
//    until the link's kLinkClosed event.
//  - Any error may break the link, and a dead peer may say nothing.
//  - Each accepted operation completes exactly once, at the latest before kLinkClosed.
//
// One thread at a time calls a device. No call blocks, and every event comes out of Poll().
//
// Register, Deregister, Grant, Revoke, OpenLink and CloseLink are commands. They may take seconds,
// so a device runs them aside and goes on carrying work. Each ends in exactly one event, in any
// order. An id may be used only after the event that reports its success; after a failure it is
// void, and needs no clean-up.
#pragma once

#include <fenceline/status.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "transport/base/clock.h"
#include "transport/base/descriptor.h"
#include "transport/base/slot_map.h"
#include "transport/base/waits.h"

namespace fenceline::internal {

using LinkId = Id<struct LinkTag>;
using RegionId = Id<struct RegionTag>;
using GrantId = Id<struct GrantTag>;

inline constexpr size_t kMaxRails = 64;

// Bit N stands for rail N.
using RailSet = uint64_t;

// Where a NIC or a GPU is attached.
struct Attachment {
  int numa_node = -1;
  // Its folder in sysfs, which has a level for each PCI bridge above it. It may be empty.
  std::string pci_path = {};
};

struct Limits {
  size_t rails() const { return rail_attachments.size(); }
  RailSet RailsOnNode(int numa_node) const;

  // Names the wire protocol. Two devices can talk only if theirs are equal.
  std::string provider;
  size_t max_send_bytes = 0;
  size_t max_transfer_bytes = 0;      // Of one read or write.
  size_t max_segments = 0;            // Of one operation.
  size_t max_grant_bytes = SIZE_MAX;  // A region may be larger.
  bool can_write = false;
  bool can_read = false;
  // One-sided operations land although the target does not poll.
  bool passive_target = false;
  // One link can be fenced without closing any other. See kLinkExpiring.
  bool fences_alone = false;
  // The fence of a pool's grant may wait for its other grants. See kKeyExpiring.
  bool rotates_keys = false;
  // See LinkOptions::public_key.
  bool has_public_links = false;
  // Its NIC may take memory that is not the host's. Otherwise only hw/gpu's decorator does.
  bool reaches_gpu_memory = false;
  std::vector<Attachment> rail_attachments = {Attachment()};
  // What the user can do about kRetryExceeded, where the device has settings for it.
  std::string retry_advice = {};
  // What its user should know when it opens.
  std::string warning = {};
};

// A device should have receive buffers for this many arrivals of each link. Beyond them a sender
// may have to wait.
inline constexpr size_t kArrivalsPerLink = 32;

// A connection to the control plane's port that starts with this, and a token, is a link's. See
// Device::AdoptSocket().
inline constexpr std::string_view kLinkOpening = "FENCELNK";
inline constexpr size_t kLinkTokenBytes = 16;

enum class Rights : uint8_t { kRead = 1, kWrite = 2, kReadWrite = 3 };

// Host memory, or with `dmabuf` set the addresses that stand for that descriptor's bytes from
// `dmabuf_offset` on.
struct MemoryRange {
  bool is_host() const { return dmabuf < 0 && gpu < 0; }
  Rights all_rights() const { return read_only ? Rights::kRead : Rights::kReadWrite; }
  MemoryRange Part(std::span<std::byte> part) const {
    MemoryRange range = *this;
    range.bytes = part;
    range.dmabuf_offset += part.data() - bytes.data();
    return range;
  }

  std::span<std::byte> bytes;
  int dmabuf = -1;
  uint64_t dmabuf_offset = 0;
  int gpu = -1;  // The CUDA device that holds it.
  bool read_only = false;
  // It is large and lasts, so its grants may share one key with all rights. Revoking one of them as
  // quiet then withdraws nothing. The fence works as ever.
  bool is_pool = false;
  // Of a pool: Register() makes its keys too, so that no peer has to wait or finds the NIC full.
  bool keys_ahead = false;
  // Only links of this rail use it, so no other rail need pin it.
  std::optional<uint32_t> rail = {};
  // The rails that should carry its bytes while one of them works. Empty means any.
  RailSet near_rails = 0;
  // Where a driver can tell that it was freed: which allocation it is, and how to ask.
  uint64_t allocation = 0;
  bool (*is_allocated)(const MemoryRange& range) = nullptr;
};

inline bool Allows(Rights held, Rights needed) {
  return (static_cast<uint8_t>(held) & static_cast<uint8_t>(needed)) != 0;
}

// What a peer needs to reach granted memory. Add an offset to `address` to reach further in.
struct RemoteKey {
  uint64_t address = 0;
  uint64_t key = 0;
};

struct LinkOptions {
  // Exactly one of a link's two ends dials.
  bool dials = false;
  // The numeric address of the interface that reaches the peer. Devices that run over IP bind to
  // it, so data is exposed no further than the control plane is.
  std::string_view local_host;
  // On the end that dials: the number and port that the control plane has reached. See
  // Device::AdoptSocket().
  std::string_view remote_address = {};
  // The same for all links to one peer.
  uint64_t peer = 0;
  uint32_t rail = 0;
  // Its links have needed the fence lately. Where links share endpoints, such peers get one apart
  // from the others, who then do not notice when it is replaced.
  bool troubled = false;
  // How long its fence may wait for its own operations, if that spares other links their endpoint.
  Duration longest_close = std::chrono::seconds(1);
  // For a public link, which needs no handshake; its address is a PublicTarget. The end that does
  // not dial never connects or posts. Whoever has its address, this key and a grant's key reaches
  // that grant, of any size. Every revoke of such a grant is a fence, and a quiet one spares the
  // link.
  std::optional<uint64_t> public_key = {};
};

// How Register(), Grant() or OpenLink() has ended.
struct CommandResult {
  Status status;
  RemoteKey key = {};        // Of a grant.
  std::string address = {};  // Of a link. Opaque. The other end passes it to Connect().
  // The link comes up with no help from the other end, and loses what arrives before that. So an
  // end that does not dial gives out its address only then.
  bool comes_up_alone = false;
  // Of a region that works, but slowly: why.
  std::string warning = {};
};

// Whether the caller knows that nothing is in flight, nor can land late, in either direction.
enum class Quiet : bool { kNo, kYes };

struct Segment {
  std::byte* data = nullptr;
  size_t bytes = 0;
  RegionId region;
};

enum class Opcode : uint8_t { kSend, kWrite, kRead };

struct Work {
  Opcode opcode = Opcode::kSend;
  // Writes only: the target gets kWritten with `immediate` once this write's bytes are placed.
  bool has_immediate = false;
  uint32_t immediate = 0;
  LinkId link;
  uint64_t id = 0;  // The caller's; comes back in kCompleted. Not one that IsDecoratorsId().
  // The list is needed only during Post(). The bytes are lent until the operation succeeds.
  std::span<const Segment> local;
  RemoteKey remote;
};

// A decorator names its own work with these. No packed Id has an even version.
inline constexpr uint64_t kDecoratorsIds = uint64_t{0xfffffffe} << 32;
constexpr bool IsDecoratorsId(uint64_t id) { return id >> 32 == kDecoratorsIds >> 32; }

enum class WorkError : uint8_t {
  kNone,
  kFlushed,  // The link was already broken or closed.
  kRetryExceeded,
  kReceiverNotReady,
  kRemoteAccess,
  kLocalProtection,
  kLength,
  kUnreachable,
  kOther,
};

std::string_view ToString(WorkError error);

struct DeviceEvent {
  enum class Kind : uint8_t {
    kCompleted,  // link, id, error. With an error, `message` may have the device's own words.
    // message. The device owns the receive buffers, and takes this one back at the next Poll().
    // Arrivals do not say which link they came by.
    kReceived,
    kWritten,       // immediate
    kRegistered,    // region, result
    kDeregistered,  // region. The memory may be freed.
    kGranted,       // grant, result
    kLinkOpened,    // link, result. It precedes the link's other events.
    kLinkUp,        // link. Arrivals may precede it.
    kLinkDown,      // link, error, displaced. Close it. Its grants are not fenced yet.
    // link. It shares an endpoint with a link that must be fenced. It still works, and the fence
    // waits until it is closed, so finish its work soon. New links get a new endpoint.
    kLinkExpiring,
    kLinkClosed,  // link. Follows its last completion, and returns all local buffers.
    // grant. Nothing reaches the memory through it any more, and no kWritten for it follows.
    kRevoked,
    // grant. It shares its key with one that must be fenced. It still works, and the fence waits
    // until it is revoked, so soon grant the bytes again and have the peer use that key. No two
    // such grants have an equal `key`: the NIC sees only its low 32 bits.
    kKeyExpiring,
    // Bytes have moved, and nothing has ended yet. Polling again soon is worth it.
    kMoved,
  };
  Kind kind = Kind::kCompleted;
  WorkError error = WorkError::kNone;
  // Nothing was wrong with the link: it shared something with one that failed. This precedes the
  // completions that it causes.
  bool displaced = false;
  int vendor_code = 0;
  uint32_t immediate = 0;
  LinkId link = {};
  GrantId grant = {};
  uint64_t id = 0;
  std::span<const std::byte> message = {};
  RegionId region = {};
  const CommandResult* result = nullptr;
};

class Device {
 public:
  // Waits for the commands that have begun, and fences everything that it can. Close links and
  // revoke grants first to learn whether it could.
  virtual ~Device() = default;

  virtual const Limits& limits() const = 0;

  // For local use. Deregister once no operation or grant uses the region.
  virtual RegionId Register(const MemoryRange& memory) = 0;
  virtual void Deregister(RegionId region) = 0;

  // Lends `bytes`, a part of `region`, to the peer of `link`, until kRevoked. The link may be
  // closed before kGranted; if that reports success all the same, revoke the grant.
  virtual GrantId Grant(LinkId link, RegionId region, std::span<std::byte> bytes,
                        Rights rights) = 0;
  // With Quiet::kNo this is the fence, and it may take the grant's link down. Call it once.
  virtual void Revoke(GrantId grant, Quiet quiet) = 0;

  // Both ends open, swap addresses and connect: the end that does not dial first. Post after
  // kLinkUp.
  virtual LinkId OpenLink(const LinkOptions& options) = 0;
  virtual Status Connect(LinkId link, std::string_view remote_address) = 0;
  // Hands over a connection that reached the control plane's port and opened with `token`, so that
  // a device which runs over sockets needs no port of its own. It takes the socket, and returns
  // true, if it expects that token. Each is good for one connection.
  virtual bool AdoptSocket(Descriptor& socket, std::string_view token) = 0;
  // Call it once for every link that opened, broken or not. It leaves the link's grants to
  // Revoke().
  virtual void CloseLink(LinkId link, Quiet quiet) = 0;
  // After CloseLink(), until kLinkClosed: shortens LinkOptions::longest_close to `limit` from now.
  virtual void HurryClose(LinkId link, Duration limit) = 0;

  // Accepts a prefix of `batch` and returns its length. Poll, then offer the rest again; that may
  // go on for ever. Failures come as completions.
  virtual size_t Post(std::span<const Work> batch) = 0;

  // How long ago a byte of this link last moved, in either direction, or Duration::max() if the
  // device cannot tell. It shows that a slow link works, long before an operation completes. The
  // link is up. It may take system calls, so ask only when completions are overdue.
  virtual Duration IdleTime(LinkId link) = 0;

  // Whether a command is pinning or unpinning memory, which may take long and needs no peer.
  virtual bool IsPinning() const = 0;

  // The events, and all that they point to, are valid until the next Poll(). Slow sources, such as
  // connection events, may be read only when `sweep` is set.
  virtual std::span<const DeviceEvent> Poll(TimePoint now, bool sweep) = 0;

  // Prepares to sleep: appends the descriptors that become readable when there is work, and
  // returns the longest safe sleep. Zero means poll again first.
  virtual Duration Arm(TimePoint now, Waits& descriptors) = 0;
};

}  // namespace fenceline::internal
