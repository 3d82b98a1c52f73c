#pragma once

#include "transport/core/buffer_pool.h"
#include "transport/core/machine.h"

namespace fenceline::internal {

// A second pool, for streams that have no chunk while others have all of the first. Each takes one
// at a time, so streams that are held up cannot stop the rest. It is made when it is first needed.
class Reserve {
 public:
  bool exists() const { return static_cast<bool>(pool_); }
  // While it is being registered, it has nothing. `machine` hears when that has ended.
  bool HasBuffer(Machine& machine, const BufferPool& first) {
    if (!pool_) {
      const auto made = BufferPool::Create(machine.core(), first.count(), first.buffer_bytes());
      if (!made.ok()) return false;
      pool_ = *made;
      pool_->region().ReportTo(machine);
    }
    const Region& region = pool_->region();
    return !region.registering() && region.status().ok() && pool_->available() > 0;
  }
  Buffer Take() { return pool_->Take(); }

 private:
  Shared<BufferPool> pool_;
};

}  // namespace fenceline::internal
