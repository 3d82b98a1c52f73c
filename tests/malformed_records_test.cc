// A peer that has passed the handshake and then breaks the protocol. ci/fuzz looks for more.
#include "tests/support/device_decorator.h"
#include "tests/support/messaging_pair.h"
#include "transport/core/frames.h"
#include "transport/messaging/protocol.h"

namespace fenceline::test {
namespace {

using internal::DeviceEvent;

// The first message that starts with a record of that kind arrives with its records twice over.
class RepeatsRecords final : public internal::DeviceDecorator {
 public:
  RepeatsRecords(std::unique_ptr<Device> inner, internal::MessagingRecord kind)
      : DeviceDecorator(std::move(inner)), kind_(static_cast<char>(kind)) {}

  std::span<const DeviceEvent> Poll(internal::TimePoint now, bool sweep) override {
    constexpr size_t kRecordsAt = internal::DataHeader::kBytes + 8;
    constexpr size_t kKindAt = kRecordsAt + sizeof(uint32_t);
    const std::span<const DeviceEvent> real = DeviceDecorator::Poll(now, sweep);
    events_.assign(real.begin(), real.end());
    for (DeviceEvent& event : events_) {
      const std::string_view text = Bytes(event.message).text();
      if (!changed_.empty() || text.size() <= kKindAt || text[kKindAt] != kind_) continue;
      changed_.append(text).append(text.substr(kRecordsAt));
      event.message = Bytes(changed_);
    }
    return events_;
  }

 private:
  const char kind_;
  std::vector<DeviceEvent> events_;
  std::string changed_;
};

// A second write could land after the receiver has given that buffer to another message.
TEST(MalformedRecords, RoomThatIsGivenTwiceBreaksTheLaneBeforeASecondWrite) {
  Rig rig("sim:rc");
  Engine& sender = rig.Start("sender", {.faults = ""}, {}, [](auto& parts, const auto&) {
    parts.device =
        std::make_unique<RepeatsRecords>(std::move(parts.device), internal::MessagingRecord::kRoom);
  });
  Engine& receiver = rig.Start("receiver", {.faults = ""});
  const Acceptor listener(receiver, {});
  Heard end;
  end.connection = messaging::Connection::Connect(sender, listener.address, end.Handlers()).value();
  const std::string text = Pattern(internal::kEagerBytes * 2, 1);
  ASSERT_TRUE(end.connection.Send({.data = text}).ok());
  rig.RunFor(1s);

  EXPECT_THAT(listener.ends.at(0).texts, ::testing::ElementsAre(text));
  EXPECT_EQ(sender.counters().at("messages_bad"), 1);
  EXPECT_EQ(receiver.counters().at("messages_bad"), 0);
}

}  // namespace
}  // namespace fenceline::test
