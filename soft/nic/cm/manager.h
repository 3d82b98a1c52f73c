// The kernel's side of librdmacm, for one process. The machine's lock guards it. A thread hears the
// peers, and each command first catches up with them.
//
// manager.cc keeps the ids and their events, binding.cc gives them addresses, and connecting.cc has
// the handshakes.
#pragma once

#include <map>
#include <set>

#include "soft/nic/cm/id.h"
#include "soft/nic/machine.h"

namespace fenceline::nic {

class ConnectionManager final : public Connections {
 public:
  // Starts it at the first call. Null, with errno set, if that fails.
  static ConnectionManager* Of(Machine& machine);
  const Machine& machine() const { return machine_; }

  // Returns the program's descriptor, or -1.
  int Open(int flags);
  // By the program's descriptor. Null if it came from another process.
  EventChannel* ChannelOf(int file);
  Id* Find(const EventChannel& channel, uint32_t number);
  void CatchUp();

  // The commands. Those with an int return an error number. `file` is the program's descriptor.
  int Create(EventChannel& channel, const rdma_ucm_create_id& command, uint32_t& number);
  // Returns how many of its events were read.
  uint32_t Destroy(Id& id, int file);
  uint32_t Migrate(Id& id, int from_file, EventChannel& to);
  bool TakeEvent(EventChannel& channel, int file, rdma_ucm_event_resp& answer);
  void Raise(Id& id, EventType type, int status = 0, const rdma_ucm_event_resp& details = {});

  int SetOption(Id& id, const rdma_ucm_set_option& command);
  int Bind(Id& id, Address address);
  int Resolve(Id& id, const Address& source, const Address& destination);
  int ResolveRoute(Id& id);
  int Listen(Id& id, uint32_t backlog);
  int Join(Id& id, const Address& group, uint64_t user, uint32_t& membership);
  int Leave(int file, uint32_t membership, uint32_t& events_read);

  int Connect(Id& id, const rdma_ucm_connect& command);
  int Accept(Id& id, const rdma_ucm_accept& command);
  int Reject(Id& id, const rdma_ucm_reject& command);
  int Disconnect(Id& id);
  int Notify(Id& id, uint32_t event);

  void Sever(uint32_t peer_pair) override;
  void OnNicRemoved(int nic) override;
  void Abandon() override;

 private:
  struct Membership {
    Id* id = nullptr;
    uint32_t events_read = 0;
  };

  // What an entry of the epoll set is. Its id or inode is in the bits above.
  enum Source : uint8_t { kTimer, kChannel, kListener, kConnection };

  explicit ConnectionManager(Machine& machine) : machine_(machine) {}
  bool Start();
  void Watch(int operation, const Descriptor& file, Source source, uint64_t number,
             bool reads = true);
  void WakeAt(Id& id, TimePoint time);
  void RunTimers();
  void OnChannelClosed(uint64_t inode);
  Id* NewId(EventChannel& channel, uint16_t space, uint8_t pair_type);
  void Push(EventChannel& channel, const Event& event);
  void Remove(Id& id);
  // Ends all that others can see of it.
  void Withdraw(Id& id);
  void HangUp(Id& id);
  void Throttle(Id& listener);

  int Attach(Id& id, const Address& address);

  void Dial(Id& id);
  void AcceptCallers(Id& listener);
  void Hear(Id& id);
  bool RejectIfStale(const Id& id, const Message& message);
  void OnRequest(Id& id, const Message& request);
  void OnReply(Id& id, const Message& reply);
  void OnRejected(Id& id, const Message& rejection);
  void OnPeerGone(Id& id);
  void OnTimer(Id& id);
  void Establish(Id& id);
  void EnterTimewait(Id& id);
  void End(Id& id, EventType type, int status, const rdma_ucm_event_resp& details = {});

  Machine& machine_;
  Descriptor epoll_;
  Descriptor timer_;
  std::map<uint64_t, EventChannel> channels_;  // By the inode of the program's end.
  std::map<uint32_t, Id> ids_;
  uint32_t last_id_ = 0;
  std::map<uint32_t, Membership> memberships_;
  uint32_t last_membership_ = 0;
  std::set<std::pair<TimePoint, uint32_t>> timers_;
};

}  // namespace fenceline::nic
