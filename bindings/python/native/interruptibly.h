#pragma once

#include <future>
#include <thread>

#include "bindings/python/native/native.h"

namespace fenceline::python {

// For a call of the library that blocks until its stop token says otherwise. It gets a thread, and
// this one listens for reasons to stop it.
template <typename Value>
Value Interruptibly(Handle<Engine>& engine,
                    const std::function<Result<Value>(Engine&, std::stop_token)>& call) {
  std::packaged_task<Result<Value>(std::stop_token)> task(
      [&](std::stop_token stop) { return call(*engine.Use(), std::move(stop)); });
  std::future<Result<Value>> result = task.get_future();
  std::jthread thread(std::move(task));
  try {
    for (bool ready = false;;) {
      CheckSignals();
      CheckNotExiting();
      if (engine.closing()) throw Error({Code::kClosed, "the engine is closed; open a new one"});
      if (ready) break;
      const WithoutGil released;
      ready = result.wait_for(kNap) == std::future_status::ready;
    }
  } catch (const std::exception&) {
    const WithoutGil released;
    thread = {};  // That stops it, and waits.
    result = {};  // Its value may wait too.
    throw;
  }
  return result.get().value();
}

}  // namespace fenceline::python
