// The way from a public class into its state machine.
#pragma once

#include <fenceline/engine.h>
#include <fenceline/handle.h>

#include <type_traits>
#include <utility>

#include "transport/runtime/loop.h"

namespace fenceline::internal {

using detail::Handle;

Status HandleClosed();

// The last three are shortcuts for calls that are made very often.
enum class Entering : uint8_t {
  kTimed,
  kBrief,    // It never releases the lock, so the handle's own hold is enough.
  kUntimed,  // It starts no deadline, and so is spared reading the clock.
  kQuiet,    // Untimed and brief, and it gives the loop nothing to do, so a sleeper sleeps on.
};

constexpr bool Holds(Entering how) { return how == Entering::kTimed || how == Entering::kUntimed; }

// Holds the lock and the loop. At its end the machines have settled.
template <Entering kHow = Entering::kTimed>
class Entry {
 public:
  [[gnu::always_inline]] explicit Entry(Loop& loop) : loop_(loop) {
    Holds(kHow) ? loop.LockAndHold() : loop.mutex().lock();
    if constexpr (kHow == Entering::kTimed) loop.Tick();
    if constexpr (kHow == Entering::kBrief) loop.TickRoughly();
  }
  Entry(const Entry&) = delete;
  Entry& operator=(const Entry&) = delete;
  [[gnu::always_inline]] ~Entry() {
    kHow == Entering::kQuiet ? loop_.core().Settle() : loop_.SettleAndWake();
    Holds(kHow) ? loop_.DropAndUnlock() : loop_.mutex().unlock();
  }

 private:
  Loop& loop_;
};

struct Access {
  static std::shared_ptr<Loop>& loop(Engine& engine) { return engine.loop_; }
  static const std::shared_ptr<Loop>& loop(const Engine& engine) { return engine.loop_; }
  template <typename Public>
  static auto& handle(Public& object) {
    return object.handle_;
  }

  // Under the lock. `Close` is a lambda with no captures. It gets the loop and the state when the
  // handle is destroyed.
  template <typename State, typename Close>
  static void Bind(Handle<State>& handle, Loop& loop, std::type_identity_t<State>& state,
                   Close /*close*/) {
    loop.Hold();
    state.Ref();
    handle.loop_ = &loop;
    handle.state_ = &state;
    handle.closer_ = [](Loop& its_loop, Counted& counted) {
      Close()(its_loop, static_cast<State&>(counted));
    };
  }
  template <typename Public, typename State, typename Close>
  static Public Wrap(Loop& loop, State& state, Close close) {
    Public object;
    Bind(object.handle_, loop, state, close);
    return object;
  }
  // Under the lock. Empties the handle without closing its state.
  template <typename State>
  static void Unbind(Handle<State>& handle) {
    handle.state_->Unref();
    std::exchange(handle.loop_, nullptr)->Drop();
  }
  // A handle's last, untimed entry. It ends the handle's own hold, and so takes none.
  template <typename State, typename Action>
  [[gnu::always_inline]] static auto Spend(Handle<State>& handle, const Action& action) {
    Loop& loop = *std::exchange(handle.loop_, nullptr);
    loop.mutex().lock();
    const auto answer = action(*handle);
    handle.state_->Unref();
    loop.SettleAndWake();
    loop.DropAndUnlock();
    return answer;
  }
};

inline constexpr auto kNothingToClose = [](Loop& /*loop*/, auto& /*state*/) {};

template <typename Answer>
[[gnu::cold, gnu::noinline]] Answer Refused(Status (*why)()) {
  if constexpr (std::is_constructible_v<Answer, Status>) {
    return Answer(why());
  } else {
    return Answer();
  }
}

template <typename Answer>
[[gnu::cold, gnu::noinline]] Answer RefusedBy(Loop& loop, Status (*why)()) {
  loop.host().OnRefusal();
  return Refused<Answer>(why);
}

template <typename Action, typename State>
decltype(auto) Apply(const Action& action, Loop& loop, State& state) {
  if constexpr (std::is_invocable_v<Action, State&>) {
    return action(state);
  } else {
    return action(state, loop);
  }
}

// Calls `action` with the handle's state, and with the loop if it takes that too. Both last until
// it returns, although a callback may destroy the handle meanwhile.
//
// If the handle is empty or inherited, or its machine is closed, the answer is kClosed; or nothing,
// where it has no room for a Status.
template <Entering kHow = Entering::kTimed, typename State, typename Action>
[[gnu::always_inline]] inline auto Enter(const Handle<State>& handle, const Action& action) {
  using Answer = decltype(Apply(action, handle.loop(), *handle));
  if (!handle || handle.loop().inherited()) return Refused<Answer>(HandleClosed);
  Loop& loop = handle.loop();
  const Entry<kHow> entry(loop);
  State* const state = &*handle;
  const Shared<State> held = Holds(kHow) ? Shared<State>(*state) : nullptr;
  if constexpr (std::is_base_of_v<Machine, State>) {
    if (state->closed()) return RefusedBy<Answer>(loop, HandleClosed);
  }
  return Apply(action, loop, *state);
}

// The same for an engine that is open. `action` gets its loop.
template <Entering kHow = Entering::kTimed, typename Action>
auto Enter(Loop* loop, const Action& action) {
  using Answer = decltype(action(*loop));
  if (loop == nullptr || loop->inherited()) return Refused<Answer>(EngineClosed);
  const Entry<kHow> entry(*loop);
  return loop->closed() ? RefusedBy<Answer>(*loop, EngineClosed) : action(*loop);
}

template <typename Action>
auto Enter(Engine& engine, const Action& action) {
  return Enter(Access::loop(engine).get(), action);
}

// Blocks until the device has taken `region`, or has refused it.
Status AwaitRegistration(Loop& loop, Region& region);
// The same for it and those that it holds, and makes them the user's.
Result<Memory> ToMemory(Loop& loop, Region& first);

// Blocks while `readiness` says kTimeout, and returns what it said last. It is told whether that is
// the last look, at which a refusal that might have passed stands.
template <typename Readiness>
Status AwaitReadiness(Loop& loop, Duration timeout, const Readiness& readiness) {
  Status status;
  const bool is_settled = loop.Drive(loop.core().After(timeout), [&] {
    return (status = readiness(false)).code() != Code::kTimeout;
  });
  return is_settled ? status : readiness(true);
}

// How every blocking call runs an operation: it waits out a full queue until `deadline`, starts,
// and waits for the release. Returns why it could not start.
template <typename HasRoom, typename Start, typename Released>
Status RunBlocking(Loop& loop, TimePoint deadline, const HasRoom& has_room, const Start& start,
                   const Released& released) {
  loop.Drive(deadline, has_room);
  Status status = start();
  // Closing the engine answers every operation and waits for its memory, so this cannot end early.
  if (status.ok()) FL_CHECK(loop.Complete(released));
  return status;
}

}  // namespace fenceline::internal
