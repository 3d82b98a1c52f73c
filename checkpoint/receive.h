// The receiving side of a checkpoint. Failures are thrown as Error.
#pragma once

#include <fenceline/engine.h>

#include <functional>
#include <string>

#include "checkpoint/monitor.h"
#include "checkpoint/survey.h"

namespace fenceline::checkpoint {

struct ReceiveOptions {
  std::string folder;
  Extras extras = Extras::kRefuse;
  Duration deadline{};             // How long to go on with no sender.
  std::function<void()> on_ready;  // Senders are served from now on.
};

// Returns once one checkpoint is in place. The engine must listen, and this drives it.
void Receive(Engine& engine, const ReceiveOptions& options, Progress& progress, Monitor& monitor);

}  // namespace fenceline::checkpoint
