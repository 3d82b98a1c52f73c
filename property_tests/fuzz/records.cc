// A peer that has passed the handshake, and lies. Two engines run one transport's real traffic, and
// the input changes the terms, records and last words on their way. As it starts from the truth, it
// need not guess names, numbers and keys to get deep.
#include <algorithm>
#include <deque>
#include <numeric>

#include "fault/control_decorator.h"
#include "property_tests/fuzz/input.h"
#include "simulation/driver.h"
#include "tests/support/device_decorator.h"
#include "tests/support/traffic.h"
#include "transport/core/frames.h"

namespace fenceline::internal {
namespace {

using namespace std::chrono_literals;

// The lies that one engine is told, in order.
class Liar {
 public:
  // `how` has the kind of lie, and how many truths come before it.
  void Add(unsigned how, std::string_view data) {
    lies_.push_back({.kind = static_cast<Kind>(how & 7), .truths = how >> 3, .data = data});
  }

  void Change(std::string& text, bool is_records) {
    history_.push_back(text);
    while (!lies_.empty() && lies_.front().truths-- == 0) {
      Apply(lies_.front(), text, is_records);
      lies_.pop_front();
    }
  }

 private:
  enum Kind : uint8_t { kNone, kOverwrite, kAdd, kFill, kCut, kAppend, kReplace, kRepeat };
  struct Lie {
    Kind kind = kNone;
    unsigned truths = 0;
    std::string_view data;
  };

  void Apply(const Lie& lie, std::string& text, bool is_records) const {
    std::string_view rest = lie.data;
    const size_t number = NextByte(rest);
    const size_t at = number % std::max<size_t>(text.size(), 1);
    // A record starts with its length, as a text does.
    const std::string whole = is_records ? Encode(lie.data) : std::string(lie.data);
    switch (lie.kind) {
      case kNone: break;
      case kOverwrite: text.replace(at, rest.size(), rest); break;
      case kAdd:
        if (!text.empty()) text[at] = static_cast<char>(text[at] + NextByte(rest));
        break;
      case kFill: text.replace(at, 8, 8, static_cast<char>(NextByte(rest))); break;
      case kCut: text.resize(at); break;
      case kAppend: text += whole; break;
      case kReplace: text = whole; break;
      case kRepeat: text += history_[number % history_.size()]; break;
    }
  }

  std::deque<Lie> lies_;
  std::vector<std::string> history_;
};

class LyingDevice final : public DeviceDecorator {
 public:
  LyingDevice(std::unique_ptr<Device> inner, Liar& liar, size_t prefix_bytes)
      : DeviceDecorator(std::move(inner)), liar_(liar), prefix_bytes_(prefix_bytes) {}

  std::span<const DeviceEvent> Poll(TimePoint now, bool sweep) override {
    const std::span<const DeviceEvent> real = DeviceDecorator::Poll(now, sweep);
    events_.assign(real.begin(), real.end());
    messages_.clear();
    for (DeviceEvent& event : events_) {
      if (event.message.size() <= prefix_bytes_) continue;
      const std::string_view truth = Bytes(event.message).text();
      std::string text(truth.substr(prefix_bytes_));
      liar_.Change(text, true);
      text.insert(0, truth.substr(0, prefix_bytes_));
      // Of just that size, so that ASan sees a read past its end.
      event.message = Bytes(messages_.emplace_back(text.begin(), text.end()));
    }
    return events_;
  }

 private:
  Liar& liar_;
  const size_t prefix_bytes_;
  std::vector<DeviceEvent> events_;
  std::vector<std::vector<char>> messages_;
};

class LyingControl final : public ControlDecorator {
 public:
  LyingControl(std::unique_ptr<ControlPlane> inner, Liar& liar)
      : ControlDecorator(std::move(inner)), liar_(liar) {}

 private:
  void OnFrame(ChannelId channel, std::string_view bytes) override {
    Frame frame = DecodeFrame(bytes).value();
    std::string_view& field = frame.type == FrameType::kLaneClose ? frame.reason : frame.terms;
    if (field.empty()) return ControlDecorator::OnFrame(channel, bytes);
    std::string text(field);
    liar_.Change(text, false);
    field = text;
    std::string changed;
    EncodeFrame(frame, changed);
    ControlDecorator::OnFrame(channel, changed);
  }

  Liar& liar_;
};

std::string_view transport;

// `order` draws how the parts end, while the lies go on.
void Run(ClusterDriver& cluster, Engine& near, Engine& far, unsigned order) {
  Random random(order);
  std::unique_ptr<test::Traffic> traffic;
  std::vector<size_t> left;
  const auto end_next = [&] {
    if (left.empty()) return;
    std::swap(left[random.Below(left.size())], left.back());
    const size_t part = left.back();
    left.pop_back();
    traffic->End(part);
  };
  traffic =
      test::Traffic::Start(transport, near, far,
                           {.bytes = 3200,
                            .timeout = 2ms,
                            .peers_are_honest = false,
                            .in_callback = order % 2 == 0 ? std::function<void()>() : end_next});
  cluster.RunFor(200us);
  traffic->Submit();
  cluster.RunFor(100us);
  // A lie may make it fail.
  (void)traffic->Exercise();
  traffic->Submit();
  left.resize(traffic->parts());
  std::iota(left.begin(), left.end(), 0);
  cluster.RunFor(1us * random.Below(20));
  end_next();
  cluster.RunFor(100us);
  left.clear();
  AbortOn(traffic->Finish());
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* count, char*** words) {
  transport = ModeFlag({*words, static_cast<size_t>(*count)});
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  std::string_view input(data, size);
  const unsigned setting = NextByte(input);
  const unsigned order = NextByte(input);
  std::array<Liar, 2> liars;
  while (!input.empty()) {
    const unsigned how = NextByte(input);
    liars[how & 1].Add(how >> 1, NextPiece(input));
  }

  const auto cluster =
      std::make_shared<ClusterDriver>(1, FindSimProfile((setting & 1) != 0 ? "srd" : "rc").value());
  // The channel's counts stay true, or few records would be looked at. RPC has none.
  const size_t prefix_bytes = DataHeader::kBytes + (transport == "rpc" || setting >= 240 ? 0 : 8);
  const auto start = [&](const char* machine, Liar& liar) {
    const auto wrap = [&](Parts& parts, const Decorators& /*decorators*/) {
      parts.device = std::make_unique<LyingDevice>(std::move(parts.device), liar, prefix_bytes);
      parts.control = std::make_unique<LyingControl>(std::move(parts.control), liar);
    };
    return cluster
        ->Start(machine, {.peer_timeout = 12ms, .log_level = LogLevel::kOff, .linger = 2ms},
                {.mtu_bytes = 4096, .can_read = (setting & 2) != 0}, Plan(), wrap)
        .value();
  };
  Engine near = start("near", liars[0]);
  Engine far = start("far", liars[1]);
  Run(*cluster, near, far, order);
  AbortOn(cluster->oracle().violations());
  return 0;
}

}  // namespace fenceline::internal
