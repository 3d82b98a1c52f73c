// Chaos-testing your own failover. A primary commits an entry once its backup has it. When the
// primary falls silent the backup takes over, and the search finds the split brain that follows.
#include <fenceline/fenceline.h>
#include <fenceline/sim.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <iostream>
#include <set>
#include <string>

namespace {

using namespace std::chrono_literals;
namespace rpc = fenceline::rpc;
namespace sim = fenceline::sim;

// What the test knows. No crash touches it.
struct History {
  void Commit(sim::Process& process, uint32_t entry) {
    process.Note("commits entry " + std::to_string(entry));
    committed.insert(entry);
    ++commits;
  }

  std::set<uint32_t> committed;
  size_t commits = 0;
};

uint32_t Stored(sim::Process& process, const std::string& key) {
  return std::stoul("0" + process.storage()[key]);
}

uint32_t NextEntry(sim::Process& process) {
  process.storage()["last"] = std::to_string(Stored(process, "last") + 1);
  return Stored(process, "last");
}

class Primary {
 public:
  Primary(sim::Process& process, History& history) : process_(process), history_(history) {
    backup_ = rpc::Client::Connect(process.engine(), {.shards = {"backup:1"}}).value();
    Tick();
  }

 private:
  void Tick() {
    const uint32_t entry = NextEntry(process_);
    (void)backup_.Start({.method = entry, .timeout = 5ms}, [this, entry](const auto& response) {
      if (response.status.ok()) history_.Commit(process_, entry);
    });
    process_.engine().After(2ms, [this] { Tick(); });
  }

  sim::Process& process_;
  History& history_;
  rpc::Client backup_;
};

class Backup {
 public:
  // With no directory to give it an epoch, it has the bug.
  Backup(sim::Process& process, History& history, sim::Cluster* directory)
      : process_(process), history_(history), directory_(directory) {
    (void)process.engine().AdvanceEpoch(Stored(process, "epoch"));
    process.engine().Listen("backup:1").value();
    server_ = rpc::Server::Start(process.engine(), {}, [this](rpc::Request request) {
                const uint32_t last = std::max(Stored(process_, "last"), request.method());
                process_.storage()["last"] = std::to_string(last);
                last_heard_ = process_.engine().now();
                (void)request.Reply();
              }).value();
    Tick();
  }

 private:
  void Tick() {
    if (process_.storage().contains("leads")) {
      history_.Commit(process_, NextEntry(process_));
    } else if (process_.engine().now() - last_heard_ > 10ms) {
      TakeOver();
    }
    process_.engine().After(2ms, [this] { Tick(); });
  }

  void TakeOver() {
    process_.Note("takes over");
    process_.storage()["leads"] = "yes";
    if (directory_ == nullptr) return;
    // From now on the old primary is refused, also after a restart.
    process_.storage()["epoch"] = std::to_string(directory_->NewEpoch());
    (void)process_.engine().AdvanceEpoch(Stored(process_, "epoch"));
  }

  sim::Process& process_;
  History& history_;
  sim::Cluster* directory_;
  fenceline::Duration last_heard_ = process_.engine().now();
  rpc::Server server_;
};

void RunFailover(sim::Cluster& cluster, bool is_fenced) {
  History history;
  const auto start_primary = [&](sim::Process& process) { return Primary(process, history); };
  const auto start_backup = [&](sim::Process& process) {
    return Backup(process, history, is_fenced ? &cluster : nullptr);
  };
  const sim::Node<Backup> backup = cluster.Spawn("backup", start_backup).value();
  const sim::Node<Primary> primary = cluster.Spawn("primary", start_primary).value();

  cluster.Always("no entry is committed twice",
                 [&] { return history.commits == history.committed.size(); });
  cluster.Sometimes("the backup takes over", [&] { return backup.storage().contains("leads"); });
  cluster.RunFor(60ms);

  const size_t before = history.commits;
  cluster.Eventually("commits go on", 1s, [&] { return history.commits > before; });
}

TEST(Failover, HasASplitBrain) {
  const auto test = [](sim::Cluster& cluster) { RunFailover(cluster, false); };
  const std::optional<sim::Failure> failure = sim::Search({}, test).value();
  ASSERT_TRUE(failure.has_value());
  std::cout << *failure;
  EXPECT_EQ(failure->problem, "the invariant 'no entry is committed twice' is broken");
  EXPECT_EQ(std::ranges::count(failure->options.faults, '\n'), 1);
  EXPECT_THAT(failure->story, testing::HasSubstr("takes over"));
}

TEST(Failover, IsSafeWithAnEpoch) {
  const auto test = [](sim::Cluster& cluster) { RunFailover(cluster, true); };
  EXPECT_EQ(sim::Search({}, test).value(), std::nullopt);
}

}  // namespace
