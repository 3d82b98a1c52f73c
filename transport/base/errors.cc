#include "transport/base/errors.h"

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>
#include <vector>

#include "transport/base/check.h"
#include "transport/base/descriptor.h"

namespace fenceline {

std::string_view ToString(Status::Outcome outcome) {
  using Outcome = Status::Outcome;
  switch (outcome) {
    case Outcome::kDone: return "done";
    case Outcome::kNotStarted: return "not started";
    case Outcome::kUnknown: break;
  }
  return "outcome unknown";
}

std::string_view ToString(Code code) {
  switch (code) {
    case Code::kOk: return "ok";
    case Code::kInvalidArgument: return "invalid argument";
    case Code::kUnsupported: return "unsupported";
    case Code::kUnavailable: return "unavailable";
    case Code::kBusy: return "busy";
    case Code::kTimeout: return "timeout";
    case Code::kCancelled: return "cancelled";
    case Code::kRefused: return "refused";
    case Code::kInterrupted: return "interrupted";
    case Code::kHandlerFailed: return "handler failed";
    case Code::kClosed: return "closed";
    case Code::kStale: return "stale";
  }
  return "unknown";
}

namespace internal {

Status CheckRoomForDescriptors(size_t count, std::string_view what) {
  std::vector<Descriptor> taken(count);
  for (Descriptor& spare : taken) {
    spare = Descriptor::Uninherited([] { return eventfd(0, EFD_CLOEXEC); });
    if (!spare) return SystemFailure(what, errno);
  }
  return {};
}

Status SystemFailure(std::string_view what, int error) {
  const char* remedy = error == EMFILE                      ? "; raise the limit with `ulimit -n`"
                       : error == ENOSPC || error == EDQUOT ? "; free some space"
                                                            : "";
  return {Code::kUnavailable,
          fmt::format("{}: {}{}", what, std::generic_category().message(error), remedy), error};
}

void CheckFailed(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "fenceline: internal error at %s:%d: %s\n", file, line, condition);
  std::abort();
}

}  // namespace internal
}  // namespace fenceline
