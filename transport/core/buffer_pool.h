#pragma once

#include <cstddef>
#include <memory>

#include "transport/base/pool.h"
#include "transport/core/region.h"

namespace fenceline::internal {

// Equal buffers in one region of our own. Each is a lease, so one that is dropped while a lane
// holds it comes back only when that lane has let go.
class BufferPool final : public Counted {
 public:
  class Slot : public Lease {
   public:
    Slot(BufferPool& pool, std::byte* data) : Lease(pool.core()), pool_(pool), data_(data) {}

    std::byte* data() const { return data_; }
    Segment Part(size_t offset, size_t bytes) const {
      return region().Part({data_ + offset, bytes});
    }

   private:
    void OnReturned() override;
    std::string_view purpose() const override { return "buffer"; }

    BufferPool& pool_;
    std::byte* const data_;
  };
  struct SealLease {
    void operator()(Slot* slot) const { slot->Seal(); }
  };
  using Buffer = std::unique_ptr<Slot, SealLease>;

  // Its buffers can be filled at once, while the region is being registered.
  static Result<Shared<BufferPool>> Create(Core& core, size_t count, size_t buffer_bytes);
  BufferPool(Region& region, size_t count, size_t buffer_bytes)
      : Counted(region.core()), region_(region), count_(count), buffer_bytes_(buffer_bytes) {}
  ~BufferPool() override { region_->Close(); }

  Region& region() const { return *region_; }
  size_t count() const { return count_; }
  size_t buffer_bytes() const { return buffer_bytes_; }
  size_t available() const { return count_ - taken_; }
  // One must be available.
  Buffer Take();

 private:
  const Shared<Region> region_;
  const size_t count_;
  const size_t buffer_bytes_;
  Pool<Slot> slots_;
  size_t taken_ = 0;
};

using Buffer = BufferPool::Buffer;

}  // namespace fenceline::internal
