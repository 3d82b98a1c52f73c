#include <fenceline/engine.h>

#include <utility>

#include "transport/base/text.h"
#include "transport/runtime/entry.h"

namespace fenceline {

using internal::EngineClosed;
using internal::Enter;
using internal::Entering;
using internal::Entry;
using internal::Loop;

Result<Engine> internal::Assemble(Parts parts, const EngineOptions& options) {
  Result<Settings> settings = Settings::From(options);
  if (!settings.ok()) return settings.status();
  Engine engine;
  Access::loop(engine) = std::make_shared<Loop>(std::move(parts), options, std::move(*settings));
  Access::loop(engine)->self_ = Access::loop(engine);
  return engine;
}

Engine& Engine::operator=(Engine&& other) noexcept {
  Engine old(std::move(other));
  std::swap(loop_, old.loop_);
  return *this;
}

Engine::~Engine() {
  if (loop_ == nullptr || loop_->LeakIfInherited(loop_)) return;
  const Entry entry(*loop_);
  loop_->Close();
  loop_->Drop();
}

void Engine::Close() {
  if (loop_ == nullptr || loop_->inherited()) return;
  Loop& loop = *loop_;
  const Entry entry(loop);
  loop.Close();
}

Result<std::string> Engine::Listen(std::string_view address) {
  return Enter(*this, [&](Loop& loop) { return loop.Listen(address); });
}

PeerStatus Engine::peer(std::string_view address) const {
  return Enter<Entering::kQuiet>(
      loop_.get(), [&](Loop& loop) { return loop.core().StatusOf(internal::Trim(address)); });
}

Status Engine::AdvanceEpoch(uint64_t epoch) {
  return Enter(*this, [&](Loop& loop) { return loop.core().AdvanceEpoch(internal::Epoch{epoch}); });
}

bool Engine::After(Duration delay, Callback<void()> callback) {
  return Enter(*this, [&](Loop& loop) { return loop.After(delay, callback); });
}

bool Engine::RunUntil(const std::function<bool()>& done, Duration timeout) {
  if (loop_ == nullptr || loop_->inherited()) return done && done();
  Loop& loop = *loop_;
  const Entry entry(loop);
  if (!done) return loop.RefuseEmpty("the condition of RunUntil()");
  if (loop.closed()) loop.host().OnRefusal();
  bool result = false;
  loop.Drive(loop.core().After(timeout), [&] {
    const bool closed = loop.closed();
    const Loop::Unlock unlock(loop);
    result = done();
    return result || closed;
  });
  return result;
}

void Engine::RunFor(Duration duration) {
  Enter(*this, [&](Loop& loop) {
    loop.Drive(loop.core().After(duration), [&] { return loop.closed(); });
  });
}

void Engine::Wake() {
  if (loop_ != nullptr) loop_->host().Wake();
}

size_t Engine::Poll() { return loop_ == nullptr || loop_->inherited() ? 0 : loop_->Poll(); }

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
