#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>

#include "fault/control_decorator.h"
#include "transport/core/frames.h"

namespace fenceline::internal {

// Records the control frames of an engine, and keeps its own account of which
// identities are current. That lets the properties judge the identity checks without trusting them.
class Recorder final : public ControlDecorator {
 public:
  Recorder(std::unique_ptr<ControlPlane> inner, std::function<void(const std::string&)> report)
      : ControlDecorator(std::move(inner)), report_(std::move(report)) {}

  // Which name of `header` is not current for this engine in `epoch`, or null if all are.
  const char* StaleName(const DataHeader& header, Epoch epoch) const;

  // The service of the lane that this engine has dialled, and whose far end `header` names.
  std::string_view ServiceOf(const DataHeader& header) const;

  void Send(ChannelId channel, std::string_view bytes) override;
  void Close(ChannelId channel) override;

 private:
  struct LaneEnd {
    Generation generation{};
    bool open = true;
    std::string service = {};
  };
  struct Channel {
    Epoch greeted_with{};
    Epoch welcomed{};
    // As our own lane frames name them.
    Incarnation peer{};
    Epoch epoch{};
    Generation below_floor{};                  // The dialler opens none up to this one any more.
    std::map<Generation, LaneEnd> lanes = {};  // By the dialler's generation.
    std::map<Generation, Generation> newest_when_asked = {};
  };

  void OnFrame(ChannelId channel, std::string_view bytes) override;
  void OnClosed(ChannelId channel, const Status& reason) override;
  void NoteLane(Channel& channel, const Frame& frame);

  const std::function<void(const std::string&)> report_;
  Incarnation incarnation_{};
  Generation newest_{};
  std::set<Generation> generations_;
  bool handling_stale_frame_ = false;
  std::map<ChannelId, Channel> channels_;
  std::map<std::pair<Incarnation, Generation>, std::string> services_;
};

}  // namespace fenceline::internal
