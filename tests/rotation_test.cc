// A peer that shares a pool's key with others is fenced, and their lanes go on under a new one.
#include "tests/support/transfer_pair.h"

namespace fenceline::test {
namespace {

// The pool is read-only, as only then does dc share a key to host memory.
class Rotation : public ::testing::TestWithParam<std::string> {
 protected:
  static constexpr size_t kBytes = 1 << 20;

  struct Reader {
    Reader(Rotation& test, const std::string& name)
        : pool(test.rig.Start(name, test.options), std::string(kBytes, '.')),
          segment(pool.agent.Open(test.address, "shared").value()) {}

    PoolAgent pool;
    transfer::Segment segment;
  };

  void SetUp() override {
    if (EmulatesWrites()) GTEST_SKIP() << "there a fence replaces the endpoint too";
    for (Reader* reader : {&healthy, &doomed}) ExpectToRead(*reader);
  }

  std::shared_ptr<Moved> StartReading(Reader& reader) {
    std::ranges::fill(reader.pool.bytes, '.');
    return Move(reader.pool, reader.segment, {{.bytes = kBytes}}, {.op = transfer::Op::kRead});
  }

  void ExpectToRead(Reader& reader) {
    EXPECT_EQ(Finish(rig, StartReading(reader)).status.message(), "");
    EXPECT_TRUE(reader.pool.bytes == bytes);
  }

  // The other goes on reading until the fence.
  void Lose(Reader& reader, Reader& other) {
    const uint64_t fences = owner.counters()["fences_by_device"];
    rig.Pause(reader.pool.engine);
    for (const Duration limit = owner.now() + kPatience; !HasFailure();) {
      ExpectToRead(other);
      if (owner.counters()["fences_by_device"] > fences && !IsInQuarantine()) break;
      ASSERT_LT(owner.now(), limit);
      rig.RunFor(simulated() ? 200ms : 0ms);
    }
    ExpectToRead(other);
  }

  bool IsInQuarantine() { return owner.counters()["quarantined_bytes"] > 0; }
  static uint64_t Disturbances(Engine& engine) {
    return engine.counters()["lanes_retired"] + engine.counters()["lanes_broken"];
  }
  bool simulated() const { return rig.cluster() != nullptr; }

