// The side of batch transfer whose memory is reached.
//
// A pool's key may outlive an exposure, so keys are not what protects it. A peer binds an exposure
// on each lane generation before it posts, and the memory is safe again when every such binding is
// released or its lane is fenced. A later generation asks again, and is refused.
#pragma once

#include <fenceline/transfer.h>

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "transport/channel/channel.h"
#include "transport/core/registration.h"
#include "transport/transfer/notifications.h"

namespace fenceline::internal {

class InboundSession;

class Exposed final : public Task, public Loan, public std::enable_shared_from_this<Exposed> {
 public:
  struct Terms {
    uint64_t id = 0;
    std::string name;
    uint64_t digest = 0;  // Of its ticket.
    std::span<std::byte> bytes;
    Rights rights = Rights::kRead;
  };

  Exposed(std::shared_ptr<TransferAgent> agent, Registration& memory, Terms terms);

  const Terms& terms() const { return terms_; }
  TransferAgent& agent() const { return *agent_; }
  const Registration& memory() const { return *memory_; }
  bool ending() const { return ending_; }
  bool safe() const { return memory_ == nullptr; }

  // For destructors. Notifications that still wait are dropped, as the memory may be gone.
  void Recall() override;
  void End();
  bool ends_by_itself() const override { return false; }
  // Takes `on_safe` only if it succeeds.
  Status TakeBack(Callback<void()>& on_safe);

  void AddUser(InboundSession& session, uint64_t binding);
  void RemoveUser(const InboundSession& session, uint64_t binding);

 private:
  void Run(Loop& loop) override;
  void FenceUsers();
  void MaybeBecomeSafe();

  const std::shared_ptr<TransferAgent> agent_;
  Registration* memory_;
  const Terms terms_;
  std::map<std::pair<uint64_t, uint64_t>, InboundSession*> users_;  // By token and binding.
  bool ending_ = false;
  bool was_taken_back_ = false;
  Timer timer_;
  Callback<void()> on_safe_;
  std::shared_ptr<Exposed> self_;  // While its task is queued.
};

class Target final : public Service {
 public:
  explicit Target(TransferAgent& agent);

  Result<std::shared_ptr<Exposed>> Expose(std::string_view name, const Memory& memory,
                                          transfer::Access access, Bytes part);
  Result<std::shared_ptr<Exposed>> Lend(const Memory& memory, size_t page_bytes,
                                        std::span<const uint32_t> pages, transfer::Access access,
                                        std::optional<std::span<std::byte>> part = {});
  void Shutdown();
  bool idle() const { return exposed_.empty(); }
  Notifications& notifications() { return notifications_; }
  void TellNotified(uint64_t session, uint64_t serial, Seen seen);

 private:
  friend class Exposed;
  friend class InboundSession;

  std::shared_ptr<LaneUser> NewLaneUser() override;
  Result<Registration*> Check(const Memory& memory, transfer::Access access) const;
  std::shared_ptr<Exposed> Add(Registration& memory, Exposed::Terms terms);

  TransferAgent& agent_;
  const uint64_t name_;
  std::map<uint64_t, std::shared_ptr<Exposed>> exposed_;  // Until they are safe.
  std::map<std::string, Exposed*, std::less<>> named_;    // Until they end.
  std::map<uint64_t, InboundSession*> sessions_;          // By token, until they are fenced.
  Notifications notifications_;
};

// One lane generation from one initiator.
class InboundSession final : public Channel {
 public:
  InboundSession(std::shared_ptr<TransferAgent> agent, Target& target);

  uint64_t token() const { return token_; }
  uint64_t sender() const { return sender_; }
  void OnExposed(Exposed& exposed);

 private:
  Result<std::string> Open(Lane& lane, std::string_view peer_terms) override;
  bool OnRecord(uint8_t kind, std::string_view body) override;
  void OnDone(LaneOp& /*op*/) override {}
  void OnEnded(const Status& /*reason*/) override {}
  void OnSafe() override;

  bool OnBind(std::string_view body);
  void Bind(uint64_t binding, Exposed& exposed);
  void OnFence(uint64_t token);
  bool OnNotify(std::string_view body);

  const std::shared_ptr<TransferAgent> agent_;
  Target& target_;
  uint64_t token_ = 0;
  uint64_t sender_ = 0;
  std::map<uint64_t, Exposed*> bindings_;
  std::map<uint64_t, std::string> awaited_names_;  // By binding.
  std::set<uint64_t> watchers_;                    // Sessions that have asked for this one's fence.
};

}  // namespace fenceline::internal
