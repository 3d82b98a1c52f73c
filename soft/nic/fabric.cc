#include "soft/nic/fabric.h"

#include <sys/uio.h>

#include <cerrno>
#include <cstring>

#include "soft/nic/log.h"
#include "transport/base/errors.h"
#include "transport/base/random.h"

namespace fenceline::nic {
namespace {

// It comes with a descriptor: the requester's with the channel, the responder's with its tables.
struct Greeting {
  int64_t pid = 0;       // As the sender knows itself.
  int64_t seen_pid = 0;  // As it knows the other.
  uint64_t tables = 0;
};

struct GreetingMessage {
  explicit GreetingMessage(Greeting& greeting) : part{&greeting, sizeof greeting} {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec part;
  msghdr header{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
};

bool SendGreeting(const Wire& wire, Greeting greeting, const Descriptor& file) {
  GreetingMessage message(greeting);
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  const int descriptor = file.get();
  std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
  return sendmsg(wire.socket.get(), &message.header, MSG_NOSIGNAL) == sizeof greeting;
}

ssize_t ReceiveGreeting(const Wire& wire, Greeting& greeting, Descriptor& file) {
  GreetingMessage message(greeting);
  const ssize_t bytes = recvmsg(wire.socket.get(), &message.header, MSG_CMSG_CLOEXEC);
  const cmsghdr* rights = bytes > 0 ? CMSG_FIRSTHDR(&message.header) : nullptr;
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
    file = Descriptor(descriptor);
  }
  return bytes;
}

bool IsOfThisUser(Wire& wire) {
  const std::optional<pid_t> peer = PeerOfThisUser(wire.socket);
  wire.pid = peer.value_or(0);
  return peer.has_value();
}

// Across PID namespaces the owner could not look at the thread that copies. See direct.h.
bool MayCopy(const Wire& wire, const Greeting& greeting, pid_t own_pid) {
  if (greeting.pid != wire.pid || greeting.seen_pid != own_pid) return false;
  char byte = 0;
  const iovec local{&byte, 1};
  const iovec remote{reinterpret_cast<void*>(greeting.tables), 1};  // NOLINT(*-int-to-ptr)
  return wire.pid == own_pid || process_vm_readv(wire.pid, &local, 1, &remote, 1, 0) == 1;
}

}  // namespace

void Wire::Wake(bool urgent) const {
  std::atomic<Wakefulness>& state = requests ? channel->responder : channel->requester;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  const Wakefulness found = state.load(std::memory_order_relaxed);
  if (found == Wakefulness::kWoken || (found == Wakefulness::kDozing && !urgent)) return;
  state = Wakefulness::kWoken;
  send(socket.get(), "", 1, MSG_NOSIGNAL);
}

SocketName Fabric::NameOf(uint32_t slot) const { return {settings_, std::to_string(slot)}; }

Status Fabric::Join() {
  pid_ = getpid();
  tables_ = MakeShared<Tables>(tables_file_);
  if (tables_ == nullptr) return internal::SystemFailure("cannot make shared memory", errno);
  tables_->port_mtu = settings_.profile.mtu;
  tables_->flaw = settings_.profile.flaw;
  listener_ = NewSocket();
  const uint32_t slots = settings_.profile.slots;
  const uint64_t first = internal::SystemRandom() % slots;
  for (uint32_t i = 0; i < slots && listener_; ++i) {
    slot_ = 1 + (first + i) % slots;
    if (NameOf(slot_).Bind(listener_) && listen(listener_.get(), SOMAXCONN) == 0) {
      by_slot_.resize(slots + 1);
      return {};
    }
    if (errno != EADDRINUSE) break;
  }
  if (errno != EADDRINUSE) return internal::SystemFailure("cannot join the fabric", errno);
  return internal::Failure(Code::kUnavailable,
                           "the fabric has its {} processes; name another with --fabric", slots);
}

Wire* Fabric::Reach(uint32_t slot) {
  if (slot >= by_slot_.size()) return nullptr;
  if (by_slot_[slot] != nullptr) return by_slot_[slot];
  Wire wire;
  wire.requests = true;
  wire.slot = slot;
  wire.socket = NewSocket();
  if (wire.socket && (!NameOf(slot).Dial(wire.socket) || !IsOfThisUser(wire))) return nullptr;
  Descriptor file;
  if (wire.socket) wire.channel = MakeShared<Channel>(file);
  if (wire.channel == nullptr) {
    Say(internal::SystemFailure("cannot reach a peer", errno).message());
    return nullptr;
  }
  if (!SendGreeting(wire, {}, file)) return nullptr;
  has_unwatched_ = true;
  return by_slot_[slot] = &wires_.emplace_back(std::move(wire));
}

void Fabric::Watch(std::vector<pollfd>& sockets) {
  has_unwatched_ = false;
  // Or the thread would spin. It tries again when anything else wakes it.
  const int listener = std::exchange(cannot_accept_, false) ? -1 : listener_.get();
  sockets.push_back({.fd = listener, .events = POLLIN, .revents = 0});
  for (const Wire& wire : wires_) {
    sockets.push_back({.fd = wire.socket.get(), .events = POLLIN, .revents = 0});
  }
}

// Others only append wires, so those that were watched are still the first.
void Fabric::Attend(std::span<const pollfd> sockets) {
  auto wire = wires_.begin();
  for (const pollfd& socket : sockets.subspan(1)) {
    if (socket.revents != 0) Hear(*wire);
    ++wire;
  }
  if (sockets.front().revents != 0) Accept();
}

void Fabric::ListInboundRings(std::vector<const Ring*>& rings) const {
  for (const Wire& wire : wires_) {
    if (wire.channel == nullptr) continue;
    rings.push_back(wire.requests ? &wire.channel->responses : &wire.channel->requests);
  }
}

void Fabric::Accept() {
  while (true) {
    Wire wire;
    wire.socket =
        Descriptor(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!wire.socket) break;
    if (IsOfThisUser(wire)) Hear(wires_.emplace_back(std::move(wire)));
  }
  cannot_accept_ = errno == EMFILE || errno == ENFILE;
  if (cannot_accept_) Say(internal::SystemFailure("cannot accept a peer", errno).message());
}

void Fabric::Hear(Wire& wire) {
  while (!wire.closed) {
    Greeting greeting;
    Descriptor file;
    const ssize_t bytes = ReceiveGreeting(wire, greeting, file);
    if (bytes < 0 && errno == EAGAIN) return;
    // A peer that ended with wake-ups unread reports that first, and then what it had sent.
    if (bytes < 0 && (errno == ECONNRESET || errno == EINTR)) continue;
    wire.closed = bytes <= 0;
    if (bytes != sizeof greeting || std::exchange(wire.greeted, true)) continue;
    if (!wire.requests) {
      wire.channel = MapShared<Channel>(file);
      wire.closed = wire.channel == nullptr;
      SendGreeting(
          wire,
          {.pid = pid_, .seen_pid = wire.pid, .tables = reinterpret_cast<uintptr_t>(tables_.get())},
          tables_file_);
    } else if (settings_.uses_ptrace && MayCopy(wire, greeting, pid_)) {
      wire.tables = MapShared<Tables>(file);
    }
  }
}

void Fabric::Remove(const Wire& wire) {
  if (wire.requests) by_slot_[wire.slot] = nullptr;
  wires_.remove_if([&](const Wire& each) { return &each == &wire; });
}

void Fabric::Announce(Wakefulness state) {
  for (const Wire& wire : wires_) {
    if (wire.channel == nullptr) continue;
    (wire.requests ? wire.channel->requester : wire.channel->responder) = state;
  }
}

void Fabric::Abandon() {
  listener_ = {};
  tables_file_ = {};
  wires_.clear();
  by_slot_.clear();
  // The child may still destroy what it inherited, and that must not reach the parent's tables.
  if (mmap(tables_.get(), sizeof(Tables), PROT_READ | PROT_WRITE,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) == MAP_FAILED) {
    mprotect(tables_.get(), sizeof(Tables), PROT_NONE);
  }
}

}  // namespace fenceline::nic
