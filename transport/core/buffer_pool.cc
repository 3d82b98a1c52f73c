#include "transport/core/buffer_pool.h"

namespace fenceline::internal {

Result<Shared<BufferPool>> BufferPool::Create(Core& core, size_t count, size_t buffer_bytes) {
  const Result<Region*> region =
      Region::Allocate(core, count * RoundUp(buffer_bytes, kCacheLineBytes), {.is_pool = true});
  if (!region.ok()) return region.status();
  return {New<BufferPool>(**region, count, buffer_bytes)};
}

Buffer BufferPool::Take() {
  FL_CHECK(++taken_ <= count_);
  const size_t unused = slots_.size() * RoundUp(buffer_bytes_, kCacheLineBytes);
  Slot& slot = slots_.Take(*this, region_->bytes().data() + unused);
  slot.Lend(*region_, nullptr);
  Ref();
  return Buffer(&slot);
}

void BufferPool::Slot::OnReturned() {
  pool_.slots_.Give(*this);
  --pool_.taken_;
  pool_.Unref();
}

}  // namespace fenceline::internal
