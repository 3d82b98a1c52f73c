// Whole clusters in the simulator, with what commands cost on real NICs. docs/performance.md has
// the figures that these print.
#include <malloc.h>

#include "tests/support/transfer_pair.h"
#include "transport/base/pages.h"

namespace fenceline::test {
namespace {

sim::Hardware Costly(size_t rails = 1) {
  return {
      .queue_depth = 1024, .rails = rails, .command_time = 500us, .pin_time_per_gigabyte = 50ms};
}

struct Cost {
  double events = 0;  // Of the whole simulation, which stand for its time.
  double heap_bytes = 0;
};

// For each peer, when all of them restart at once.
Cost CostOfRestarting(const std::string& profile, size_t count) {
  const size_t heap_before = mallinfo2().uordblks;
  Rig rig(profile);
  const auto start = [&](const std::string& name) -> Engine& {
    return rig.Start(name, {}, Costly());
  };
  PoolAgent hub(start("hub"), Pattern(64, 1));
  std::deque<PoolAgent> peers;
  Cost cost;
  const auto write_to_all = [&](size_t first) {
    std::vector<transfer::Segment> segments;
    size_t done = 0;
    const std::vector<transfer::Block> blocks{{0, 0, 64}};
    for (size_t i = first; i < first + count; ++i) {
      segments.push_back(hub.agent.Open(peers[i].address, "pool").value());
      const transfer::Batch batch{
          .memory = &hub.memory, .segment = &segments.back(), .blocks = blocks};
      hub.agent.Submit(batch, [&](const auto& report) { done += report.status.ok(); }).value();
    }
    EXPECT_TRUE(rig.RunUntil([&] { return ++cost.events, done == count; }));
    for (size_t i = first; i < first + count; ++i) EXPECT_EQ(peers[i].bytes, hub.bytes);
  };
  for (size_t i = 0; i < count; ++i) {
    peers.emplace_back(start("peer" + std::to_string(i)), std::string(64, '.'));
  }
  write_to_all(0);
  for (size_t i = 0; i < count; ++i) {
    rig.cluster()->Crash(peers[i].engine);
    peers.emplace_back(start("peer" + std::to_string(i)), std::string(64, '.'),
                       transfer::AgentOptions(), peers[i].address);
  }
  write_to_all(count);
  cost.heap_bytes = static_cast<double>(mallinfo2().uordblks - heap_before);
  return {cost.events / static_cast<double>(count), cost.heap_bytes / static_cast<double>(count)};
}

TEST(Scale, AThousandPeersRestartAtOnceAtALinearCost) {
  for (const char* profile : {"sim:rc", "sim:srd"}) {
    const Cost few = CostOfRestarting(profile, 100);
    const Cost many = CostOfRestarting(profile, 1000);
    std::printf("%s, for each peer: %.0f and %.0f events, %.0f and %.0f bytes\n", profile,
                few.events, many.events, few.heap_bytes, many.heap_bytes);
    EXPECT_LE(many.events, few.events * 1.5);
    EXPECT_LE(many.heap_bytes, few.heap_bytes * 1.2);
  }
}

// One machine with a pool, which its peers keep writing to on every rail, as it does to them.
class Hub {
 public:
  static constexpr size_t kSliceBytes = 4096;

  Hub(size_t peers, const sim::Hardware& hardware, size_t pool_bytes)
      : batch_bytes_(hardware.rails * kSliceBytes),
        pages_(internal::Pages::Allocate(pool_bytes).value()),
        hub_(rig.Start("hub", {}, hardware), Pattern(batch_bytes_, 1),
             {.slice_bytes = kSliceBytes}) {
    const Duration began = now();
    pool_ = hub_.engine.Register(pages_.bytes().data(), pool_bytes).value();
    registering = now() - began;
    exposure_ = hub_.agent.Expose("large", pool_).value();
    for (size_t index = 0; index < peers; ++index) {
      PoolAgent& agent = agents_.emplace_back(
          rig.Start("peer" + std::to_string(index), {}, hardware), Pattern(2 * batch_bytes_, index),
          transfer::AgentOptions{.slice_bytes = kSliceBytes});
      peers_.push_back({.agent = agent,
                        .offset = pool_bytes / peers * index,
                        .to_hub = agent.agent.Open(hub_.address, "large").value(),
                        .from_hub = hub_.agent.Open(agent.address, "pool").value()});
    }
    for (Peer& peer : peers_) {
      EXPECT_TRUE(peer.to_hub.WaitUntilReady(kPatience).ok());
      EXPECT_TRUE(peer.from_hub.WaitUntilReady(kPatience).ok());
    }
  }

  // A batch each way for each peer, and then a tenth of a second. `meanwhile` finds them in flight.
  void Round(const std::function<void()>& meanwhile = [] {}) {
    for (Peer& peer : peers_) {
      if (!peer.lives) continue;
      Submit(peer, peer.agent, peer.to_hub, {0, peer.offset, batch_bytes_});
      Submit(peer, hub_, peer.from_hub, {0, batch_bytes_, batch_bytes_});
    }
    rig.RunFor(3us);
    meanwhile();
    rig.RunFor(100ms);
  }

