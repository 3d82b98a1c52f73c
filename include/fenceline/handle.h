// What every public class holds. It is no part of the interface.
#pragma once

#include <utility>

namespace fenceline::internal {
class Counted;
class Loop;
struct Access;
}  // namespace fenceline::internal

namespace fenceline::detail {

using Closer = void (*)(internal::Loop&, internal::Counted&);

void CloseHandle(internal::Loop& loop, internal::Counted& state, Closer closer);

// Holds an engine's loop and one object of it, or nothing. Destroying it closes that object, and
// returns when its memory is safe.
template <typename State>
class Handle {
 public:
  Handle() = default;
  Handle(Handle&& other) noexcept
      : loop_(std::exchange(other.loop_, nullptr)), state_(other.state_), closer_(other.closer_) {}
  Handle& operator=(Handle&& other) noexcept {
    Handle old(std::move(other));
    std::swap(loop_, old.loop_);
    std::swap(state_, old.state_);
    std::swap(closer_, old.closer_);
    return *this;
  }
  ~Handle() {
    if (loop_ != nullptr) CloseHandle(*loop_, *state_, closer_);
  }

  explicit operator bool() const { return loop_ != nullptr; }
  internal::Loop& loop() const { return *loop_; }
  State& operator*() const { return static_cast<State&>(*state_); }
  State* operator->() const { return &**this; }

 private:
  friend struct internal::Access;

  internal::Loop* loop_ = nullptr;
  internal::Counted* state_ = nullptr;
  Closer closer_ = nullptr;
};

}  // namespace fenceline::detail
