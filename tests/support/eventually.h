#pragma once

#include <thread>

#include "tests/support/rig.h"

namespace fenceline::test {

// In real time, for what other threads and processes do.
inline bool Eventually(const std::function<bool()>& holds) {
  const auto end = std::chrono::steady_clock::now() + kPatience;
  for (; !holds(); std::this_thread::sleep_for(5ms)) {
    if (std::chrono::steady_clock::now() > end) return false;
  }
  return true;
}

}  // namespace fenceline::test