  // The whole machine, so that nothing answers for it.
  void Kill(size_t index) {
    peers_[index].lives = false;
    rig.cluster()->Crash(peers_[index].agent.engine);
  }

  void ExpectEveryByte() {
    EXPECT_TRUE(rig.RunUntil([&] { return unanswered_ == 0; }));
    for (Peer& peer : peers_) {
      if (!peer.lives) continue;
      const std::string_view theirs = peer.agent.bytes;
      EXPECT_TRUE(Bytes(pages_.bytes()).text().substr(peer.offset, batch_bytes_) ==
                  theirs.substr(0, batch_bytes_));
      EXPECT_TRUE(theirs.substr(batch_bytes_) == hub_.bytes);
    }
  }

  uint64_t AtHub(const char* counter) const { return hub_.engine.counters()[counter]; }
  uint64_t AtSurvivors(const char* counter) const {
    uint64_t sum = 0;
    for (const Peer& peer : peers_) sum += peer.lives ? peer.agent.engine.counters()[counter] : 0;
    return sum;
  }
  Duration now() const { return hub_.engine.now(); }

  Rig rig{"sim:srd"};
  Duration registering{};
  // Of the survivors' batches.
  size_t succeeded = 0;
  size_t failed = 0;
  Duration longest{};

 private:
  struct Peer {
    PoolAgent& agent;
    size_t offset = 0;
    transfer::Segment to_hub;
    transfer::Segment from_hub;
    bool lives = true;
  };

  void Submit(Peer& peer, PoolAgent& from, const transfer::Segment& to, transfer::Block block) {
    const bool counts = &peer != peers_.data();
    unanswered_ += counts ? 1 : 0;
    const auto on_done = [this, counts, began = now()](const transfer::Report& report) {
      if (!counts) return;
      --unanswered_;
      ++(report.status.ok() ? succeeded : failed);
      longest = std::max(longest, now() - began);
    };
    from.agent.Submit({.memory = &from.memory, .segment = &to, .blocks = {&block, 1}}, on_done)
        .value();
  }

  const size_t batch_bytes_;
  internal::Pages pages_;
  size_t unanswered_ = 0;
  PoolAgent hub_;
  Memory pool_;
  transfer::Exposure exposure_;
  std::deque<PoolAgent> agents_;
  std::vector<Peer> peers_;
};

double Seconds(Duration time) { return std::chrono::duration<double>(time).count(); }

// Returns how many of the hub's lanes were retired.
uint64_t LoseOnePeer(size_t peers, const sim::Hardware& hardware) {
  Hub hub(peers, hardware, 40'000'000'000);
  hub.Round();
  const Duration usual = std::exchange(hub.longest, {});
  const Duration began = hub.now();
  hub.Round([&] { hub.Kill(0); });
  while (hub.AtHub("quarantined_bytes") > 0 && hub.now() - began < kPatience) hub.Round();
  const Duration quarantine = hub.now() - began;
  // Until the next spare is there.
  while (hub.now() - began < quarantine + 2500ms) hub.Round();
  hub.ExpectEveryByte();
  std::printf(
      "%zu peers, %zu rails: registered in %.1f s; %zu batches succeeded and %zu failed; the "
      "longest "
      "took %.1f ms, and %.1f ms before; %ju lanes retired, %ju keys rotated; quarantine %.1f s\n",
      peers, hardware.rails, Seconds(hub.registering), hub.succeeded, hub.failed,
      Seconds(hub.longest) * 1e3, Seconds(usual) * 1e3, uintmax_t{hub.AtHub("lanes_retired")},
      uintmax_t{hub.AtHub("keys_rotated")}, Seconds(quarantine));
  EXPECT_EQ(hub.failed, 0U);
  EXPECT_EQ(hub.AtHub("quarantined_bytes"), 0U);
  if (!hardware.emulates_writes) {
    EXPECT_EQ(hub.AtHub("peers_lost"), 2U)
        << "the one that it dialled, and the one that dialled it";
    EXPECT_EQ(hub.AtSurvivors("peers_lost"), 0U);
    EXPECT_EQ(hub.AtHub("keys_rotated"), (peers - 1) * hardware.rails);
    EXPECT_EQ(hub.AtSurvivors("lanes_retired") + hub.AtSurvivors("lanes_broken") +
                  hub.AtSurvivors("transfer_slices_retried"),
              0U);
  }
  return hub.AtHub("lanes_retired");
}

TEST(Scale, OneOf200PeersOn32RailsDiesAndTheOthersLoseNothing) {
  EXPECT_EQ(LoseOnePeer(200, Costly(32)), 0U);
}

TEST(Scale, WhereWritesAreEmulatedTheOthersChangeLanesAndLoseNothing) {
  sim::Hardware hardware = Costly(4);
  hardware.emulates_writes = true;
  EXPECT_GE(LoseOnePeer(20, hardware), 2 * 19 * 4U);
}

}  // namespace
}  // namespace fenceline::test