  const EngineOptions options{.peer_timeout = GetParam().starts_with("sim:") ? 3s : 1500ms};
  Rig rig{GetParam()};
  Engine& owner = rig.Start("owner", options);
  const std::string address = owner.Listen("127.0.0.1:0").value();
  std::string bytes = Pattern(kBytes, 1);
  Memory memory = owner.Register(bytes.data(), kBytes, {.read_only = true}).value();
  transfer::Agent agent = transfer::Agent::Start(owner).value();
  transfer::Exposure exposure = agent.Expose("shared", memory, transfer::Access::kRead).value();
  Reader healthy{*this, "healthy"};
  Reader doomed{*this, "doomed"};
};

TEST_P(Rotation, APeerIsLostAgainAndAgainAndTheOthersKeepTheirLanes) {
  for (uint64_t round = 1; round <= 3; ++round) {
    Lose(doomed, healthy);
    EXPECT_EQ(owner.counters()["keys_rotated"], round);
    rig.Resume(doomed.pool.engine);
    ExpectToRead(doomed);
  }
  EXPECT_EQ(Disturbances(healthy.pool.engine), 0U);
  EXPECT_EQ(owner.counters()["lanes_retired"], 0U);
}

TEST_P(Rotation, APeerThatIsBusyMeanwhileIsFencedTooAndLosesNoWork) {
  Reader busy(*this, "busy");
  ExpectToRead(busy);
  rig.KeepBusy(busy.pool.engine, kPatience);
  const auto batch = StartReading(busy);
  Lose(doomed, healthy);
  rig.Resume(busy.pool.engine);
  EXPECT_EQ(Finish(rig, batch).status.message(), "");
  EXPECT_TRUE(busy.pool.bytes == bytes);
  EXPECT_EQ(Disturbances(healthy.pool.engine), 0U);
  EXPECT_EQ(owner.counters()["keys_rotated"], 1U) << "its fence must start no further rotation";
  rig.Resume(doomed.pool.engine);
}

TEST_P(Rotation, ABusyPeerDoesNotKeepAPageFromItsOwnerForLong) {
  const std::array<uint32_t, 1> page{3};
  transfer::Exposure loan = agent.Lend(memory, 4096, page, transfer::Access::kRead).value();
  const transfer::Segment lent = doomed.pool.agent.Open(address, loan.name()).value();
  ASSERT_TRUE(Finish(rig, Move(doomed.pool, lent, {{.bytes = 4096}}, {.op = transfer::Op::kRead}))
                  .status.ok());
  rig.Pause(doomed.pool.engine);
  rig.KeepBusy(healthy.pool.engine, kPatience);
  const Duration began = owner.now();
  bool safe = false;
  ASSERT_TRUE(loan.TakeBack([&] { safe = true; }).ok());
  ASSERT_TRUE(rig.RunUntil([&] { return safe; }));
  EXPECT_TRUE(!simulated() || owner.now() - began < 215ms);
  for (Reader* reader : {&healthy, &doomed}) {
    rig.Resume(reader->pool.engine);
    ExpectToRead(*reader);
  }
}

TEST_P(Rotation, APoolEndsWhileItsKeyIsRotatedAndAnotherTakesItsPlace) {
  rig.Pause(doomed.pool.engine);
  ASSERT_TRUE(rig.RunUntil([&] { return owner.counters()["keys_rotated"] > 0; }));
  exposure = {};
  memory = {};
  memory = owner.Register(bytes.data(), kBytes, {.read_only = true}).value();
  exposure = agent.Expose("shared", memory, transfer::Access::kRead).value();
  healthy.segment = healthy.pool.agent.Open(address, "shared").value();
  ExpectToRead(healthy);
  rig.Resume(doomed.pool.engine);
}

// The request to stop is in flight until the card gives up.
TEST(SimulatedRotation, APageComesBackSoonFromAPeerThatIsCutOff) {
  Rig rig("sim:srd");
  PoolAgent owner(rig.Start("owner", {}, {.retry_time = 5s}), std::string(8192, '.'));
  PoolAgent healthy(rig.Start("healthy"), Pattern(4096, 1));
  PoolAgent cut_off(rig.Start("cut off"), Pattern(4096, 2));
  const std::array<uint32_t, 1> page{1};
  transfer::Exposure loan = owner.agent.Lend(owner.memory, 4096, page).value();
  const transfer::Segment whole = healthy.agent.Open(owner.address, "pool").value();
  const transfer::Segment lent = cut_off.agent.Open(owner.address, loan.name()).value();
  ASSERT_TRUE(Finish(rig, Move(healthy, whole, {{.bytes = 4096}})).status.ok());
  ASSERT_TRUE(Finish(rig, Move(cut_off, lent, {{.bytes = 4096}})).status.ok());
  rig.cluster()->Cut("owner", "cut off");
  const Duration began = owner.engine.now();
  bool safe = false;
  ASSERT_TRUE(loan.TakeBack([&] { safe = true; }).ok());
  ASSERT_TRUE(rig.RunUntil([&] { return safe; }));
  EXPECT_LT(owner.engine.now() - began, 120ms);
  EXPECT_TRUE(Finish(rig, Move(healthy, whole, {{.bytes = 4096}})).status.ok());
}

TEST(SimulatedRotation, AnEngineThatClosesWaitsForAKeyThatIsSlowToGo) {
  Rig rig("sim:srd");
  PoolAgent owner(rig.Start("owner"), std::string(4096, '.'));
  PoolAgent peer(rig.Start("peer"), Pattern(4096, 1));
  const transfer::Segment pool = peer.agent.Open(owner.address, "pool").value();
  ASSERT_TRUE(Finish(rig, Move(peer, pool, {{.bytes = 4096}})).status.ok());
  owner.exposure = {};
  rig.Pause(peer.engine);
  rig.cluster()->SetPinningTime(owner.engine, 10s);
  const internal::Core& core = internal::Access::loop(owner.engine)->core();
  owner.engine.Close();
  EXPECT_TRUE(core.fenced());
}

INSTANTIATE_TEST_SUITE_P(Device, Rotation, ::testing::ValuesIn(DevicesThatRotateKeys()),
                         ParameterName);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Rotation);

}  // namespace
}  // namespace fenceline::test
