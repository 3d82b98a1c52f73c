// The GPU decorator at the device interface: what it asks of a NIC, and what its keys refuse.
#include <filesystem>

#include "hw/gpu/gpu_device.h"
#include "hw/topology.h"
#include "hw/verbs/verbs_device.h"
#include "soft/tcp/tcp_device.h"
#include "tests/gpu/memory.h"
#include "tests/support/bare.h"
#include "tests/support/command.h"
#include "tests/support/device_decorator.h"
#include "tests/support/transfer_pair.h"

namespace fenceline::test {
namespace {

class StagedKeys : public BareDevices {};

TEST_P(StagedKeys, ReachNothingBeyondTheirGrantTheirRightsOrTheirEnd) {
  const Lacking dma_buf("old");
  Tensor tensor(Where::kGpu, std::string(300, '.'));
  Side& a = NewSide();
  Side& b = NewSide();
  const std::span all(reinterpret_cast<std::byte*>(tensor.data()), 300);
  const RegionId region = b.Register({.bytes = all, .gpu = 0, .is_pool = true}).value();
  const Segment source = a.Allocate(std::string(100, 'x'));
  for (const std::string_view mistake : {"beyond", "wraps", "rights", "revoked", "none"}) {
    const Link link = Connect(a, b);
    Granted grant = b.Grant(link.acceptor, {&all[100], 100, region},
                            mistake == "rights" ? Rights::kRead : Rights::kWrite);
    if (mistake == "beyond") grant.key.address += 1;
    if (mistake == "wraps") grant.key.address = UINT64_MAX - 50;
    if (mistake == "revoked") Fence(b, grant.id);
    const bool works = mistake == "none";
    EXPECT_EQ(Await(a, Write(a, link.dialler, source, grant.key)),
              works ? WorkError::kNone : WorkError::kRemoteAccess);
    EXPECT_EQ(tensor.Get(),
              std::string(100, '.') + std::string(100, works ? 'x' : '.') + std::string(100, '.'))
        << mistake;
    if (mistake != "revoked") Fence(b, grant.id);
    CloseAndWait(a, link.dialler);
    CloseAndWait(b, link.acceptor);
  }
  b.Deregister(region);
}

INSTANTIATE_TEST_SUITE_P(Device, StagedKeys, ::testing::ValuesIn(RealDevices()), ParameterName);

// It takes a GPU's pointer, and no dma-buf, as with nvidia-peermem under an old kernel.
class PeerMemoryNic final : public DeviceDecorator {
 public:
  PeerMemoryNic(std::vector<std::string>& offers, size_t rails)
      : DeviceDecorator(OpenTcpDevice().value()),
        offers_(offers),
        limits_(DeviceDecorator::limits()) {
    limits_.reaches_gpu_memory = true;
    limits_.rail_attachments.resize(rails);
  }

  const Limits& limits() const override { return limits_; }
  RegionId Register(const MemoryRange& memory) override {
    if (!offers_.empty() && offers_.back() == "refuse") return DeviceDecorator::Register(memory);
    offers_.push_back((memory.dmabuf >= 0 ? "dma-buf on " : "pointer on ") +
                      std::to_string(memory.rail.value_or(99)));
    return DeviceDecorator::Register(memory.dmabuf >= 0 ? memory : MemoryRange{memory.bytes});
  }

