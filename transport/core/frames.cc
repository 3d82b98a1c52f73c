#include "transport/core/frames.h"

namespace fenceline::internal {
namespace {

// Everything after the version. Returns false for a type that does not exist.
template <typename Codec, typename AnyFrame>
bool Layout(Codec& fields, AnyFrame& f) {
  fields(f.type, f.from, f.to, f.epoch);
  switch (f.type) {
    case FrameType::kHello:
    case FrameType::kWelcome:
      fields(f.timeout_ns, f.deployment, f.provider, f.configuration);
      return true;
    case FrameType::kRefuse: fields(f.behind, f.reason); return true;
    case FrameType::kHeartbeat: fields(f.wants_answer); return true;
    case FrameType::kGoodbye: return true;
    case FrameType::kLaneOpen:
      fields(f.lane, f.sender.index, f.sender.generation, f.max_send_bytes, f.link_address, f.terms,
             f.floor, f.service, f.rail);
      return true;
    case FrameType::kLaneAccept:
      fields(f.lane, f.sender.index, f.sender.generation, f.max_send_bytes, f.link_address,
             f.terms);
      return true;
    case FrameType::kLaneRefuse: fields(f.lane, f.code, f.reason); return true;
    case FrameType::kLaneReady:
    case FrameType::kLaneRetire: fields(f.lane); return true;
    case FrameType::kLaneClose: fields(f.lane, f.drain, f.ending, f.reason); return true;
    case FrameType::kLaneCloseAck: fields(f.lane, f.drain); return true;
  }
  return false;
}

bool InRange(const Frame& frame) {
  const bool opens = frame.type == FrameType::kLaneOpen || frame.type == FrameType::kLaneAccept;
  return frame.code <= Code::kClosed && frame.drain <= Drain::kDirty &&
         frame.ending <= Ending::kDisplaced && frame.behind <= Behind::kListener &&
         frame.sender.index < kMaxLanes && (!opens || frame.max_send_bytes >= kMinSendBytes);
}

}  // namespace

void EncodeFrame(const Frame& frame, std::string& out) {
  out.clear();
  Writer writer(out);
  writer(frame.version);
  Layout(writer, frame);
}

std::optional<Frame> DecodeFrame(std::string_view bytes) {
  Frame frame;
  Reader reader(bytes);
  reader(frame.version);
  if (!reader.ok()) return std::nullopt;
  if (frame.version != kProtocolVersion) return frame;
  if (!Layout(reader, frame) || !reader.complete() || !InRange(frame)) return std::nullopt;
  return frame;
}

}  // namespace fenceline::internal
