#pragma once

#include <fenceline/status.h>

namespace fenceline::internal {

// Why a keeper has no lane. It goes on trying in any case.
struct Outage {
  // For work that has waited for a lane until its deadline.
  Code code_at_deadline() const {
    return reason.code() == Code::kRefused ? Code::kRefused : Code::kTimeout;
  }

  Status reason;
  // Work should fail with `reason`, and not wait.
  bool fails_work = false;
  // The peer or its service has gone, and with it what that knew of our work.
  bool ends_handover = false;
};

}  // namespace fenceline::internal
