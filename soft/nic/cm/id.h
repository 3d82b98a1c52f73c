// What the kernel would keep for one rdma_cm_id, and what two of them tell each other.
#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_user_cm.h>

#include <deque>
#include <optional>

#include "soft/nic/cm/ports.h"
#include "soft/nic/fabric.h"

namespace fenceline::nic {

inline constexpr uint32_t kDatagramQkey = 0x01234567;

// As rdma_cm_event_type.
enum class EventType : uint8_t {
  kAddressResolved = 0,
  kAddressError = 1,
  kRouteResolved = 2,
  kConnectRequest = 4,
  kConnectResponse = 5,
  kUnreachable = 7,
  kRejected = 8,
  kEstablished = 9,
  kDisconnected = 10,
  kDeviceRemoval = 11,
  kMulticastJoin = 12,
  kTimewaitExit = 15,
};

// InfiniBand's reasons for a rejection. Programs compare them with an event's status.
inline constexpr uint8_t kNobodyListens = 8;
inline constexpr uint8_t kStaleConnection = 10;
inline constexpr uint8_t kRejectedByConsumer = 28;

struct Message {
  enum Type : uint8_t { kRequest, kReply, kReady, kReject, kDisconnect };

  Type type = kRequest;
  uint8_t reason = 0;
  rdma_ucm_conn_param parameters{};
  rdma_ucm_ece ece{};
  uint32_t psn = 0;
  uint32_t mtu = 0;
  int nic = 0;
  // A request's alone.
  uint8_t pair_type = 0;
  uint8_t traffic_class = 0;
  std::optional<uint8_t> ack_timeout = {};
  AddressKind kind = AddressKind::kLinkLocal;
  Address source = {};
  Address destination = {};
};

struct Id;

struct Event {
  rdma_ucm_event_resp answer{};
  Id* owner = nullptr;  // It counts the event. For a request, that is the listener.
  std::optional<uint32_t> membership = {};
};

// An open /dev/infiniband/rdma_cm. The program has one end of a pair of sockets, which is readable
// exactly while events wait.
struct EventChannel {
  Descriptor own_end;
  std::deque<Event> events = {};
};

struct Id {
  enum State : uint8_t {
    kIdle,
    kBound,
    kResolved,
    kRouted,
    kListening,
    // The active side.
    kConnecting,
    kReplied,
    // The passive side.
    kArriving,
    kRequested,
    kAccepted,
    // Both.
    kEstablished,
    kDisconnecting,
    kPeerDisconnected,
    kTimewait,
    kEnded,
    kRemoved,
  };

  bool is_datagram() const { return pair_type == IBV_QPT_UD; }

  uint32_t number = 0;
  EventChannel* channel = nullptr;
  // The library's pointer. A request's id has none until it is accepted, and so gets no events.
  uint64_t user = 0;
  uint16_t space = 0;
  uint8_t pair_type = 0;
  Port port;
  State state = kIdle;
  uint32_t events_read = 0;
  TimePoint wakes_at = kNever;

  Address source = {};
  Address destination = {};
  int nic = kNowhere;
  int peer_nic = kNowhere;
  AddressKind kind = AddressKind::kLinkLocal;  // Of both ends' GIDs.
  bool has_route = false;
  uint8_t traffic_class = 0;
  std::optional<uint8_t> ack_timeout = {};

  // A listener's: how many requests may wait unread, and how many do.
  uint32_t backlog = 0;
  uint32_t unread = 0;
  // Until its request is read.
  Id* listener = nullptr;

  Descriptor connection = {};
  Message own = {};  // Its request or reply.
  std::optional<Message> peer = {};
  TimePoint gives_up_at = kNever;
  bool is_doomed = false;  // By a fault, to be disconnected once it is established.
};

}  // namespace fenceline::nic
