#include <fenceline/engine.h>

#include <utility>

#include "transport/core/loop.h"
#include "transport/core/registration.h"

// A callback may destroy the Engine, so each method that runs callbacks holds its own reference.

namespace fenceline {

using internal::EngineClosed;
using internal::Loop;

Result<Engine> internal::Assemble(Parts parts, const EngineOptions& options) {
  Result<Settings> settings = Settings::From(options);
  if (!settings.ok()) return settings.status();
  Engine engine;
  Access::loop(engine) = std::make_shared<Loop>(std::move(parts), options, std::move(*settings));
  return engine;
}

Engine& Engine::operator=(Engine&& other) noexcept {
  Engine old(std::move(other));
  std::swap(loop_, old.loop_);
  return *this;
}

Engine::~Engine() {
  if (loop_ != nullptr && !loop_->LeakIfInherited(loop_)) Close();
}

void Engine::Close() {
  const std::shared_ptr<Loop> loop = loop_;
  if (loop == nullptr || loop->inherited()) return;
  const Loop::Lock lock(*loop);
  loop->Close();
}

Result<std::string> Engine::Listen(std::string_view address) {
  if (loop_ == nullptr) return EngineClosed();
  const Loop::Lock lock(*loop_);
  return loop_->Listen(address);
}

Result<Memory> internal::Register(const std::shared_ptr<Loop>& loop, void* data, size_t bytes,
                                  const MemoryOptions& options) {
  if (loop == nullptr) return EngineClosed();
  if (data == nullptr || bytes == 0) {
    return Status(Code::kInvalidArgument, "there is nothing to register; give at least one byte");
  }
  const Loop::Lock lock(*loop);
  if (loop->closed()) return EngineClosed();
  const MemoryRange range{.bytes = {static_cast<std::byte*>(data), bytes},
                          .dmabuf = options.dmabuf,
                          .dmabuf_offset = options.dmabuf_offset,
                          .gpu = options.gpu,
                          .read_only = options.read_only,
                          .is_pool = true};
  const Result<RegionId> region = loop->core().Register(range);
  if (!region.ok()) return region.status();
  int node = options.numa_node;
  if (node < 0 && range.is_host() && loop->core().limits().rails() > 1) {
    node = loop->host().NumaNodeOf(data);
  }
  Memory memory;
  Access::registration(memory) = std::make_shared<Registration>(loop, range, *region, node);
  return memory;
}

Result<Memory> Engine::Register(void* data, size_t bytes, const MemoryOptions& options) {
  return internal::Register(loop_, data, bytes, options);
}

Status Engine::AdvanceEpoch(uint64_t epoch) {
  if (loop_ == nullptr) return EngineClosed();
  const Loop::Lock lock(*loop_);
  if (loop_->closed()) return EngineClosed();
  loop_->Tick();
  return loop_->core().AdvanceEpoch(internal::Epoch{epoch});
}

bool Engine::After(Duration delay, Callback<void()> callback) {
  if (loop_ == nullptr) return false;
  const Loop::Lock lock(*loop_);
  return loop_->After(delay, callback);
}

bool Engine::RunUntil(const std::function<bool()>& done, Duration timeout) {
  const std::shared_ptr<Loop> loop = loop_;
  if (loop == nullptr || loop->inherited()) return done && done();
  const Loop::Lock lock(*loop);
  if (!done) return loop->RefuseEmpty("the condition of RunUntil()");
  bool result = false;
  loop->Drive(internal::Later(loop->Tick(), timeout), [&] {
    const bool closed = loop->closed();
    const Loop::Unlock unlock(*loop);
    result = done();
    return result || closed;
  });
  return result;
}

void Engine::RunFor(Duration duration) {
  const std::shared_ptr<Loop> loop = loop_;
  if (loop == nullptr) return;
  const Loop::Lock lock(*loop);
  loop->Drive(internal::Later(loop->Tick(), duration), [&] { return loop->closed(); });
}

void Engine::Wake() {
  if (loop_ != nullptr) loop_->host().Wake();
}

size_t Engine::Poll() {
  const std::shared_ptr<Loop> loop = loop_;
  if (loop == nullptr || loop->inherited()) return 0;
  const Loop::Lock lock(*loop);
  return loop->Poll();
}

Duration Engine::Arm() {
  if (loop_ == nullptr || loop_->inherited()) return kForever;
  const Loop::QuietLock lock(*loop_);
  return loop_->Arm();
}

Result<int> Engine::descriptor() {
  if (loop_ == nullptr || loop_->inherited()) return EngineClosed();
  const Loop::Lock lock(*loop_);
  return loop_->Watch();
}

Duration Engine::now() const {
  return loop_ != nullptr ? loop_->host().Now().time_since_epoch() : Duration::zero();
}

std::string Engine::device() const { return loop_ != nullptr ? loop_->device_name() : ""; }

std::map<std::string, uint64_t> Engine::counters() const {
  if (loop_ == nullptr) return {};
  const Loop::QuietLock lock(*loop_);
  return loop_->AllCounters();
}

}  // namespace fenceline
