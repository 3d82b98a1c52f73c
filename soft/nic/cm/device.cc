#include "soft/nic/cm/device.h"

#include <fcntl.h>
#include <sys/syscall.h>

#include <cstring>

#include "soft/nic/cm/manager.h"
#include "soft/nic/cm/routes.h"
#include "soft/nic/reports.h"
#include "soft/nic/setup/sysfs.h"

namespace fenceline::nic {
namespace {

// NOLINTNEXTLINE(*-non-const-global-variables)
std::atomic<bool> was_opened = false;

// Of Linux 6.18, whose header we may not have.
constexpr uint32_t kWriteEvent = 24;
struct WriteEvent {
  uint32_t id;
  uint32_t reserved;
  uint32_t event;
  uint32_t status;
  decltype(rdma_ucm_event_resp::param) param;
};

class Call {
 public:
  Call(ConnectionManager& manager, EventChannel& channel, int file,
       std::span<const std::byte> bytes)
      : manager_(manager), channel_(channel), file_(file), body_(bytes.subspan(sizeof header_)) {
    std::memcpy(&header_, bytes.data(), sizeof header_);
  }

  // Returns an error number. EAGAIN means that no event waits.
  int Run();

 private:
  // An older library sends and takes shorter structures.
  template <typename Body>
  Body Read() const {
    Body body{};
    std::memcpy(&body, body_.data(), std::min(body_.size(), sizeof body));
    return body;
  }

  template <typename Value>
  int Answer(uint64_t response, const Value& value) const {
    // NOLINTNEXTLINE(*-int-to-ptr)
    std::memcpy(reinterpret_cast<void*>(response), &value,
                std::min<size_t>(header_.out, sizeof value));
    return 0;
  }

  template <typename Body, typename Act>
  int OnId(const Act& act) {
    const auto body = Read<Body>();
    Id* id = manager_.Find(channel_, body.id);
    if (id == nullptr) return Refuse(ENOENT, "this event channel has no id {}", body.id);
    if (id->state == Id::kRemoved && header_.cmd != RDMA_USER_CM_CMD_DESTROY_ID) {
      return Refuse(ENXIO, "the id's NIC was removed; destroy the id");
    }
    return act(*id, body);
  }

  int Migrate();
  int RunOnId();

