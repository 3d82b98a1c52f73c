// The handshakes. Each connection has a socket, so a peer that is killed is heard of at once, as
// from its kernel.
#include <sys/epoll.h>

#include <cstring>

#include "soft/nic/cm/manager.h"
#include "soft/nic/cm/routes.h"
#include "soft/nic/reports.h"
#include "transport/base/errors.h"

namespace fenceline::nic {
namespace {

using namespace std::chrono_literals;

// Linux sends a message 16 times, 4.3 s apart.
constexpr Duration kAnswerTimeout = 69s;
// A host that is alive asks for more time, which lets its program stand at a breakpoint.
constexpr Duration kProgramTimeout = 16min;
constexpr Duration kRedial = 20ms;
// Programs take it for an error if it comes before they have destroyed the id.
constexpr Duration kTimewait = 537ms;
// A datagram port's own two reasons.
constexpr int kServiceUnsupported = 1;
constexpr int kServiceRefused = 2;

uint8_t PrivateBytes(const Id& id, Message::Type type) {
  if (id.is_datagram()) return type == Message::kRequest ? 180 : 136;
  return type == Message::kRequest ? 56 : type == Message::kReply ? 196 : 148;
}

// It arrives padded to the limit. Returns an error number.
int TakePrivateData(const Id& id, std::string_view call, const uint8_t* data, uint8_t bytes,
                    Message& message) {
  const uint8_t limit = PrivateBytes(id, message.type);
  if (bytes > limit) {
    return Refuse(Bug::kRequest, EINVAL, "{} has {} bytes of private data, and the limit is {}",
                  call, bytes, limit);
  }
  std::ranges::fill(message.parameters.private_data, 0);
  std::copy_n(data, bytes, message.parameters.private_data);
  message.parameters.private_data_len = limit;
  return 0;
}

// A failure shows as the end of the connection.
void Send(const Id& id, const Message& message) {
  send(id.connection.get(), &message, sizeof message, MSG_NOSIGNAL);
}

// What one end may read, the other must answer.
rdma_ucm_event_resp DetailsOf(const Id& id, const Message& message) {
  rdma_ucm_event_resp details{};
  if (id.is_datagram()) {
    std::ranges::copy(message.parameters.private_data, details.param.ud.private_data);
    details.param.ud.private_data_len = message.parameters.private_data_len;
    return details;
  }
  details.param.conn = message.parameters;
  details.param.conn.retry_count = std::min<uint8_t>(message.parameters.retry_count, 7);
  details.param.conn.rnr_retry_count = std::min<uint8_t>(message.parameters.rnr_retry_count, 7);
  details.param.conn.flow_control &= 1;
  std::swap(details.param.conn.responder_resources, details.param.conn.initiator_depth);
  details.ece = message.ece;
  return details;
}

void MeetPeer(Id& id, const Message& message) {
  id.peer = message;
  id.peer_nic = message.nic;
  id.own.parameters.responder_resources = message.parameters.initiator_depth;
  id.own.parameters.initiator_depth = message.parameters.responder_resources;
}

}  // namespace

int ConnectionManager::Connect(Id& id, const rdma_ucm_connect& command) {
  if (id.state != Id::kRouted) {
    return Refuse(Bug::kState, EINVAL, "rdma_connect comes once, after rdma_resolve_route");
  }
  const rdma_ucm_conn_param& given = command.conn_param;
  id.own = {.type = Message::kRequest,
            .parameters = given,
            .ece = command.ece,
            .psn = id.own.psn,
            .mtu = machine_.profile().mtu,
            .nic = id.nic,
            .pair_type = id.pair_type,
            .traffic_class = id.traffic_class,
            .ack_timeout = machine_.profile().is_ethernet() ? id.ack_timeout : std::nullopt,
            .kind = id.kind,
            .source = id.source,
            .destination = id.destination};
  if (const int error =
          TakePrivateData(id, "rdma_connect", given.private_data, given.private_data_len, id.own)) {
    return error;
  }
  id.state = Id::kConnecting;
  id.gives_up_at = Machine::Now() + kAnswerTimeout;
  const std::optional<internal::Strike> strike = machine_.faults().OnConnect(id.nic);
  if (!strike) {
    Dial(id);
  } else if (strike->fault == internal::Fault::kConnectReject) {
    OnPeerGone(id);
  } else {
    id.gives_up_at = internal::Later(Machine::Now(), strike->duration);
    WakeAt(id, id.gives_up_at);
  }
  return 0;
}

void ConnectionManager::Dial(Id& id) {
  const int error = machine_.IsDown(id.nic) ? EAGAIN : id.port.Dial(id.destination, id.connection);
  if (error == 0) {
    Watch(EPOLL_CTL_ADD, id.connection, kConnection, id.number);
    Send(id, id.own);
    WakeAt(id, id.is_datagram() ? id.gives_up_at : Machine::Now() + kProgramTimeout);
  } else if (error == EAGAIN) {
    WakeAt(id, std::min(id.gives_up_at, Machine::Now() + kRedial));
  } else if (error == ECONNREFUSED) {
    Explain("no process of this fabric listens on {}", id.destination.ToString());
    OnRejected(id, {.type = Message::kReject, .reason = kNobodyListens});
  } else {
    Say(internal::SystemFailure("cannot connect to " + id.destination.ToString(), error).message());
    End(id, EventType::kUnreachable, -error);
  }
}

void ConnectionManager::AcceptCallers(Id& listener) {
  for (const Descriptor& socket : listener.port.listeners()) {
    while (listener.unread < listener.backlog) {
      Descriptor caller(accept4(socket.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (!caller && (errno == EMFILE || errno == ENFILE)) {
        Say(internal::SystemFailure("cannot accept a connection", errno).message());
        WakeAt(listener, Machine::Now() + 1s);
      }
      if (!caller) break;
      Id* id = PeerOfThisUser(caller) ? NewId(*listener.channel, listener.space, listener.pair_type)
                                      : nullptr;
      if (id == nullptr) continue;
      id->state = Id::kArriving;
      id->listener = &listener;
      id->connection = OutOfTheWay(std::move(caller));
      ++listener.unread;
      Watch(EPOLL_CTL_ADD, id->connection, kConnection, id->number);
    }
  }
  Throttle(listener);
}

// One message at a time, as each may be the end of the id.
void ConnectionManager::Hear(Id& id) {
  if (!id.connection) return;
  Message message;
  const ssize_t bytes = recv(id.connection.get(), &message, sizeof message, 0);
  // A peer that left something unread reports that first, and then what it had sent.
  if (bytes < 0 && (errno == EAGAIN || errno == ECONNRESET || errno == EINTR)) return;
  if (bytes != sizeof message) {
    HangUp(id);
    return OnPeerGone(id);
  }
  if (message.type == Message::kRequest && id.state == Id::kArriving) return OnRequest(id, message);
  if (message.type == Message::kReply && id.state == Id::kConnecting) return OnReply(id, message);
  if (message.type == Message::kReject && id.state < Id::kEstablished)
    return OnRejected(id, message);
  if (message.type == Message::kReady && id.state == Id::kAccepted) {
    Raise(id, EventType::kEstablished);
    return Establish(id);
  }
  if (message.type != Message::kReady) OnPeerGone(id);
}

// A queue pair has one connection, so the peer must have forgotten the first. Both end.
bool ConnectionManager::RejectIfStale(const Id& id, const Message& message) {
  if (id.is_datagram()) return false;
  const auto first = std::ranges::find_if(ids_, [&](const auto& entry) {
    const Id& other = entry.second;
    return other.state == Id::kEstablished && other.peer_nic == message.nic &&
           other.peer->parameters.qp_num == message.parameters.qp_num;
  });
  if (first == ids_.end()) return false;
  Explain("queue pair {:#x} is connected already", message.parameters.qp_num);
  Send(id, {.type = Message::kReject, .reason = kStaleConnection});
  Disconnect(first->second);
  return true;
}

void ConnectionManager::OnRequest(Id& id, const Message& request) {
  const bool is_served = id.listener->state == Id::kListening &&
                         Attach(id, request.destination) == 0 &&
                         (request.pair_type == IBV_QPT_UD) == id.is_datagram();
  if (!is_served || !HasKind(machine_, id.nic, request.kind)) {
    Explain("a request for {} finds no NIC with the GID or the type that it needs",
            request.destination.ToString());
    Send(id, {.type = Message::kReject, .reason = kNobodyListens});
    return Remove(id);
  }
  if (RejectIfStale(id, request)) return Remove(id);
  id.state = Id::kRequested;
  id.source = request.destination;
  id.destination = request.source;
  id.kind = request.kind;
  id.pair_type = request.pair_type;
  id.traffic_class = request.traffic_class;
  id.ack_timeout = request.ack_timeout;
  id.has_route = true;
  MeetPeer(id, request);
  Raise(id, EventType::kConnectRequest, 0, DetailsOf(id, request));
}

int ConnectionManager::Accept(Id& id, const rdma_ucm_accept& command) {
  const rdma_ucm_conn_param& given = command.conn_param;
  if (id.state >= Id::kDisconnecting) return Refuse(EINVAL, "rdma_accept: the peer has given up");
  if (given.valid == 0 && id.state == Id::kReplied) {
    Send(id, {.type = Message::kReady});
    Establish(id);
    return 0;
  }
  if (given.valid == 0 || id.state != Id::kRequested) {
    return Refuse(
        Bug::kState, EINVAL,
        "rdma_accept takes the new id of a connect request, and rdma_establish an id that "
        "has had its response, each once");
  }
  Message reply{.type = Message::kReply,
                .parameters = given,
                .ece = command.ece,
                .psn = id.own.psn,
                .mtu = machine_.profile().mtu,
                .nic = id.nic};
  if (const int error =
          TakePrivateData(id, "rdma_accept", given.private_data, given.private_data_len, reply)) {
    Reject(id, {});
    return error;
  }
  reply.parameters.retry_count = 0;
  id.user = command.uid;
  id.own = reply;
  Send(id, reply);
  id.state = id.is_datagram() ? Id::kEnded : Id::kAccepted;
  id.is_datagram() ? HangUp(id) : WakeAt(id, Machine::Now() + kProgramTimeout);
  return 0;
}

void ConnectionManager::OnReply(Id& id, const Message& reply) {
  if (RejectIfStale(id, reply)) return End(id, EventType::kUnreachable, -ETIMEDOUT);
  MeetPeer(id, reply);
  rdma_ucm_event_resp details = DetailsOf(id, reply);
  if (id.is_datagram()) {
    details.param.ud.qp_num = reply.parameters.qp_num;
    details.param.ud.qkey = kDatagramQkey;
    details.param.ud.ah_attr = AddressOfPeer(machine_, id);
    return End(id, EventType::kEstablished, 0, details);
  }
  WakeAt(id, kNever);
  id.state = Id::kReplied;
  Raise(id, EventType::kConnectResponse, 0, details);
}

void ConnectionManager::Establish(Id& id) {
  WakeAt(id, kNever);
  id.state = Id::kEstablished;
  if (id.is_doomed) Sever(id.peer->parameters.qp_num);
}

// Data can overtake the confirmation.
int ConnectionManager::Notify(Id& id, uint32_t event) {
  if (event != IBV_EVENT_COMM_EST)
    return Refuse(EINVAL, "rdma_notify takes only IBV_EVENT_COMM_EST");
  if (id.state != Id::kAccepted) return id.state == Id::kEstablished ? EISCONN : EINVAL;
  Raise(id, EventType::kEstablished);
  Establish(id);
  return 0;
}

int ConnectionManager::Reject(Id& id, const rdma_ucm_reject& command) {
  if (id.state < Id::kConnecting || id.state >= Id::kEstablished) {
    return Refuse(EINVAL, "rdma_reject: the id has no connection under way");
  }
  Message rejection{.type = Message::kReject,
                    .reason = command.reason != 0 ? command.reason : kRejectedByConsumer};
  if (const int error = TakePrivateData(id, "rdma_reject", command.private_data,
                                        command.private_data_len, rejection)) {
    return error;
  }
  Send(id, rejection);
  HangUp(id);
  WakeAt(id, kNever);
  id.state = Id::kEnded;
  return 0;
}

void ConnectionManager::OnRejected(Id& id, const Message& rejection) {
  Message padded = rejection;
  padded.parameters.private_data_len = PrivateBytes(id, Message::kReject);
  if (!id.is_datagram())
    return End(id, EventType::kRejected, rejection.reason, DetailsOf(id, padded));
  End(id, EventType::kUnreachable,
      rejection.reason == kNobodyListens ? kServiceUnsupported : kServiceRefused,
      DetailsOf(id, padded));
}

// The caller hears of it only when the peer has done the same, or has destroyed its id.
int ConnectionManager::Disconnect(Id& id) {
  if (id.state < Id::kConnecting) return Refuse(EINVAL, "rdma_disconnect: the id never connected");
  if (id.state != Id::kEstablished && id.state != Id::kPeerDisconnected) return 0;
  Send(id, {.type = Message::kDisconnect});
  if (id.state == Id::kPeerDisconnected) {
    EnterTimewait(id);
  } else {
    id.state = Id::kDisconnecting;
    WakeAt(id, Machine::Now() + kAnswerTimeout);
  }
  return 0;
}

// It has disconnected, destroyed its id or died.
void ConnectionManager::OnPeerGone(Id& id) {
  if (id.state == Id::kArriving) return Remove(id);
  // A datagram's request stands by itself, and its answer is simply lost.
  if (id.state == Id::kRequested && id.is_datagram()) return;
  if (id.state < Id::kEstablished) {
    return OnRejected(id, {.type = Message::kReject, .reason = kRejectedByConsumer});
  }
  if (id.state > Id::kDisconnecting) return;
  Raise(id, EventType::kDisconnected);
  if (std::exchange(id.state, Id::kPeerDisconnected) == Id::kDisconnecting) EnterTimewait(id);
}

// Each end hears that the other has disconnected.
void ConnectionManager::Sever(uint32_t peer_pair) {
  for (auto& [number, id] : ids_) {
    if (!id.peer || id.peer->parameters.qp_num != peer_pair) continue;
    id.is_doomed = true;
    if (id.state != Id::kEstablished) continue;
    HangUp(id);
    OnPeerGone(id);
  }
}

void ConnectionManager::EnterTimewait(Id& id) {
  HangUp(id);
  id.state = Id::kTimewait;
  WakeAt(id, Machine::Now() + kTimewait);
}

void ConnectionManager::End(Id& id, EventType type, int status,
                            const rdma_ucm_event_resp& details) {
  HangUp(id);
  WakeAt(id, kNever);
  id.state = Id::kEnded;
  Raise(id, type, status, details);
}

void ConnectionManager::OnTimer(Id& id) {
  if (id.state == Id::kListening) return Throttle(id);
  if (id.state == Id::kTimewait) return End(id, EventType::kTimewaitExit, 0);
  if (id.state == Id::kConnecting && !id.connection && Machine::Now() < id.gives_up_at)
    return Dial(id);
  Explain("{} has not answered in time", id.destination.ToString());
  if (id.state != Id::kDisconnecting) return End(id, EventType::kUnreachable, -ETIMEDOUT);
  Raise(id, EventType::kDisconnected, -ETIMEDOUT);
  EnterTimewait(id);
}

}  // namespace fenceline::nic
