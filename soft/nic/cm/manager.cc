#include "soft/nic/cm/manager.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "soft/nic/reports.h"
#include "soft/nic/setup/sysfs.h"

namespace fenceline::nic {
namespace {

// librdmacm indexes no more.
constexpr uint32_t kMaxIds = 1 << 16;
constexpr int kSourceBits = 2;

void RingBell(const EventChannel& channel) {
  send(channel.own_end.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

// After events were taken away. One byte stays while any are left.
void QuietBell(const EventChannel& channel, int file) {
  std::array<char, 512> bytes{};
  const ssize_t waiting = recv(file, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_PEEK);
  const ssize_t extra = waiting - (channel.events.empty() ? 0 : 1);
  if (extra > 0) recv(file, bytes.data(), extra, MSG_DONTWAIT);
  if (waiting == std::ssize(bytes)) QuietBell(channel, file);
}

std::optional<uint64_t> InodeOf(int file) {
  struct stat found{};
  return fstat(file, &found) == 0 ? std::optional(found.st_ino) : std::nullopt;
}

}  // namespace

ConnectionManager* ConnectionManager::Of(Machine& machine) {
  if (machine.connections() == nullptr) {
    std::unique_ptr<ConnectionManager> made(new ConnectionManager(machine));
    if (!made->Start()) return nullptr;
    machine.set_connections(std::move(made));
  }
  return static_cast<ConnectionManager*>(machine.connections());
}

bool ConnectionManager::Start() {
  epoll_ = Descriptor(epoll_create1(EPOLL_CLOEXEC));
  timer_ = Descriptor(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
  if (!epoll_ || !timer_) return false;
  Watch(EPOLL_CTL_ADD, timer_, kTimer, 0);
  const auto run = [](void* with) -> void* {
    auto& manager = *static_cast<ConnectionManager*>(with);
    // It ends only if the program closes descriptors that are not its own.
    for (epoll_event any{}; epoll_wait(manager.epoll_.get(), &any, 1, -1) >= 0 || errno == EINTR;) {
      const Locked locked(manager.machine_);
      manager.CatchUp();
    }
    return nullptr;
  };
  errno = StartThread("fenceline-cm", run, this);
  return errno == 0;
}

void ConnectionManager::Watch(int operation, const Descriptor& file, Source source, uint64_t number,
                              bool reads) {
  epoll_event event{.events = reads ? EPOLLIN : 0U,
                    .data = {.u64 = number << kSourceBits | source}};
  epoll_ctl(epoll_.get(), operation, file.get(), &event);
}

// A number may have passed to a new id meanwhile. Nothing blocks, so that does no harm.
void ConnectionManager::CatchUp() {
  std::array<epoll_event, 64> ready{};
  const int count = epoll_wait(epoll_.get(), ready.data(), ready.size(), 0);
  for (const epoll_event& event : std::span(ready).first(std::max(count, 0))) {
    const auto source = static_cast<Source>(event.data.u64 % (1 << kSourceBits));
    const uint64_t number = event.data.u64 >> kSourceBits;
    if (source == kTimer) {
      RunTimers();
    } else if (source == kChannel) {
      OnChannelClosed(number);
    } else if (const auto id = ids_.find(number); id != ids_.end()) {
      source == kListener ? AcceptCallers(id->second) : Hear(id->second);
    }
  }
}

void ConnectionManager::WakeAt(Id& id, TimePoint time) {
  timers_.erase({std::exchange(id.wakes_at, time), id.number});
  if (time == kNever) return;
  timers_.emplace(time, id.number);
  if (timers_.begin()->second != id.number) return;
  // RunTimers() sets the real time.
  const itimerspec at_once{.it_interval = {}, .it_value = {.tv_sec = 0, .tv_nsec = 1}};
  timerfd_settime(timer_.get(), 0, &at_once, nullptr);
}

void ConnectionManager::RunTimers() {
  const TimePoint now = Machine::Now();
  while (!timers_.empty() && timers_.begin()->first <= now) {
    Id& id = ids_.at(timers_.begin()->second);
    WakeAt(id, kNever);
    OnTimer(id);
  }
  const Duration left = timers_.empty() ? Duration::zero() : timers_.begin()->first - now;
  const itimerspec next{.it_interval = {}, .it_value = ToTimespec(left)};
  timerfd_settime(timer_.get(), 0, &next, nullptr);
}

int ConnectionManager::Open(int flags) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) return -1;
  const int file = ends[0];
  fchmod(file, kDeviceMark);
  fcntl(file, F_SETFL, flags & O_NONBLOCK);
  if ((flags & O_CLOEXEC) == 0) fcntl(file, F_SETFD, 0);
  const uint64_t inode = InodeOf(file).value_or(0);
  const EventChannel& channel = channels_[inode] = {OutOfTheWay(Descriptor(ends[1]))};
  Watch(EPOLL_CTL_ADD, channel.own_end, kChannel, inode, false);
  return file;
}

EventChannel* ConnectionManager::ChannelOf(int file) {
  const auto found = channels_.find(InodeOf(file).value_or(0));
  return found != channels_.end() ? &found->second : nullptr;
}

void ConnectionManager::OnChannelClosed(uint64_t inode) {
  const auto channel = channels_.find(inode);
  if (channel == channels_.end()) return;
  std::vector<uint32_t> numbers;
  for (const auto& [number, id] : ids_) {
    if (id.channel == &channel->second) numbers.push_back(number);
  }
  for (const uint32_t number : numbers) {
    if (const auto id = ids_.find(number); id != ids_.end()) Remove(id->second);
  }
  Watch(EPOLL_CTL_DEL, channel->second.own_end, kChannel, inode);
  channels_.erase(channel);
}

Id* ConnectionManager::Find(const EventChannel& channel, uint32_t number) {
  const auto found = ids_.find(number);
  return found != ids_.end() && found->second.channel == &channel ? &found->second : nullptr;
}

Id* ConnectionManager::NewId(EventChannel& channel, uint16_t space, uint8_t pair_type) {
  if (ids_.size() == kMaxIds) return Refuse(ENOMEM, "the process has its {} ids", kMaxIds);
  do {
    last_id_ = (last_id_ + 1) % kMaxIds;
  } while (ids_.contains(last_id_));
  Id id{.number = last_id_,
        .channel = &channel,
        .space = space,
        .pair_type = pair_type,
        .port = {machine_.settings(), space}};
  id.own.psn = internal::SystemRandom() & kPsnMask;
  return &ids_.emplace(last_id_, std::move(id)).first->second;
}

int ConnectionManager::Create(EventChannel& channel, const rdma_ucm_create_id& command,
                              uint32_t& number) {
  uint8_t pair_type = command.qp_type;
  switch (command.ps) {
    case RDMA_PS_TCP: pair_type = IBV_QPT_RC; break;
    case RDMA_PS_UDP:
    case RDMA_PS_IPOIB: pair_type = IBV_QPT_UD; break;
    case RDMA_PS_IB: break;
    default:
      return Refuse(Bug::kRequest, EINVAL, "rdma_create_id: {:#x} is no port space", command.ps);
  }
  Id* id = NewId(channel, command.ps, pair_type);
  if (id == nullptr) return errno;
  id->user = command.uid;
  number = id->number;
  return 0;
}

uint32_t ConnectionManager::Destroy(Id& id, int file) {
  const uint32_t events_read = id.events_read;
  const EventChannel& channel = *id.channel;
  Remove(id);
  QuietBell(channel, file);
  return events_read;
}

void ConnectionManager::Remove(Id& id) {
  Withdraw(id);
  std::erase_if(memberships_, [&](const auto& entry) { return entry.second.id == &id; });
  std::erase_if(id.channel->events, [&](const Event& event) {
    return event.owner == &id || event.answer.id == id.number;
  });
  if (id.listener != nullptr) {
    --id.listener->unread;
    Throttle(*id.listener);
  }
  for (auto next = ids_.begin(); id.unread > 0 && next != ids_.end();) {
    Id& caller = next++->second;
    if (caller.listener == &id) Remove(caller);
  }
  ids_.erase(id.number);
}

void ConnectionManager::Withdraw(Id& id) {
  HangUp(id);
  WakeAt(id, kNever);
  for (const Descriptor& listener : id.port.listeners())
    Watch(EPOLL_CTL_DEL, listener, kListener, 0);
  id.port.Close();
}

// A child that has not yet closed its copy would keep it open, and in the epoll set.
void ConnectionManager::HangUp(Id& id) {
  if (!id.connection) return;
  Watch(EPOLL_CTL_DEL, id.connection, kConnection, 0);
  shutdown(id.connection.get(), SHUT_RDWR);
  id.connection = {};
}

// Beyond the backlog callers wait, as the kernel leaves them to retry.
void ConnectionManager::Throttle(Id& listener) {
  const bool has_room = listener.unread < listener.backlog && listener.wakes_at == kNever;
  for (const Descriptor& socket : listener.port.listeners()) {
    Watch(EPOLL_CTL_MOD, socket, kListener, listener.number, has_room);
  }
}

uint32_t ConnectionManager::Migrate(Id& id, int from_file, EventChannel& to) {
  EventChannel& from = *id.channel;
  if (&from == &to) return id.events_read;
  for (auto& [number, each] : ids_) {
    if (&each == &id || each.listener == &id) each.channel = &to;
  }
  for (const Event& event : from.events) {
    if (event.owner == &id) Push(to, event);
  }
  std::erase_if(from.events, [&](const Event& event) { return event.owner == &id; });
  QuietBell(from, from_file);
  return id.events_read;
}

void ConnectionManager::Push(EventChannel& channel, const Event& event) {
  channel.events.push_back(event);
  RingBell(channel);
}

void ConnectionManager::Raise(Id& id, EventType type, int status,
                              const rdma_ucm_event_resp& details) {
  Id& owner = type == EventType::kConnectRequest && id.listener != nullptr ? *id.listener : id;
  if (owner.user == 0) return;
  Event event{.answer = details, .owner = &owner};
  event.answer.uid = owner.user;
  event.answer.id = id.number;
  event.answer.event = static_cast<uint32_t>(type);
  event.answer.status = status;
  Push(*id.channel, event);
}

bool ConnectionManager::TakeEvent(EventChannel& channel, int file, rdma_ucm_event_resp& answer) {
  if (channel.events.empty()) {
    QuietBell(channel, file);
    return false;
  }
  const Event event = channel.events.front();
  channel.events.pop_front();
  QuietBell(channel, file);
  answer = event.answer;
  ++event.owner->events_read;
  if (event.membership) {
    answer.id = *event.membership;
    ++memberships_.at(*event.membership).events_read;
  } else if (Id* listener = std::exchange(ids_.at(answer.id).listener, nullptr)) {
    --listener->unread;
    Throttle(*listener);
  }
  return true;
}

int ConnectionManager::Leave(int file, uint32_t membership, uint32_t& events_read) {
  const auto found = memberships_.find(membership);
  if (found == memberships_.end()) return Refuse(ENOENT, "rdma_leave_multicast: it is no member");
  EventChannel& channel = *found->second.id->channel;
  events_read = found->second.events_read;
  memberships_.erase(found);
  std::erase_if(channel.events, [&](const Event& event) { return event.membership == membership; });
  QuietBell(channel, file);
  return 0;
}

// A listener on a wildcard has no NIC, and outlives them all.
void ConnectionManager::OnNicRemoved(int nic) {
  for (auto& [number, id] : ids_) {
    if (id.nic != nic || id.state == Id::kRemoved) continue;
    Withdraw(id);
    id.state = Id::kRemoved;
    Raise(id, EventType::kDeviceRemoval);
  }
}

// Closing a copy tells nobody. A child that kept one would hide its parent's death.
void ConnectionManager::Abandon() {
  ids_.clear();
  channels_.clear();
  epoll_ = {};
  timer_ = {};
}

}  // namespace fenceline::nic
