// The efa device, on libfabric's own provider and NICs that are full, fail or lack RDMA.
#include "tests/nic/on_nic.h"
#include "tests/support/bare.h"
#include "tests/support/transfer_pair.h"

namespace fenceline::test {
namespace {

constexpr size_t kMiB = size_t{1} << 20;

class OnEfa : public BareDevices {
 protected:
  void SetUp() override {
    if (secure_getenv("FENCELINE_LIBFABRIC") == nullptr) {
      GTEST_SKIP() << "it needs libfabric 2; run `ci/test --nic efa efa`";
    }
  }

  bool is_direct() const { return GetParam().ends_with("direct"); }
};

// The pool's three registrations fit, with room for the endpoints, and a fourth would not.
TEST_P(OnEfa, MemoryThatWasRegisteredNeverFindsTheNicFull) {
  if (!IsOnNic("efa:pages=250000")) return;
  Rig rig(GetParam());
  const EngineOptions options{.peer_timeout = 1500ms};
  Engine& owner = rig.Start("owner", options);
  const Pages pages = Pages::Allocate(400 * kMiB).value();
  EXPECT_THAT(owner.Register(pages.bytes().data(), 400 * kMiB).status().message(),
              ::testing::AllOf(HasSubstr("307200 pages of 4 KiB"), HasSubstr("use huge pages")));

  PoolAgent pool(owner, std::string(256 * kMiB, '.'));
  PoolAgent healthy(rig.Start("healthy", options), Pattern(4096, 1));
  PoolAgent doomed(rig.Start("doomed", options), Pattern(4096, 2));
  const auto write = [&](PoolAgent& peer) {
    const transfer::Segment segment = peer.agent.Open(pool.address, "pool").value();
    EXPECT_EQ(Finish(rig, Move(peer, segment, {{.bytes = 4096}})).status.message(), "");
    EXPECT_TRUE(pool.bytes.starts_with(peer.bytes));
  };
  for (uint64_t round = 1; round <= 2; ++round) {
    write(healthy);
    write(doomed);
    rig.Pause(doomed.engine);
    ASSERT_TRUE(rig.RunUntil([&] {
      return owner.counters()["keys_rotated"] == round &&
             owner.counters()["quarantined_bytes"] == 0;
    }));
    rig.Resume(doomed.engine);
  }
  write(healthy);
  EXPECT_EQ(healthy.engine.counters()["lanes_rebuilt"], 0U);
}

TEST_P(OnEfa, APeerThatHasMissedAMessageIsReachedAgainAndNoOtherNotices) {
  if (!IsOnNic("efa", "completion-error after=40 when=before")) return;
  Side& hub = NewSide();
  Side& peer = NewSide();
  Side& other = NewSide();
  const Link healthy = Connect(hub, other);
  const Link second = Connect(hub, peer);
  const Link failed = Connect(hub, peer);
  for (int i = 0; Await(hub, Send(hub, failed.dialler, "lost")) == WorkError::kNone; ++i) {
    ASSERT_LT(i, 40);
  }
  // The plain fabric delivers messages in order, so it would hold all later ones back.
  EXPECT_EQ(hub.down.contains(second.dialler), !is_direct());
  for (const Link& link : {failed, second}) CloseAndWait(hub, link.dialler);
  const OpenedLink again = hub.OpenTo(peer).value();
  EXPECT_EQ(hub.device->Connect(again.id, peer.opened[second.acceptor].address).ok(), is_direct());
  CloseAndWait(hub, again.id, Quiet::kYes);

  Connect(hub, peer);
  EXPECT_EQ(Await(hub, Send(hub, healthy.dialler, "unharmed")), WorkError::kNone);
  EXPECT_TRUE(hub.expiring.empty());
}

TEST_P(OnEfa, WritesWithImmediateDataDoNotOverrunAProcessThatIsBusy) {
  if (!IsOnNic("efa")) return;
  Side& writer = NewSide();
  Side& busy = NewSide();
  const Link link = Connect(writer, busy);
  const Segment source = Filled(writer, 8, 1);
  const Work write{.opcode = Opcode::kWrite,
                   .has_immediate = true,
                   .link = link.dialler,
                   .local = {&source, 1},
                   .remote = busy.Grant(link.acceptor, busy.Allocate(8)).key};
  constexpr size_t kWrites = 20'000;
  size_t posted = 0;
  const auto post = [&] {
    while (posted < kWrites && writer.TryPost(write) != 0) ++posted;
    return posted == kWrites;
  };
  busy.polls = false;
  static_cast<void>(RunUntil(post, 1s));
  busy.polls = true;
  EXPECT_TRUE(RunUntil(
      [&] { return (post() && busy.immediates.size() == kWrites) || !busy.down.empty(); }));
  EXPECT_TRUE(busy.down.empty() && writer.down.empty());
}

TEST_P(OnEfa, AnErrorSaysWhichKeyWasWrongInTheProvidersWords) {
  if (!IsOnNic("efa", "completion-error after=40 when=before status=local-protection")) return;
  Rig rig(GetParam());
  Engine& engine = rig.Start("both");
  const EchoServer server(engine);
  rpc::Client client = ReadyClient(rig, engine, {.shards = {server.address}, .lanes = 1});
  for (int i = 0; i < 40; ++i) static_cast<void>(client.Invoke({.request = "x"}));
  const auto broken = std::ranges::find_if(rig.events(engine), [](const Event& event) {
    return event.detail.starts_with("an operation failed (local-protection)");
  });
  ASSERT_NE(broken, rig.events(engine).end());
  EXPECT_THAT(broken->detail, HasSubstr("Local memory registration is invalid"));
}

TEST_P(OnEfa, OneNameTakesAllNics) {
  if (!IsOnNic("efa", "", 3)) return;
  const std::string settings = GetParam().substr(3);
  const std::string all = fmt::format("efa:efa_0{0},efa:efa_1{0},efa:efa_2{0}", settings);
  EXPECT_EQ(Open("efa:all" + settings)->device(), all);
  EXPECT_EQ(Open("auto")->device(), "efa:efa_0,efa:efa_1,efa:efa_2");
  Rig rig("efa:all" + settings);
  PoolAgent to(rig.Start("to"), std::string(4 * kMiB, '.'));
  PoolAgent from(rig.Start("from"), Pattern(4 * kMiB, 1));
  transfer::Segment pool = from.agent.Open(to.address, "pool").value();
  ASSERT_TRUE(rig.RunUntil([&] { return pool.WaitUntilReady(0s).ok(); }));
  EXPECT_EQ(Finish(rig, Move(from, pool, {{.bytes = 4 * kMiB}})).status.message(), "");
  EXPECT_TRUE(to.bytes == from.bytes);
  EXPECT_EQ(to.engine.counters()["lanes_open"], 3U);
}

TEST_P(OnEfa, AKernelThatCannotForkSafelyIsReported) {
  if (!IsOnNic("efa:copy-on-fork=no")) return;
  const auto log = [] {
    std::string lines;
    Open(GetParam(), {.log_level = LogLevel::kWarning,
                      .on_log = [&](LogLevel, std::string_view line) { lines += line; }})
        ->Poll();
    return lines;
  };
  EXPECT_THAT(log(), HasSubstr("set FI_EFA_FORK_SAFE=1"));
  setenv("FI_EFA_FORK_SAFE", "1", 1);  // NOLINT(concurrency-mt-unsafe)
  EXPECT_EQ(log(), "");
}

INSTANTIATE_TEST_SUITE_P(Device, OnEfa, ::testing::Values("efa", "efa:fabric=efa-direct"),
                         ParameterName);

// What `fenceline bench` says with that release, which ci/nightly installs.
std::optional<Process::Ended> OnLibfabric(const std::string& release, const std::string& nic,
                                          const std::string& device) {
  const char* folder = secure_getenv("FENCELINE_TEST_OLD_LIBFABRICS");
  if (folder == nullptr) return std::nullopt;
  return Process(OnNic(nic, "",
                       Words{fmt::format("FENCELINE_LIBFABRIC={}/libfabric-{}/lib/libfabric.so.1",
                                         folder, release)} +
                           Command({"bench", "transfer", "--device", device, "--seconds", "0.1",
                                    "--verify"})))
      .Wait();
}

TEST(OldLibfabric, WhatCannotKeepAPromiseIsRefusedByName) {
  const std::optional<Process::Ended> direct = OnLibfabric("2.4", "efa", "efa");
  if (!direct) GTEST_SKIP() << "it needs libfabric 2.2 and 2.4; run `ci/nightly efa`";
  Succeeded(*direct);
  for (const auto& [run, words] :
       {std::pair(OnLibfabric("2.4", "efa", "efa:fabric=efa"), "2.5 or later, and this is 2.4"),
        {OnLibfabric("2.4", "efa:rdma=read", "efa"), "Nor does efa-direct work"},
        {OnLibfabric("2.2", "efa", "efa"), "2.4 or later, and this is 2.2"}}) {
    EXPECT_NE(run->status, 0);
    EXPECT_THAT(run->err, HasSubstr(words));
  }
}

}  // namespace
}  // namespace fenceline::test
