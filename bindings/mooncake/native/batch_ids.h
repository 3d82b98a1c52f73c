// The asynchronous calls whose verdict has not been collected. Any thread may call any method.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "bindings/mooncake/native/flight.h"

namespace fenceline::mooncake {

class BatchIds {
 public:
  static constexpr size_t kMost = 65536;

  // For one more. At the limit, the oldest call that has finished is forgotten. Throws an Error if
  // none has.
  void MakeRoom();
  // An id is never 0, and is never given out again.
  uint64_t Add(std::shared_ptr<Flight> flight);

  // Waits for all, also after one has failed, and frees their ids. Returns the first failure.
  Status Wait(std::span<const uint64_t> ids);
  // Frees the id if there is a verdict.
  std::optional<Status> Poll(uint64_t id);

 private:
  std::shared_ptr<Flight> Find(uint64_t id);
  void Free(std::span<const uint64_t> ids);

  std::mutex mutex_;
  uint64_t last_id_ = 0;
  std::map<uint64_t, std::shared_ptr<Flight>> flights_;
};

}  // namespace fenceline::mooncake
