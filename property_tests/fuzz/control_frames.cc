// Control frames: the opening of a connection, the decoder, and a live engine behind it.
#include "fault/control_decorator.h"
#include "property_tests/fuzz/victim.h"
#include "transport/control/authenticator.h"
#include "transport/core/frames.h"

namespace fenceline::internal {
namespace {

// Hands the engine frames as if from its peer. Each gets the head of the last real one, with its
// version and identities, or the fuzzer would rarely get past those checks.
class FrameFeeder final : public ControlDecorator {
 public:
  using ControlDecorator::ControlDecorator;

  void Poll(TimePoint now, ControlPlane::Sink& sink) override {
    ControlDecorator::Poll(now, sink);
    if (next.empty()) return;
    std::string frame = head_ + next.substr(1);
    frame[2] = static_cast<char>(next[0] & 0x1f);
    sink.OnFrame(channel_, (next[0] & 0x80) != 0 ? next : frame);
    next.clear();
  }

  std::string next;

 private:
  void OnFrame(ChannelId channel, std::string_view frame) override {
    channel_ = channel;
    head_ = frame.substr(0, 27);
    ControlDecorator::OnFrame(channel, frame);
  }

  ChannelId channel_{};
  std::string head_;
};

void Decode(std::string_view input) {
  const std::optional<Frame> frame = DecodeFrame(input);
  if (frame && frame->version == kProtocolVersion) {
    std::string again;
    EncodeFrame(*frame, again);
    FL_CHECK(again == input);
  }
  static const Secret secret = Secret::From("a secret of some length").value();
  std::string in(input);
  std::string out;
  Authenticator authenticator(secret, input.size() % 2 == 0, out);
  (void)authenticator.Advance(in, out);
  FL_CHECK(!authenticator.done());
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  std::string_view input(data, size);
  Decode(input);
  if (input.empty()) return 0;
  FrameFeeder* feeder = nullptr;
  Victim victim(input.front() % 2 == 0, [&](Parts& parts, const Decorators&) {
    auto owned = std::make_unique<FrameFeeder>(std::move(parts.control));
    feeder = owned.get();
    parts.control = std::move(owned);
  });
  for (input.remove_prefix(1); !input.empty(); victim.Step()) feeder->next = NextPiece(input);
  return 0;
}

}  // namespace fenceline::internal
