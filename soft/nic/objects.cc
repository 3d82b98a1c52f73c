#include "soft/nic/objects.h"

#include "soft/nic/reports.h"

namespace fenceline::nic {

uint64_t Receive::capacity() const {
  uint64_t bytes = 0;
  for (const ibv_sge& entry : list) bytes += entry.length;
  return bytes;
}

int ReceiveQueue::Post(const ibv_pd* domain, const ibv_recv_wr& request) {
  if (request.num_sge < 0 || static_cast<uint32_t>(request.num_sge) > max_segments) {
    return Refuse(
        Bug::kRequest, EINVAL,
        "the receive with wr_id {} is refused: it has {} segments, and its queue was made for {}",
        request.wr_id, request.num_sge, max_segments);
  }
  if (posted.size() >= max_requests) {
    return Refuse(BugOfFullQueue(domain), ENOMEM,
                  "the receive with wr_id {} is refused: its queue is full with {} requests; raise "
                  "max_recv_wr",
                  request.wr_id, max_requests);
  }
  if (spare.empty()) spare.emplace_back();
  posted.splice(posted.end(), spare, spare.begin());
  posted.back().id = request.wr_id;
  posted.back().list.assign(request.sg_list, request.sg_list + request.num_sge);
  return 0;
}

}  // namespace fenceline::nic
