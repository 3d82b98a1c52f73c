// One link's operations on a reliable send queue, from their work requests to their completions.
#pragma once

#include <span>
#include <vector>

#include "hw/adapter.h"
#include "hw/verbs/card.h"

namespace fenceline::internal {

class SendQueue {
 public:
  // Joins the card, which has receive buffers for each link that `receives`.
  SendQueue(Adapter& adapter, Card& card, CardUser& user, bool receives = true);
  SendQueue(const SendQueue&) = delete;
  SendQueue& operator=(const SendQueue&) = delete;
  // Only once the NIC has let go of the operations.
  ~SendQueue();

  // Makes one chain of a prefix of `batch`, which counts as posted. It lies in the card's scratch
  // space.
  std::span<ibv_send_wr> Chain(std::span<const Work> batch, std::span<const OpId> ops);
  WorkError OnCompletion(const ibv_wc& entry);
  size_t in_flight() const { return posted_ - completed_; }

 private:
  void Fill(ibv_send_wr& request, const Work& work, ibv_sge* segments, size_t& unsignalled_bytes);

  Adapter& adapter_;
  Card& card_;
  const bool receives_;
  const uint32_t number_;
  // The operations in flight, by their serial numbers, which wrap.
  std::vector<OpId> ring_;
  uint32_t posted_ = 0;
  uint32_t completed_ = 0;
};

}  // namespace fenceline::internal
