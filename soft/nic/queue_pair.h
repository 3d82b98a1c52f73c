#pragma once

#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>

#include <list>
#include <map>
#include <mutex>
#include <vector>

#include "soft/nic/completion_queue.h"
#include "soft/nic/objects.h"
#include "soft/nic/sender.h"

namespace fenceline::nic {

inline constexpr uint32_t kLargestMtu = 4096;
inline constexpr uint32_t kMaxReceiveRequests = 32768;
inline constexpr uint32_t kMaxRdmaBytes = 1U << 30;
inline constexpr int kMaxReadsInFlight = 16;

// What a vendor's call adds to the attributes of a new pair.
struct VendorAttributes {
  Service service = Service::kRc;
  uint64_t dc_key = 0;
  bool writes_take_no_receive = false;
};

// The options of enhanced connection establishment. As on mlx5, the top four bits are a version.
struct Ece {
  static constexpr uint32_t kVersion = 1U << 28;

  uint32_t reported = 0;  // By ibv_query_ece().
  uint32_t asked = 0;     // By ibv_set_ece(), for the next step to INIT or RTR.
  uint32_t in_use = 0;    // Without the version. Both ends need the same.
};

// The requests between ibv_wr_start() and ibv_wr_complete().
struct Draft {
  std::mutex lock;
  std::vector<Request> requests;
  size_t count = 0;
  bool has_data = false;  // The last one.
  int error = 0;
};

class QueuePair : public ibv_qp_ex {
 public:
  static QueuePair& Of(ibv_qp* pair) { return Of(reinterpret_cast<ibv_qp_ex*>(pair)); }
  static QueuePair& Of(ibv_qp_ex* pair) { return *static_cast<QueuePair*>(pair); }
  // Writes the granted sizes back. Null, with errno set, if it fails.
  static QueuePair* Create(Machine& machine, ibv_qp_init_attr_ex& attributes,
                           const VendorAttributes& vendor);
  // Stops it for good.
  void Retire();

  // These return an error number.
  int Modify(const ibv_qp_attr& changes, int mask);
  int PostReceive(const ibv_recv_wr& request);

  // Enters the error state, and flushes.
  void Break();
  void Break(ibv_event_type event);
  // After a request has failed.
  void OnSendError();
  void OnDrained();
  void Raise(ibv_event_type event);

  uint32_t number() const { return number_; }
  int nic() const { return nic_; }
  Service service() const { return vendor_.service; }
  bool is_connected() const { return service() == Service::kRc || service() == Service::kUc; }
  bool is_reliable() const { return service() != Service::kUc && service() != Service::kUd; }
  bool writes_take_no_receive() const { return vendor_.writes_take_no_receive; }
  ibv_qp_state state() const { return attributes.qp_state; }
  // It has entered the error state by itself, and the program may not know.
  bool has_failed_unseen() const { return state() >= IBV_QPS_SQE && qp_base.state != state(); }
  uint32_t domain() const { return NumberOf(qp_base.pd); }
  uint32_t mtu() const {
    return attributes.path_mtu != 0 ? 128U << attributes.path_mtu : kLargestMtu;
  }
  const Path& path() const { return path_; }
  PairRecord& record() const;
  Sender& sender() { return sender_; }
  CompletionQueue& send_queue() const { return CompletionQueue::Of(qp_base.send_cq); }
  CompletionQueue& receive_queue() const { return CompletionQueue::Of(qp_base.recv_cq); }
  SharedReceiveQueue* shared() const { return static_cast<SharedReceiveQueue*>(qp_base.srq); }
  ReceiveQueue& receives() { return shared() != nullptr ? shared()->queue : own_receives_; }
  void CompleteReceive(uint64_t id, ibv_wc_status status);

  NewerFunctions newer{};
  VendorView<mlx5dv_qp_ex, QueuePair> mlx5{};
  ibv_qp_attr attributes{};
  bool signals_all = false;
  bool is_extended = false;
  uint64_t builders = 0;  // As send_ops_flags.
  Ece ece;
  Draft draft;
  Request scratch;  // For ibv_post_send().
  uint32_t events_given = 0;
  bool is_active = false;  // The machine runs its sender.

  // The responder's: for each sender, the receive that its message has begun to fill.
  std::map<uint32_t, std::list<Receive>> filling;
  bool established = false;
  TimePoint starved_since = kNever;

 private:
  QueuePair(Machine& machine, const VendorAttributes& vendor);
  int CheckValues(const ibv_qp_attr& changes, int mask, Path& path) const;
  void ApplyEce();
  void Enter(ibv_qp_state state);
  void Publish(bool with_psn);
  void Withdraw();
  void FlushReceives();

  Machine& machine_;
  const VendorAttributes vendor_;
  uint32_t number_ = 0;
  int nic_ = 0;
  Path path_;
  Sender sender_;
  ReceiveQueue own_receives_;
  bool reports_drain_ = false;
};

}  // namespace fenceline::nic
