#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "transport/base/pages.h"
#include "transport/core/core.h"

namespace fenceline::internal {

// Equal buffers in one registered region. A lane's grant covers all of them, so a buffer is safe
// only if the peer that was told of it has finished with it, or that lane is fenced. Whoever holds
// a buffer until then keeps the pool alive too. All of it, destruction included, needs the loop's
// lock.
class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  class Buffer {
   public:
    Buffer() = default;
    Buffer(Buffer&& other) noexcept = default;
    Buffer& operator=(Buffer&& other) noexcept {
      Buffer old(std::move(other));
      std::swap(pool_, old.pool_);
      std::swap(data_, old.data_);
      return *this;
    }
    ~Buffer() {
      if (pool_ != nullptr) pool_->free_.push_back(data_);
    }

    explicit operator bool() const { return pool_ != nullptr; }
    std::byte* data() const { return data_; }
    Segment Part(size_t offset, size_t bytes) const {
      return {.data = data_ + offset, .bytes = bytes, .region = pool_->region_};
    }

   private:
    friend class BufferPool;
    std::shared_ptr<BufferPool> pool_;
    std::byte* data_ = nullptr;
  };

  static Result<std::shared_ptr<BufferPool>> Create(Core& core, size_t count, size_t buffer_bytes);
  BufferPool(Core& core, size_t count, size_t buffer_bytes)
      : core_(core), count_(count), buffer_bytes_(buffer_bytes) {}
  ~BufferPool();

  size_t count() const { return count_; }
  size_t buffer_bytes() const { return buffer_bytes_; }
  size_t available() const { return free_.size(); }
  // Empty if there is none.
  Buffer Take();

 private:
  Core& core_;
  const size_t count_;
  const size_t buffer_bytes_;
  Pages pages_;
  RegionId region_;
  std::vector<std::byte*> free_;  // A stack, so that few pages are touched.
};

}  // namespace fenceline::internal
