#include "transport/channel/buffer_pool.h"

namespace fenceline::internal {

Result<std::shared_ptr<BufferPool>> BufferPool::Create(Core& core, size_t count,
                                                       size_t buffer_bytes) {
  const size_t stride = RoundUp(buffer_bytes, kCacheLineBytes);
  Result<Pages> pages = Pages::Allocate(count * stride);
  if (!pages.ok()) return pages.status();
  const Result<RegionId> region = core.Register({.bytes = pages->bytes(), .is_pool = true});
  if (!region.ok()) return region.status();
  auto pool = std::make_shared<BufferPool>(core, count, buffer_bytes);
  pool->pages_ = std::move(*pages);
  pool->region_ = *region;
  pool->free_.reserve(count);
  for (size_t i = count; i > 0; --i) pool->free_.push_back(&pool->pages_.bytes()[(i - 1) * stride]);
  return pool;
}

BufferPool::~BufferPool() { core_.Dispose(region_, std::move(pages_)); }

BufferPool::Buffer BufferPool::Take() {
  Buffer buffer;
  if (free_.empty()) return buffer;
  buffer.pool_ = shared_from_this();
  buffer.data_ = free_.back();
  free_.pop_back();
  return buffer;
}

}  // namespace fenceline::internal
