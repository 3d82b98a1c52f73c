#include "transport/base/random.h"

#include <unistd.h>

#include "transport/base/check.h"

namespace fenceline::internal {

uint64_t SystemRandom() {
  uint64_t value = 0;
  FL_CHECK(getentropy(&value, sizeof value) == 0);
  return value;
}

}  // namespace fenceline::internal
