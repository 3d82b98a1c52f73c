// How a reliable connection fails. The simulator's rc profile and the verbs device must both give
// exactly these results, which is what makes the one a model of the other.
#include <algorithm>
#include <cstring>

#include "hw/verbs/verbs_device.h"
#include "tests/support/bare.h"

namespace fenceline::test {
namespace {

using ::testing::AnyOf;
using ::testing::ElementsAre;
using enum WorkError;

class RcErrors : public BareDevices {
 protected:
  void Start(std::string_view settings = {}, const SimHardware& hardware = {}) {
    a = &NewSide(settings, hardware);
    b = &NewSide(settings, hardware);
    link = Connect(*a, *b);
  }

  // Posts all in one batch, and returns their results.
  std::vector<WorkError> Results(std::vector<Work> batch) {
    for (Work& work : batch) {
      work.link = link.dialler;
      work.id = ++a->last_id;
      a->outstanding[work.id] = work.link;
    }
    EXPECT_EQ(a->device->Post(batch), batch.size());
    std::vector<WorkError> results;
    for (const Work& work : batch) results.push_back(Await(*a, work.id));
    return results;
  }

  // How many receive buffers a device with one link has.
  size_t Buffers() const {
    if (simulated()) return 256;
    const std::pair<std::string, std::string> own("receive_queue", "for each link");
    const auto has_own = [&](const DeviceInfo& info) {
      return std::ranges::count(info.details, own) > 0;
    };
    return std::ranges::any_of(ListVerbsDevices(), has_own) ? kArrivalsPerLink : 256;
  }

  // One more than the target has buffers for, each after the last has succeeded.
  uint64_t SendUntilOneDoesNotSucceed() {
    buffers = Buffers();
    b->polls = false;
    const Segment text = a->Allocate("x");
    for (sent = 0; sent < 300; ++sent) {
      const uint64_t id = Post(*a, {.link = link.dialler, .local = {&text, 1}});
      const Duration wait = sent < buffers ? kPatience : 500ms;
      if (!RunUntil([&] { return a->completed.contains(id); }, wait) || a->completed[id] != kNone) {
        return id;
      }
    }
    return 0;
  }

  bool GoesDown(Side& side, LinkId id) {
    return RunUntil([&] { return side.down.contains(id); });
  }

