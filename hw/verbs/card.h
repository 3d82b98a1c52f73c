// What the queue pairs of one port share: a completion queue, receive buffers and the NIC's events.
#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "hw/adapter.h"
#include "hw/verbs/receives.h"
#include "hw/verbs/regions.h"
#include "hw/verbs/survey.h"

namespace fenceline::internal {

// A link, or whatever else a queue pair has as its context.
class CardUser {
 public:
  virtual void OnPairEvent(ibv_event_type event) = 0;
  // The rest are for those that have joined.
  virtual void OnCompletion(const ibv_wc& /*entry*/) {}
  virtual void TakeDown(WorkError /*error*/, int /*vendor_code*/ = 0) {}
  virtual bool IsAt(const PortState& /*port*/) const { return true; }

 protected:
  ~CardUser() = default;
};

// A job may use what never changes after Open(), and the calls that only make something.
class Card : public std::enable_shared_from_this<Card> {
 public:
  // What the NIC can do, as far as we use it.
  struct Shape {
    size_t message_bytes = 0;
    size_t max_region_bytes = 0;
    uint32_t send_depth = 0;
    uint32_t max_segments = 0;
    uint32_t inline_bytes = 0;
    uint8_t reads_served = 0;
    uint8_t reads_started = 0;
  };

  // `settings` name a NIC and a port. Messages have up to `message_bytes`. A card that replaces
  // another takes over its `keeper`.
  static Result<std::shared_ptr<Card>> Open(const VerbsSettings& settings, size_t message_bytes,
                                            std::shared_ptr<GidKeeper> keeper);

  const VerbsSettings& settings() const { return settings_; }
  const Shape& shape() const { return shape_; }
  const std::shared_ptr<GidKeeper>& keeper() const { return keeper_; }
  Regions& regions() { return *regions_; }
  Receives& receives() { return *receives_; }
  const std::shared_ptr<ProtectionDomain>& domain() const { return domain_; }
  Result<PortState> QueryPort() const;
  // A fatal event has ruined it. Close its connections, and open another.
  bool failed() const { return failed_; }

  // For connections. The number starts every work id, and no two connections have the same.
  Result<Owned<ibv_qp>> CreateQueuePair(CardUser* owner);
  // For a queue pair on the card's queues, of any type.
  ibv_qp_init_attr_ex PairAttributes(CardUser* owner) const;
  uint32_t Join(Adapter& adapter, CardUser& connection, bool receives);
  void Leave(uint32_t number, bool receives) {
    connections_.erase(number);
    receivers_ -= receives ? 1 : 0;
  }
  // How many more operations a connection with `in_flight` may post, so that the completion queue
  // cannot overrun even if every one of them is flushed.
  size_t Allowance(size_t in_flight) const;
  void Spend(size_t entries) { entries_spent_ += entries; }
  void Refund(size_t entries) { entries_spent_ -= entries; }
  // How long to wait for a failed queue pair to say that it has let go of its receive buffers.
  Duration LastReceiveWait() const;
  // From an event: every user is then asked whether it IsAt() the port.
  void NoteAddressLost() { port_changed_ = true; }
  // An event reaches only those that have joined. So take this count before a job asks the port
  // for a new link, and pass it to CheckPortSince() once the link has joined and opened.
  uint64_t port_changes() const { return port_changes_; }
  void CheckPortSince(uint64_t changes) {
    if (changes != port_changes_) CheckPort();
  }
  void NoteNoLastReceive() { ++last_receives_missed_; }

  // Gives the bytes a registration of their own, aside.
  void ExposeAlone(Adapter& adapter, const MemoryRange& memory, Rights rights, KeyCallback done);

  // As Adapter::Reap().
  void Reap(Adapter& adapter, bool sweep, bool drain);
  void Drain(Adapter& adapter) {
    while (ReadCompletions(adapter)) {
    }
  }
  void ReadEvents();
  Duration Arm(Waits& descriptors);

  // Scratch space for a chain of posts.
  std::vector<ibv_send_wr> requests;
  std::vector<ibv_sge> segments;

 private:
  Status OpenQueues(const ibv_device_attr& device);
  Status FindInlineSize();
  void GrowReceiveBuffers(Adapter& adapter);
  void TakeDownFailedReceivers(Adapter& adapter);
  bool ReadCompletions(Adapter& adapter);
  void OnCompletion(Adapter& adapter, const ibv_wc& entry);
  void OnEvent(const ibv_async_event& event);
  // Takes down the connections whose port or address has gone.
  void CheckPort();

  VerbsSettings settings_;
  Shape shape_;
  std::shared_ptr<GidKeeper> keeper_;
  std::shared_ptr<ProtectionDomain> domain_;
  std::optional<Regions> regions_;
  std::optional<Receives> receives_;
  Owned<ibv_comp_channel> channel_;
  Owned<ibv_cq> completions_;

  bool is_growing_ = false;
  size_t send_entries_ = 0;
  size_t entries_spent_ = 0;
  std::unordered_map<uint32_t, CardUser*> connections_;
  size_t receivers_ = 0;
  uint32_t last_number_ = 0;
  bool armed_ = false;
  bool must_poll_ = false;  // Before a sleep.
  bool failed_ = false;
  bool port_changed_ = false;
  uint64_t port_changes_ = 0;
  bool last_receive_seen_ = false;
  size_t last_receives_missed_ = 0;
};

}  // namespace fenceline::internal
