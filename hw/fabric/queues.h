// The data path of both endpoint models: a completion queue, its receive buffers, and posting.
#pragma once

#include <rdma/fi_endpoint.h>

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "hw/adapter.h"
#include "hw/fabric/domain.h"
#include "transport/base/pages.h"

namespace fenceline::internal {

// Within shm's injected size and EFA's packet, so that a send never makes the peer read our memory.
inline constexpr size_t kFabricSendBytes = 4096;
inline constexpr size_t kFabricMaxSegments = 16;

// For a provider that cannot wake us.
inline constexpr Duration kPollingNap = std::chrono::milliseconds(1);

// As prov_errno. To libfabric both are FI_EINVAL.
inline constexpr int kEfaBadLocalKey = 5;
inline constexpr int kEfaBadRemoteKey = 7;

WorkError Classify(int fabric_error);

// Close the endpoints that are bound to it first. Use it within a PortCall.
class Queues {
 public:
  static Result<std::unique_ptr<Queues>> Open(Adapter& adapter, std::shared_ptr<Domain> domain,
                                              const FabricProfile& profile);
  Queues(Adapter& adapter, std::shared_ptr<Domain> domain)
      : adapter_(adapter), domain_(std::move(domain)) {}

  Domain& domain() const { return *domain_; }
  fid& completion_queue() const { return queue_->fid; }

  // A buffer goes back in the poll after its arrival, while the reply is on its way.
  bool polls_sockets() const { return has_sockets_; }
  bool wants_refill() const { return !spent_.empty(); }
  bool has_receives_posted() const { return spent_.size() < receives_.size(); }
  // Only before Read(): the buffers of its arrivals are in use until the next poll.
  void Refill(fid_ep* receiver);

  // Reports completions. Each look at the queue is a round of the provider's progress, so it stops
  // after a short batch unless it must `drain`. Returns false if the queue is ruined.
  bool Read(bool drain);

  // As Endpoint::Post(). `lent` counts the operations whose buffers the provider holds.
  size_t Post(fid_ep* endpoint, fi_addr_t peer, std::span<const Work> batch,
              std::span<const OpId> ops, size_t* lent);

  // The addresses to which a message has failed since the last call.
  std::vector<fi_addr_t> TakeLostMessages() { return std::exchange(lost_messages_, {}); }
  bool has_lost_messages() const { return !lost_messages_.empty(); }
  // Each failure leaves a little behind, here and in the provider, until the endpoint closes.
  bool is_worn_out() const { return retired_.size() > kMostRetired; }

  // As Device::Arm(). `also` is another queue of this fabric to sleep on, with its descriptor.
  Duration Arm(TimePoint now, Waits& descriptors, fid* also = nullptr, int also_descriptor = -1);

 private:
  static constexpr size_t kMaxJoined = 4;
  static constexpr size_t kMostRetired = 65536;

  // Lent to the provider with an operation. The provider may write to `scratch`.
  struct Context {
    fi_context2 scratch{};
    std::vector<OpId> ops = {};  // Those that its completion speaks for.
    size_t* lent = nullptr;
    fi_addr_t message_to = FI_ADDR_NOTAVAIL;  // Sends only.
    std::byte* buffer = nullptr;              // Receives only.
  };

  int OpenQueue(const FabricProfile& profile);
  size_t Joinable(std::span<const Work> batch) const;
  // `joined` is one piece of work, or several writes of one segment each. `own` is its first
  // operation. With no `ops` to complete, a write asks for no acknowledgement.
  ssize_t PostOne(fid_ep* endpoint, fi_addr_t peer, std::span<const Work> joined, OpId own,
                  std::span<const OpId> ops, size_t* lent);
  void OnEntry(const fi_cq_data_entry& entry);
  bool ReadError();
  // Returns whether it was readable, and so whether there may be something new to read.
  bool ClearDescriptor();
  bool AppendSockets(Waits& descriptors);
  void Finish(Context& context, WorkError error, int vendor_code, const char* words = nullptr);

  Adapter& adapter_;
  std::shared_ptr<Domain> domain_;
  Pages buffers_;
  Fid<fid_mr> buffers_region_;
  std::vector<Context> receives_;
  std::vector<Context*> spent_;
  std::vector<std::unique_ptr<Context>> contexts_;  // By operation index.
  // EFA may complete an operation again after its failure, so those contexts are never reused.
  std::vector<std::unique_ptr<Context>> retired_;
  bool is_on_nic_ = false;
  bool numbers_messages_ = false;
  std::vector<fi_addr_t> lost_messages_;
  Fid<fid_wait> wait_set_;
  Fid<fid_cq> queue_;
  int descriptor_ = -1;
  bool has_sockets_ = false;
  size_t inject_bytes_ = 0;
  size_t max_joined_ = 1;
  bool acknowledges_runs_ = false;
  bool has_refused_refill_ = false;
  bool needs_blocking_read_ = false;
  TimePoint last_woken_at_;
  // Reported from Arm(), its buffer would be posted again before the arrival is delivered.
  std::optional<fi_cq_data_entry> early_entry_;
};

}  // namespace fenceline::internal