  ConnectionManager& manager_;
  EventChannel& channel_;
  const int file_;
  rdma_ucm_cmd_hdr header_{};
  std::span<const std::byte> body_;
};

int Call::Migrate() {
  const auto body = Read<rdma_ucm_migrate_id>();
  const auto from_file = static_cast<int>(body.fd);
  const EventChannel* from = manager_.ChannelOf(from_file);
  Id* id = from != nullptr ? manager_.Find(*from, body.id) : nullptr;
  if (id == nullptr) return Refuse(ENOENT, "rdma_migrate_id: its event channel has no such id");
  return Answer(body.response, manager_.Migrate(*id, from_file, channel_));
}

int Call::Run() {
  uint32_t number = 0;
  switch (header_.cmd) {
    case RDMA_USER_CM_CMD_CREATE_ID: {
      const auto body = Read<rdma_ucm_create_id>();
      const int error = manager_.Create(channel_, body, number);
      return error != 0 ? error : Answer(body.response, number);
    }
    case RDMA_USER_CM_CMD_GET_EVENT: {
      rdma_ucm_event_resp event{};
      if (!manager_.TakeEvent(channel_, file_, event)) return EAGAIN;
      return Answer(Read<rdma_ucm_get_event>().response, event);
    }
    case RDMA_USER_CM_CMD_LEAVE_MCAST: {
      const auto body = Read<rdma_ucm_destroy_id>();
      const int error = manager_.Leave(file_, body.id, number);
      return error != 0 ? error : Answer(body.response, number);
    }
    case RDMA_USER_CM_CMD_MIGRATE_ID: return Migrate();
    // The library tries AF_IB when it starts. Refused, it keeps to the commands for IP.
    case RDMA_USER_CM_CMD_BIND: return EAFNOSUPPORT;
    default: return RunOnId();
  }
}

int Call::RunOnId() {
  using std::bind_front;
  ConnectionManager& manager = manager_;
  switch (header_.cmd) {
    case RDMA_USER_CM_CMD_DESTROY_ID:
      return OnId<rdma_ucm_destroy_id>([&](Id& id, const auto& body) {
        return Answer(body.response, manager.Destroy(id, file_));
      });
    case RDMA_USER_CM_CMD_BIND_IP:
      return OnId<rdma_ucm_bind_ip>(
          [&](Id& id, const auto& body) { return manager.Bind(id, {body.addr}); });
    case RDMA_USER_CM_CMD_RESOLVE_IP:
      return OnId<rdma_ucm_resolve_ip>([&](Id& id, const auto& body) {
        return manager.Resolve(id, {body.src_addr}, {body.dst_addr});
      });
    case RDMA_USER_CM_CMD_RESOLVE_ROUTE:
      return OnId<rdma_ucm_resolve_route>(
          [&](Id& id, const auto&) { return manager.ResolveRoute(id); });
    case RDMA_USER_CM_CMD_QUERY_ROUTE:
      return OnId<rdma_ucm_query>([&](Id& id, const auto& body) {
        return Answer(body.response, RouteOf(manager.machine(), id));
      });
    case RDMA_USER_CM_CMD_LISTEN:
      return OnId<rdma_ucm_listen>(
          [&](Id& id, const auto& body) { return manager.Listen(id, body.backlog); });
    case RDMA_USER_CM_CMD_CONNECT:
      return OnId<rdma_ucm_connect>(bind_front(&ConnectionManager::Connect, &manager));
    case RDMA_USER_CM_CMD_ACCEPT:
      return OnId<rdma_ucm_accept>(bind_front(&ConnectionManager::Accept, &manager));
    case RDMA_USER_CM_CMD_REJECT:
      return OnId<rdma_ucm_reject>(bind_front(&ConnectionManager::Reject, &manager));
    case RDMA_USER_CM_CMD_SET_OPTION:
      return OnId<rdma_ucm_set_option>(bind_front(&ConnectionManager::SetOption, &manager));
    case RDMA_USER_CM_CMD_DISCONNECT:
      return OnId<rdma_ucm_disconnect>([&](Id& id, const auto&) { return manager.Disconnect(id); });
    case RDMA_USER_CM_CMD_NOTIFY:
      return OnId<rdma_ucm_notify>(
          [&](Id& id, const auto& body) { return manager.Notify(id, body.event); });
    case RDMA_USER_CM_CMD_INIT_QP_ATTR:
      return OnId<rdma_ucm_init_qp_attr>([&](Id& id, const auto& body) {
        ib_uverbs_qp_attr attributes{};
        const int error = PairAttributesOf(manager.machine(), id, body.qp_state, attributes);
        return error != 0 ? error : Answer(body.response, attributes);
      });
    case RDMA_USER_CM_CMD_JOIN_IP_MCAST:
      return OnId<rdma_ucm_join_ip_mcast>([&](Id& id, const auto& body) {
        uint32_t membership = 0;
        const int error = manager.Join(id, {body.addr}, body.uid, membership);
        return error != 0 ? error : Answer(body.response, membership);
      });
    case kWriteEvent:
      return OnId<WriteEvent>([&](Id& id, const WriteEvent& body) {
        manager.Raise(id, static_cast<EventType>(body.event), static_cast<int>(body.status),
                      {.param = body.param});
        return 0;
      });
    default: return Unsupported(fmt::format("command {} of the connection manager", header_.cmd));
  }
}

int RunOnce(int file, std::span<const std::byte> command) {
  if (Machine* machine = Machine::IfRunning()) {
    const Locked locked(*machine);
    auto* manager = static_cast<ConnectionManager*>(machine->connections());
    if (manager != nullptr) manager->CatchUp();
    if (EventChannel* channel = manager != nullptr ? manager->ChannelOf(file) : nullptr) {
      return Call(*manager, *channel, file, command).Run();
    }
  }
  return Refuse(EACCES, "the event channel was made before a fork; make another in the child");
}

}  // namespace

int OpenConnectionManager(int flags) {
  Machine* machine = Machine::OfProcess();
  if (machine == nullptr) return -1;
  const Locked locked(*machine);
  ConnectionManager* manager = ConnectionManager::Of(*machine);
  was_opened = true;
  return manager != nullptr ? manager->Open(flags) : -1;
}

bool IsForConnectionManager(int file, std::span<const std::byte> bytes) {
  rdma_ucm_cmd_hdr header{};
  if (!was_opened.load(std::memory_order_relaxed) || bytes.size() <= sizeof header ||
      bytes.size() > sizeof header + 512 || bytes.data() == nullptr) {
    return false;
  }
  std::memcpy(&header, bytes.data(), sizeof header);
  // Not through libc, whose stand-in shows the socket as a device.
  struct stat found{};
  return header.cmd < 256 && sizeof header + header.in == bytes.size() &&
         syscall(SYS_fstat, file, &found) == 0 && found.st_mode == (S_IFSOCK | kDeviceMark);
}

// The wait is a read, so that signals, cancellation and O_NONBLOCK act as on the kernel's.
ssize_t CommandConnectionManager(int file, std::span<const std::byte> command) {
  while (true) {
    const int error = RunOnce(file, command);
    if (error == 0) return std::ssize(command);
    if (error != EAGAIN) return Refused{error}.MinusOne();
    char bell = 0;
    const ssize_t bytes = recv(file, &bell, 1, MSG_PEEK);
    if (bytes <= 0) return Refused{bytes < 0 ? errno : EIO}.MinusOne();
  }
}

}  // namespace fenceline::nic
