#pragma once

#include <fenceline/bytes.h>
#include <fenceline/status.h>

#include <string>
#include <string_view>

#include "transport/core/counted.h"
#include "transport/device.h"

namespace fenceline::internal {

class Lane;
struct LaneOp;

// A pool's key has been rotated. Transports go on knowing a grant by its first key, and the peer's
// lane posts with the present one.
struct KeyChange {
  uint64_t first = 0;    // Zero: nothing changes, and the peer only answers.
  uint64_t present = 0;  // Zero: the grant has ended.
  uint64_t shift = 0;    // What to add to addresses.
};

// A transport's state for one lane generation. The lane holds it until OnFenced(), and never calls
// it from within one of its own calls.
class Session : public Counted {
 public:
  using Counted::Counted;
  // Every transport needs one-sided writes.
  static Status CheckDevice(const Limits& limits, std::string_view transport);

  // From Open() until OnFenced() has returned.
  Lane& lane() const { return *lane_; }
  // The lane has not ended. It may end at any call, before OnBroken() says so. Work that it is
  // given after that is never posted.
  bool live() const;
  // As the lane's. They do nothing unless it is live.
  void Close(std::string_view close_reason = {});
  void Break(const Status& reason);

  // Payload, for the metrics of its peer and its rail.
  uint64_t sent_bytes = 0;
  uint64_t received_bytes = 0;

 protected:
  [[gnu::cold]] void OnMalformed();

 private:
  friend class Lane;

  // Asks the lane for memory and grants. `peer_terms` is empty on the side that dials. Fail with
  // kRefused if trying again cannot help; nothing is called after a failure.
  virtual Status Open(std::string_view peer_terms) = 0;
  // This side's terms, once the lane has all that Open() asked for.
  virtual std::string Terms() { return {}; }
  // The side that dials: the other side's terms.
  virtual Status OnAccepted(std::string_view /*peer_terms*/) { return {}; }
  virtual void OnReady() {}
  // A key that Lane::KeyTo() lacked may be there now.
  virtual void OnKeys() {}
  // For a session that grants pools, or uses the peer's. These are for the peer's Lane::ChangeKey()
  // and Lane::OnPeerChangedKeys(), in order.
  virtual void OnKeyChange(const KeyChange& /*change*/) {}
  virtual void OnKeysChanged(uint64_t /*count*/) {}

  // What follows the data header. Valid during the call. It may precede OnReady().
  virtual void OnMessage(Bytes /*message*/) {}
  // A write with immediate data was placed. Check its header with Lane::Admits().
  virtual void OnWritten(uint32_t tag);
  // Successes only. A failure breaks the lane.
  virtual void OnCompleted(LaneOp& /*op*/) {}

  // The side that dials: start nothing new, and call Close() when the rest has finished.
  virtual void OnRetiring() { Close(); }
  // The side that dials, before OnRetiring() or OnBroken(): whether any of the user's work has got
  // through. Otherwise the next generation has to wait.
  virtual bool was_useful() const { return false; }
  // Nothing more moves. The lane's leases and posted operations stay with it.
  virtual void OnBroken(const Status& reason) = 0;
  // Follows at once; or, as an error may only be the echo of the peer's fence, when the peer has
  // said why it ended the lane. Lane::was_displaced() is final from now on.
  virtual void OnCauseKnown() {}
  // Whether work would fail for want of the cause. Only then is a busy peer waited for, as that
  // delays OnFenced() too.
  virtual bool needs_cause() const { return false; }
  // Follows those two. The lane has let go of them all.
  virtual void OnFenced() {}

  Lane* lane_ = nullptr;
};

}  // namespace fenceline::internal
