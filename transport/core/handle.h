// What the destructors of the public classes share.
#pragma once

#include <functional>
#include <memory>

#include "transport/core/loop.h"

namespace fenceline::internal {

// Calls `end` on the state, under the lock. An empty handle has nothing to end, and what a forked
// child has inherited is its parent's to end.
template <typename State, typename End>
void EndHandle(const std::shared_ptr<State>& state, const End& end) {
  if (state == nullptr || state->loop().LeakIfInherited(state)) return;
  const Loop::Lock lock(state->loop());
  end(*state);
}

template <typename State>
void EndHandle(const std::shared_ptr<State>& state) {
  EndHandle(state, std::mem_fn(&State::End));
}

}  // namespace fenceline::internal