  Side* a = nullptr;
  Side* b = nullptr;
  Link link;
  size_t buffers = 0;
  size_t sent = 0;
};

TEST_P(RcErrors, ABadKeyFailsItsOperationFlushesTheRestAndBreaksBothEnds) {
  for (const Opcode opcode : {Opcode::kWrite, Opcode::kRead}) {
    Start();
    const Segment source = Filled(*a, 4000, 1);
    const Segment target = b->Allocate(source.bytes);
    const RemoteKey good = b->Grant(link.acceptor, target).key;
    const RemoteKey bad{.address = good.address, .key = good.key ^ 0x5500};
    EXPECT_THAT(Results({{.opcode = opcode, .local = {&source, 1}, .remote = bad},
                         {.opcode = Opcode::kWrite, .local = {&source, 1}, .remote = good},
                         {.local = {}}}),
                ElementsAre(kRemoteAccess, kFlushed, kFlushed));
    EXPECT_TRUE(GoesDown(*a, link.dialler));
    EXPECT_TRUE(GoesDown(*b, link.acceptor));
    EXPECT_TRUE(IsZero(Text(target)));
    EXPECT_TRUE(b->messages.empty());
    EXPECT_THAT(Results({{.local = {}}}), ElementsAre(kFlushed));
  }
}

TEST_P(RcErrors, NoKeyIsCheckedForNoBytes) {
  Start();
  EXPECT_THAT(
      Results({{.opcode = Opcode::kWrite, .has_immediate = true, .immediate = 5, .local = {}}}),
      ElementsAre(kNone));
  EXPECT_TRUE(RunUntil([&] { return !b->immediates.empty(); }));
}

// The simulator sometimes says nothing at all, as mlx5 may. The close then ends the wait.
TEST_P(RcErrors, APeerInErrorIsSilentUntilTheRetriesRunOut) {
  Start(":timeout=10:retries=2");
  const Segment target = b->Allocate(64);
  const Granted grant = b->Grant(link.acceptor, target);
  Fence(*b, grant.id);
  Linger();
  EXPECT_TRUE(a->down.empty()) << "an idle connection cannot notice";
  const uint64_t id = Write(*a, link.dialler, Filled(*a, 64, 1), grant.key);
  if (RunUntil([&] { return a->completed.contains(id); })) {
    EXPECT_EQ(a->completed[id], kRetryExceeded);
    EXPECT_TRUE(GoesDown(*a, link.dialler));
  } else {
    EXPECT_TRUE(simulated());
  }
  EXPECT_TRUE(IsZero(Text(target)));
}

TEST_P(RcErrors, WithNoReceivePostedASendWaits) {
  Start();
  const uint64_t id = SendUntilOneDoesNotSucceed();
  EXPECT_EQ(sent, buffers);
  EXPECT_FALSE(a->completed.contains(id));
  b->polls = true;
  EXPECT_EQ(Await(*a, id), kNone);
  EXPECT_TRUE(RunUntil([&] { return b->messages.size() == buffers + 1; }));
}

TEST_P(RcErrors, WithNoReceivePostedAndNoRetriesASendFailsAndTheTargetIsUnharmed) {
  Start(":rnr-retries=0", {.waits_for_receiver = false});
  const uint64_t id = SendUntilOneDoesNotSucceed();
  EXPECT_EQ(sent, buffers);
  EXPECT_EQ(Await(*a, id), kReceiverNotReady);
  EXPECT_TRUE(GoesDown(*a, link.dialler));
  b->polls = true;
  EXPECT_TRUE(RunUntil([&] { return b->messages.size() == buffers; }));
  Linger();
  EXPECT_EQ(b->messages.size(), buffers);
  EXPECT_TRUE(b->down.empty());
}

TEST_P(RcErrors, AResetFlushesItsOwnWorkAndNoOtherLinks) {
  Start();
  Side& c = NewSide();
  const Link other = Connect(*a, c);
  const uint64_t stuck = SendUntilOneDoesNotSucceed();
  const uint64_t behind = Send(*a, link.dialler, "behind");
  a->polls = false;
  const uint64_t unread = Send(*a, other.dialler, "its completion is in the shared queue");
  ASSERT_TRUE(RunUntil([&] { return !c.messages.empty(); }));
  Linger();
  a->polls = true;
  CloseAndWait(*a, link.dialler);
  EXPECT_EQ(a->completed.at(stuck), kFlushed);
  EXPECT_EQ(a->completed.at(behind), kFlushed);
  EXPECT_EQ(Await(*a, unread), kNone);
  EXPECT_FALSE(a->down.contains(other.dialler));
}

TEST_P(RcErrors, ARevokeStopsAWriteInFlightAndItsSenderRunsOutOfRetries) {
  Start(":timeout=14:retries=3");
  const Segment target = b->Allocate(size_t{128} << 20);
  const Granted grant = b->Grant(link.acceptor, target);
  const uint64_t id = Write(*a, link.dialler, Filled(*a, target.bytes, 1), grant.key);
  ASSERT_TRUE(RunUntil([&] { return target.data[0] != std::byte{0}; }));
  Fence(*b, grant.id);
  const size_t landed = Text(target).find('\0');
  if (landed == std::string_view::npos) GTEST_SKIP() << "the NIC was faster than the fence";
  EXPECT_TRUE(RunUntil([&] { return a->completed.contains(id); }) || simulated());
  CloseAndWait(*a, link.dialler);
  EXPECT_THAT(a->completed.at(id), AnyOf(kRetryExceeded, simulated() ? kFlushed : kRetryExceeded));
  EXPECT_TRUE(IsZero(Text(target).substr(landed))) << "what landed is a prefix, and stays so";
}

TEST_P(RcErrors, TheMtuCanBeSetBelowThePorts) {
  Start(":mtu=512", {.mtu_bytes = 512});
  EXPECT_EQ(a->device->limits().max_send_bytes, 512U);
  const Segment source = a->Allocate(Pattern(5000, 1));
  const Segment target = b->Allocate(5000);
  EXPECT_EQ(Await(*a, Write(*a, link.dialler, source, b->Grant(link.acceptor, target).key)), kNone);
}

std::vector<std::string> RcDevices() {
  std::vector<std::string> devices{"sim:rc"};
  std::ranges::copy_if(RealDevices(), std::back_inserter(devices),
                       [](const std::string& name) { return name.starts_with("verbs"); });
  return devices;
}

INSTANTIATE_TEST_SUITE_P(Device, RcErrors, ::testing::ValuesIn(RcDevices()), ParameterName);

}  // namespace
}  // namespace fenceline::test
