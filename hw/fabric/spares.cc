#include "hw/fabric/spares.h"

#include <sys/eventfd.h>

#include <cerrno>
#include <vector>

#include "transport/base/errors.h"

namespace fenceline::internal {
namespace {

Descriptor OpenSpare() {
  return Descriptor::Uninherited([] { return eventfd(0, EFD_CLOEXEC); });
}

}  // namespace

Status Spares::Reserve(LinkId link, size_t count) {
  RestoreLastResort();
  for (size_t i = 0; i < count; ++i) {
    Descriptor spare = OpenSpare();
    if (!spare) {
      const int error = errno;
      Release(link);
      return SystemFailure("cannot open a data link", error);
    }
    of_links_.emplace(link, std::move(spare));
  }
  return {};
}

bool Spares::GiveUpALinks() {
  if (of_links_.empty()) return false;
  of_links_.erase(of_links_.begin());
  return true;
}

void Spares::RestoreLastResort() {
  if (!last_resort_) last_resort_ = OpenSpare();
}

}  // namespace fenceline::internal