 private:
  std::vector<std::string>& offers_;
  Limits limits_;
};

TEST(GpuOnANic, TheNearRailsAreOfferedADmaBufAndThenThePointer) {
  if (!HasStandIn()) GTEST_SKIP() << "a real driver may have no dma-buf";
  Tensor tensor(Where::kExpandable, "bytes");
  std::vector<std::string> offers;
  Side side;
  side.device = WithGpuMemory(std::make_unique<PeerMemoryNic>(offers, 4));
  const MemoryRange range{
      .bytes = {reinterpret_cast<std::byte*>(tensor.data()), 5}, .gpu = 0, .near_rails = 0b1100};
  const RegionId region = side.Register(range).value();
  EXPECT_THAT(offers, ::testing::ElementsAre("dma-buf on 2", "dma-buf on 3", "pointer on 2",
                                             "pointer on 3"));
  EXPECT_EQ(side.registered.at(region).warning, "");
  side.Deregister(region);

  const Lacking dma_buf("old");
  offers.emplace_back("refuse");
  const RegionId staged = side.Register(range).value();
  EXPECT_THAT(side.registered.at(staged).warning, HasSubstr("is staged through the host"));
  EXPECT_THAT(side.registered.at(staged).warning, HasSubstr("gives no dma-buf"));
  side.Deregister(staged);
}

TEST(GpuOnANic, TheNearestRailsShareItsSwitchOrElseItsNode) {
  const std::string root = "/sys/devices/pci0000:";
  Limits limits;
  limits.rail_attachments = {{0, root + "10/0000:10:01.0/0000:11:00.0/0000:12:00.0"},
                             {0, root + "10/0000:10:01.0/0000:11:01.0/0000:13:00.0"},
                             {0, root + "10/0000:10:02.0/0000:14:00.0"},
                             {1, root + "80/0000:80:01.0"}};
  EXPECT_EQ(NearestRails(limits, {0, root + "10/0000:10:01.0/0000:11:02.0/0000:15:00.0"}), 0b0011U);
  EXPECT_EQ(NearestRails(limits, {0, root + "10/0000:10:03.0/0000:16:00.0"}), 0b0111U);
  EXPECT_EQ(NearestRails(limits, {1, root + "90/0000:90:01.0"}), 0b1000U);
  EXPECT_EQ(NearestRails(limits, {}), 0U);
  limits.rail_attachments = {{0, root + "00/0000:00:01.0"}, {1, root + "00/0000:00:02.0"}};
  EXPECT_EQ(NearestRails(limits, {1, root + "00/0000:00:03.0"}), 0b10U) << "a flat bus";
}

// It notes whether the NIC has read a GPU's memory since the last arrival, or the last fence.
class ReadWatcher final : public DeviceDecorator {
 public:
  using DeviceDecorator::DeviceDecorator;

  RegionId Register(const MemoryRange& memory) override {
    const RegionId id = DeviceDecorator::Register(memory);
    if (!memory.is_host()) on_gpu_ = id;
    return id;
  }
  size_t Post(std::span<const Work> batch) override {
    if (refuses_work) return 0;
    const size_t accepted = DeviceDecorator::Post(batch);
    for (const Work& work : batch.first(accepted)) {
      if (work.opcode == Opcode::kWrite && work.local[0].region == on_gpu_) read_ = work.id;
    }
    return accepted;
  }
  std::span<const DeviceEvent> Poll(TimePoint now, bool sweep) override {
    using Kind = DeviceEvent::Kind;
    const std::span<const DeviceEvent> events = DeviceDecorator::Poll(now, sweep);
    for (const DeviceEvent& event : events) {
      if (event.kind == Kind::kCompleted && event.id == read_ && event.error == WorkError::kNone) {
        is_flushed = true;
      } else if (event.kind == Kind::kReceived || event.kind == Kind::kRevoked ||
                 event.kind == Kind::kCompleted) {
        is_flushed = false;
        read_ = 0;
      }
    }
    return events;
  }

  bool is_flushed = false;
  bool refuses_work = false;

 private:
  RegionId on_gpu_;
  uint64_t read_ = 0;
};

// A clock that stands still, so that the flush never gives up on a slow machine.
class StillClock final : public DeviceDecorator {
 public:
  using DeviceDecorator::DeviceDecorator;
  std::span<const DeviceEvent> Poll(TimePoint /*now*/, bool sweep) override {
    return DeviceDecorator::Poll(start_, sweep);
  }

