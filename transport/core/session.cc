#include "transport/core/session.h"

#include "transport/base/errors.h"
#include "transport/core/core.h"

namespace fenceline::internal {

Status Session::CheckDevice(const Limits& limits, std::string_view transport) {
  if (limits.can_write) return {};
  return Failure(Code::kUnsupported,
                 "{} needs one-sided writes, which {} lacks; choose another device", transport,
                 limits.provider);
}

void Session::Close(std::string_view close_reason) {
  if (live()) lane_->Close(close_reason);
}

void Session::Break(const Status& reason) {
  if (live()) lane_->Break(reason);
}

void Session::OnWritten(uint32_t /*tag*/) { ++core().counters().stale_generation; }

void Session::OnMalformed() {
  ++core().counters().messages_bad;
  Break({Code::kInterrupted, "the peer sent a malformed message"});
}

}  // namespace fenceline::internal
