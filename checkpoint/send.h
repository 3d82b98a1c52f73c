// The sending side of a checkpoint. Failures are thrown as Error.
#pragma once

#include <fenceline/engine.h>

#include <string>
#include <vector>

#include "checkpoint/monitor.h"
#include "checkpoint/walk.h"

namespace fenceline::checkpoint {

struct SendOptions {
  std::string address;
  std::vector<Root> roots;
  Links links = Links::kInside;
  Duration deadline{};  // For each answer of the receiver.
};

// Refuses what may not be sent, with no receiver, which can then go on waiting. Other failures come
// up again when it is there to hear of them.
void RefuseEarly(const SendOptions& options, const Monitor& monitor);

// Returns once the checkpoint is in place at the receiver. It drives the engine, and closes it.
void Send(Engine& engine, const SendOptions& options, Progress& progress, Monitor& monitor);

}  // namespace fenceline::checkpoint
