// --metrics ADDR: serves an engine's /metrics and /state over HTTP.
#pragma once

#include <fenceline/fenceline.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>

namespace fenceline::tools {

// It has a thread of its own, so it answers while the engine's loop is stuck.
class Exporter {
 public:
  // A command's own. They are called on that thread.
  struct Additions {
    std::function<void(Metrics&)> metrics;
    std::function<checkpoint::Progress()> progress;
  };

  // With no address it does nothing.
  Exporter(const std::optional<std::string>& address, const Engine& engine, Additions add = {});
  Exporter(const Exporter&) = delete;
  Exporter& operator=(const Exporter&) = delete;
  ~Exporter();

  // Says on standard error where it listens.
  void Announce() const;

 private:
  class Server;
  std::unique_ptr<Server> server_;
};

}  // namespace fenceline::tools
