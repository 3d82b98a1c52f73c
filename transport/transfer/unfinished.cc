// What batches are waiting for.
#include <algorithm>

#include "transport/core/oldest.h"
#include "transport/transfer/agent.h"

namespace fenceline::internal {

std::string OutboundSession::WhatHolds(const BatchRecord& batch) const {
  for (const Slice& slice : slices_) {
    if (slice.batch == &batch) return lane().WhatPeerOwes("its slices to complete");
  }
  if (std::ranges::count(flushes_, batch.id) > 0)
    return lane().WhatPeerOwes("the peer to confirm that the writes are visible");
  for (const auto& [serial, id] : notifications_) {
    if (id == batch.id) return lane().WhatPeerOwes("the peer's handler of its notification");
  }
  return {};
}

std::string Destination::WhatHolds(const BatchRecord& batch) const {
  for (const OutboundSession& session : sessions_) {
    if (std::string what = session.WhatHolds(batch); !what.empty()) return what;
  }
  for (const auto& [token, doubts] : doubts_) {
    for (const Slice& slice : doubts.slices) {
      if (slice.batch == &batch)
        return "the peer to confirm that no write can still land, after: " +
               doubts.reason.message();
    }
  }
  const SegmentState& segment = *batch.plan().segment;
  const OutboundSession* session = AnySession();
  if (session == nullptr) return "a lane: " + WhyWaiting(segment);
  if (!segment.waiting_for.ok()) return "the segment: " + segment.waiting_for.message();
  const auto is_bound = [](const Binding* binding) {
    return binding != nullptr && binding->ready();
  };
  if (std::ranges::none_of(segment.bindings, is_bound))
    return session->lane().WhatPeerOwes("the peer's keys to the segment");
  return "the batches ahead of it";
}

void BatchRecord::ShowUnfinished(Oldest& oldest) const {
  oldest.Consider(started_, purpose(), destination_->address(),
                  [&] { return destination_->WhatHolds(*this); });
}

void TransferAgent::ShowUnfinished(Oldest& oldest) const {
  batches_.ForEach([&](const BatchRecord* batch) { batch->ShowUnfinished(oldest); });
}

}  // namespace fenceline::internal
