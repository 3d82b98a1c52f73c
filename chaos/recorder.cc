#include "chaos/recorder.h"

#include <algorithm>

#include "transport/base/errors.h"

namespace fenceline::internal {

namespace {

// Most frames are of no interest, and are not worth decoding.
bool IsOneOf(std::string_view frame, std::initializer_list<FrameType> types) {
  return std::ranges::count(types, static_cast<FrameType>(frame.at(sizeof kProtocolVersion))) > 0;
}

}  // namespace

const char* Recorder::StaleName(const DataHeader& header, Epoch epoch) const {
  if (header.incarnation != incarnation_) return "incarnation";
  if (header.epoch != epoch) return "epoch";
  for (const auto& [id, channel] : channels_) {
    for (const auto& [name, lane] : channel.lanes) {
      if (lane.open && lane.generation == header.lane.generation) return nullptr;
    }
  }
  return "generation";
}

std::string_view Recorder::ServiceOf(const DataHeader& header) const {
  const auto found = services_.find({header.incarnation, header.lane.generation});
  return found == services_.end() ? std::string_view() : found->second;
}

void Recorder::Send(ChannelId id, std::string_view bytes) {
  if (handling_stale_frame_) report_("it answered a control frame of another incarnation or epoch");
  const bool matters = IsOneOf(bytes, {FrameType::kHello, FrameType::kWelcome, FrameType::kLaneOpen,
                                       FrameType::kLaneAccept, FrameType::kLaneClose});
  const std::optional<Frame> frame = matters ? DecodeFrame(bytes) : Frame();
  if (!frame) {
    report_("it sent a control frame that does not decode");
  } else if (frame->type == FrameType::kHello) {
    channels_.try_emplace(id, Channel{.below_floor = newest_}).first->second.epoch = frame->epoch;
  } else if (frame->type == FrameType::kWelcome) {
    Channel& channel = channels_[id];
    channel.epoch = frame->epoch;
    if (std::exchange(channel.welcomed, frame->epoch) != frame->epoch &&
        channel.greeted_with != frame->epoch) {
      report_(fmt::format("in epoch {} it welcomed a peer of epoch {}", Number(frame->epoch),
                          Number(channel.greeted_with)));
    }
  } else if (frame->type >= FrameType::kLaneOpen) {
    incarnation_ = frame->from;
    channels_[id].peer = frame->to;
    channels_[id].epoch = frame->epoch;
    NoteLane(channels_[id], *frame);
  }
  ControlDecorator::Send(id, bytes);
}

void Recorder::NoteLane(Channel& channel, const Frame& frame) {
  const auto known = channel.lanes.find(frame.lane);
  if (frame.type == FrameType::kLaneClose && known != channel.lanes.end()) {
    known->second.open = false;
  }
  if (frame.type != FrameType::kLaneOpen && frame.type != FrameType::kLaneAccept) return;
  const Generation generation = frame.sender.generation;
  if (known != channel.lanes.end()) {
    if (!known->second.open || known->second.generation != generation) {
      report_(fmt::format("generation {} came back after it had ended", Number(frame.lane)));
    }
    return;
  }
  // The device's commands end in any order, so a lane may be announced after younger ones.
  const Generation before = frame.type == FrameType::kLaneOpen
                                ? channel.below_floor
                                : channel.newest_when_asked[frame.lane];
  if (frame.type == FrameType::kLaneOpen)
    channel.below_floor = std::max(before, Generation{Number(frame.floor) - 1});
  if (generation <= before || !generations_.insert(generation).second) {
    report_(
        fmt::format("generations went back from {} to {}", Number(newest_), Number(generation)));
  }
  newest_ = std::max(newest_, generation);
  channel.lanes[frame.lane] = {.generation = generation, .service = std::string(frame.service)};
}

void Recorder::OnFrame(ChannelId channel, std::string_view bytes) {
  if (IsOneOf(bytes, {FrameType::kHello})) {
    channels_[channel].greeted_with = DecodeFrame(bytes).value().epoch;
  }
  if (IsOneOf(bytes, {FrameType::kLaneOpen, FrameType::kLaneAccept, FrameType::kLaneClose})) {
    const Frame frame = DecodeFrame(bytes).value();
    Channel& known = channels_[channel];
    if (frame.type == FrameType::kLaneOpen)
      known.newest_when_asked.try_emplace(frame.lane, newest_);
    if (const auto lane = known.lanes.find(frame.lane);
        frame.type == FrameType::kLaneAccept && lane != known.lanes.end()) {
      services_[{frame.from, frame.sender.generation}] = lane->second.service;
    }
    handling_stale_frame_ =
        known.peer != Incarnation{} &&
        (frame.from != known.peer || frame.to != incarnation_ || frame.epoch != known.epoch);
  }
  ControlDecorator::OnFrame(channel, bytes);
  handling_stale_frame_ = false;
}

void Recorder::Close(ChannelId channel) {
  channels_.erase(channel);
  ControlDecorator::Close(channel);
}

void Recorder::OnClosed(ChannelId channel, const Status& reason) {
  channels_.erase(channel);
  ControlDecorator::OnClosed(channel, reason);
}

}  // namespace fenceline::internal