 private:
  const TimePoint start_ = std::chrono::steady_clock::now();
};

class NicWrites : public BareDevices {};

TEST_P(NicWrites, DISABLED_AreReadBackBeforeAnArrivalACompletionOrAFenceTellsOfThem) {
  for (const bool is_hopper : {true, false}) {
    const Lacking generation(is_hopper ? "hopper" : "");
    Tensor tensor(Where::kGpu, std::string(100, '.'));
    Side& a = NewSide();
    Side& b = NewSide();
    auto watched =
        std::make_unique<ReadWatcher>(OpenVerbsDevice(VerbsSettings::Parse("").value()).value());
    const ReadWatcher& nic = *watched;
    b.device = std::make_unique<StillClock>(WithGpuMemory(std::move(watched)));
    const std::span all(reinterpret_cast<std::byte*>(tensor.data()), 100);
    const Segment pool{all.data(), 100,
                       b.Register({.bytes = all, .gpu = 0, .is_pool = true}).value()};
    const Link link = Connect(a, b);
    const Granted grant = b.Grant(link.acceptor, pool);
    const auto expect_there = [&](const Segment& source) {
      EXPECT_EQ(nic.is_flushed, !is_hopper);
      EXPECT_EQ(tensor.Get(), Text(source));
    };

    const Segment first = a.Allocate(Pattern(100, 1));
    Await(a, Write(a, link.dialler, first, grant.key));
    Send(a, link.dialler, "done");
    ASSERT_TRUE(RunUntil([&] { return !b.messages.empty(); }));
    expect_there(first);

    const Segment second = a.Allocate(Pattern(100, 2));
    Await(b, Read(b, link.acceptor, pool, a.Grant(link.dialler, second).key));
    expect_there(second);

    Await(a, Write(a, link.dialler, first, grant.key));
    Fence(b, grant.id);
    expect_there(first);
    b.Deregister(pool.region);
    b.polls = false;
    b.device = nullptr;  // The next round finds no GPU that is open.
  }
}

TEST_P(NicWrites, DISABLED_ThatCannotBeReadBackHoldNothingUpForEver) {
  Tensor tensor(Where::kGpu, std::string(100, '.'));
  Side& a = NewSide();
  Side& b = NewSide();
  auto watched =
      std::make_unique<ReadWatcher>(OpenVerbsDevice(VerbsSettings::Parse("").value()).value());
  ReadWatcher& nic = *watched;
  b.device = WithGpuMemory(std::move(watched));
  const std::span all(reinterpret_cast<std::byte*>(tensor.data()), 100);
  const Segment pool{all.data(), 100,
                     b.Register({.bytes = all, .gpu = 0, .is_pool = true}).value()};
  const Link link = Connect(a, b);
  const Granted grant = b.Grant(link.acceptor, pool);
  nic.refuses_work = true;
  const Segment source = a.Allocate(Pattern(100, 1));
  Await(a, Write(a, link.dialler, source, grant.key));
  Send(a, link.dialler, "done");
  ASSERT_TRUE(RunUntil([&] { return !b.messages.empty(); }));
  EXPECT_EQ(tensor.Get(), Text(source));
  Fence(b, grant.id);
  b.Deregister(pool.region);
  EXPECT_FALSE(nic.is_flushed);
}

INSTANTIATE_TEST_SUITE_P(OnVerbs, NicWrites, ::testing::Values("verbs"));

// The last test runs those that are disabled, on virtual NICs.
TEST(GpuOnANic, DISABLED_KeepsToTheNearestRailsAndCopiesNothing) {
  Rig rig("verbs:mlx5_0,verbs:mlx5_1,verbs:mlx5_2,verbs:mlx5_3");
  PoolAgent to(rig.Start("target"), "unused");
  PoolAgent from(
      rig.Start("initiator",
                {.faults = "delay every=1 rail=1 for=1ns; delay every=1 rail=2 for=1ns"}),
      "unused");
  constexpr size_t kBytes = 1 << 20;
  Tensor pool(Where::kGpu, std::string(kBytes, '.'));
  Tensor near_first(Where::kGpu, Pattern(kBytes, 1));
  Tensor near_last(Where::kLastGpu, Pattern(kBytes, 2));
  const Memory remote = to.engine.Register(std::array{pool.region()}).value();
  const transfer::Exposure exposure = to.agent.Expose("gpu", remote).value();
  transfer::Segment segment = from.agent.Open(to.address, "gpu").value();
  ASSERT_TRUE(rig.RunUntil([&] { return segment.WaitUntilReady({}).ok(); }));
  std::vector<transfer::Block> blocks;
  for (size_t at = 0; at < kBytes; at += 4096) blocks.push_back({at, at, 4096});

  const HeldCopies held;
  const auto operations_on_first_two = [&](Tensor& source) {
    const Memory local = from.engine.Register(std::array{source.region()}).value();
    const uint64_t before = from.engine.counters().at("faults_injected");
    to.on_notification = [&] { EXPECT_TRUE(pool.Get() == source.Get()); };
    EXPECT_EQ(
        Finish(rig, Move(from, segment, blocks, {.memory = &local, .notify = ""})).status.message(),
        "");
    return from.engine.counters().at("faults_injected") - before;
  };
  EXPECT_EQ(operations_on_first_two(near_last), 0U);
  EXPECT_GE(operations_on_first_two(near_first), blocks.size());
}

TEST(GpuOnANic, OfFour) {
  if (!HasStandIn()) GTEST_SKIP() << "the virtual NIC cannot reach a real GPU";
  EXPECT_THAT(Succeeded(Fenceline(
                  {"exec", "--nic=mlx5", "--nics=4", "--fabric=gpu-" + std::to_string(getpid()),
                   "--", std::filesystem::read_symlink("/proc/self/exe"),
                   "--gtest_also_run_disabled_tests", "--gtest_filter=*DISABLED_*"},
                  {"XML_OUTPUT_FILE=/dev/null", "TEST_PREMATURE_EXIT_FILE="})),
              HasSubstr("[  PASSED  ] 3 tests"));
}

}  // namespace
}  // namespace fenceline::test
