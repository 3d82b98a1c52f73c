// Taking names over in a large deployment, where the claims share a rise of the epoch.
#include <fmt/core.h>

#include <atomic>
#include <list>
#include <set>

#include "directory/etcd.h"
#include "tests/support/etcd_relay.h"

namespace fenceline::test {
namespace {

using internal::Etcd;

constexpr size_t kManyNames = 10;
constexpr const char* kRenewals = "grpc_server_started_total{grpc_method=\"LeaseKeepAlive\"";
constexpr const char* kOldAddress = "127.0.0.1:7000";
constexpr const char* kNewAddress = "127.0.0.1:7001";

struct Joiner {
  Status Join(DirectoryOptions options) {
    if (options.address.empty()) options.address = kNewAddress;
    options.timeout = kPatience;
    Result<Directory> joined = Directory::Join(engine, std::move(options));
    if (joined.ok()) directory = std::move(*joined);
    return joined.status();
  }

  bool fenced() const { return directory.status().code() == Code::kRefused; }

  Engine engine = Open("sim", {.log_level = LogLevel::kOff}).value();
  Directory directory;
};

class Restart : public ::testing::Test {
 protected:
  // What a job leaves when it crashes in epoch 1, before its leases end.
  void Crash(size_t names) {
    for (size_t i = 0; i < names; ++i) {
      store.Commit({}, {{"epoch", "1"},
                        {fmt::format("holder/{}", i), fmt::format("{:032x} 1", i)},
                        {fmt::format("address/{}", i), kOldAddress}});
    }
  }

  // Runs `step` once the first write through the relay has been carried out.
  EtcdRelay BetweenTheSteps(const std::function<void()>& step) {
    return {server, {.after = [step](int write) {
              if (write == 1) step();
              return true;
            }}};
  }

  // To etcd it is the same as a crash between the steps.
  void ReserveAndStop(const std::string& name) {
    std::stop_source stop;
    const EtcdRelay relay = BetweenTheSteps([&] { stop.request_stop(); });
    const DirectoryOptions options{
        .etcd = relay.options, .name = name, .stop_joining = stop.get_token()};
    EXPECT_EQ(Joiner().Join(options).code(), Code::kCancelled);
  }

  uint64_t StoredEpoch() { return std::stoull(store.List().Find("epoch").value); }

  EtcdServer server;
  const EtcdOptions etcd{.endpoints = {server.url}};
  Etcd store{etcd, "/fenceline/default/"};
};

TEST_F(Restart, TwoHundredNamesTakeAFewRequestsEachAndAFewEpochsInAll) {
  constexpr size_t kNames = 200;
  Crash(kNames);
  std::vector<Joiner> members(kNames);
  // Renewals go with the time that it takes, and so with the machine.
  const auto requests = [&] {
    return server.Metric("grpc_server_started_total") - server.Metric(kRenewals);
  };
  const double before = requests();
  const auto start = std::chrono::steady_clock::now();
  {
    std::list<std::jthread> threads;
    for (size_t i = 0; i < kNames; ++i) {
      threads.emplace_back([&, i] {
        // A lease that a busy machine does not let run out, which would count as requests.
        const Status status =
            members[i].Join({.etcd = etcd, .name = std::to_string(i), .lease = kPatience});
        EXPECT_TRUE(status.ok()) << status.message();
      });
    }
  }
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  const uint64_t epoch = StoredEpoch();
  for (const Joiner& member : members) {
    ASSERT_TRUE(Eventually([&] {
      const auto listed = member.directory.members();
      return member.directory.epoch() == epoch && listed.size() == kNames &&
             std::ranges::all_of(listed, [](auto& one) { return one.second == kNewAddress; });
    }));
  }
  const double count = requests() - before;
  fmt::print(
      "joined in {:.1f} s, with {} requests, {} rises, {:.1f} MB from etcd and {:.1f} s of its "
      "CPU\n",
      took.count(), count, epoch - 1,
      server.Metric("etcd_network_client_grpc_sent_bytes_total") / 1e6,
      server.Metric("process_cpu_seconds_total"));
  EXPECT_LE(count, 25 * kNames);
  EXPECT_THAT(epoch, ::testing::AllOf(::testing::Gt(1U), ::testing::Le(kNames / 10)));
  // One by one, each would follow all the others as they leave.
  std::list<std::jthread> leavers;
  for (Joiner& member : members) leavers.emplace_back([&] { member.directory = {}; });
}

TEST_F(Restart, AnothersRiseServesAReservationAndTheOldHolderDoesNotFollowIt) {
  Crash(kManyNames);
  Joiner old;
  ASSERT_TRUE(old.Join({.etcd = etcd, .name = "primary", .address = kOldAddress}).ok());
  Joiner other;
  const EtcdRelay relay = BetweenTheSteps([&] {
    EXPECT_EQ(StoredEpoch(), 1U);
    ASSERT_TRUE(other.Join({.etcd = etcd, .name = "0"}).ok());
    EXPECT_EQ(other.directory.epoch(), 2U);
    EXPECT_FALSE(other.directory.members().contains("primary"));
  });
  Joiner successor;
  ASSERT_TRUE(successor.Join({.etcd = relay.options, .name = "primary"}).ok());
  EXPECT_EQ(successor.directory.epoch(), 2U);
  EXPECT_EQ(other.directory.Resolve("primary", kPatience).value(), kNewAddress);
  EXPECT_TRUE(Eventually([&] { return old.fenced(); }));
  EXPECT_EQ(old.directory.epoch(), 1U);
}

TEST_F(Restart, ASuccessorAtTheSameAddressIsTold) {
  Joiner old;
  ASSERT_TRUE(old.Join({.etcd = etcd, .name = "primary"}).ok());
  std::atomic<int> told = 0;
  Joiner peer;
  const Runner runner(peer.engine);
  ASSERT_TRUE(
      peer.Join({.etcd = etcd, .on_change = [&](auto&, auto& at) { told += at ? 1 : 0; }}).ok());
  ASSERT_TRUE(Eventually([&] { return told == 1; }));
  Joiner successor;
  ASSERT_TRUE(successor.Join({.etcd = etcd, .name = "primary"}).ok());
  EXPECT_TRUE(Eventually([&] { return told == 2; }));
}

TEST_F(Restart, ALaterMemberFindsAnAbandonedReservation) {
  Crash(kManyNames);
  ReserveAndStop("0");
  Joiner peer;
  ASSERT_TRUE(peer.Join({.etcd = etcd, .name = "new"}).ok());
  EXPECT_TRUE(Eventually([&] { return peer.directory.epoch() == 2; }));
}

TEST_F(Restart, MembersRaiseTheEpochForAReservationThatWasAbandoned) {
  Crash(kManyNames);
  Joiner old;
  Joiner peer;
  ASSERT_TRUE(old.Join({.etcd = etcd, .name = "primary"}).ok());
  ASSERT_TRUE(peer.Join({.etcd = etcd, .lease = 1h}).ok());
  ReserveAndStop("primary");
  EXPECT_TRUE(Eventually([&] { return old.fenced() && peer.directory.epoch() == 2; }));
  EXPECT_EQ(old.directory.epoch(), 1U);
  EXPECT_FALSE(peer.directory.members().contains("primary"));
}

TEST_F(Restart, OfTwoRivalsTheOneThatFinishesLastHasTheNameAndAnEpochOfItsOwn) {
  Crash(kManyNames);
  Joiner quick;
  const EtcdRelay relay =
      BetweenTheSteps([&] { EXPECT_TRUE(quick.Join({.etcd = etcd, .name = "0"}).ok()); });
  Joiner slow;
  ASSERT_TRUE(slow.Join({.etcd = relay.options, .name = "0"}).ok());
  EXPECT_TRUE(Eventually([&] { return quick.fenced(); }));
  EXPECT_EQ(quick.directory.epoch(), 3U);
  EXPECT_EQ(slow.directory.epoch(), 4U);
}

TEST_F(Restart, OfManyRivalsOneIsLeftAndNoTwoHadTheSameEpoch) {
  Crash(kManyNames);
  std::array<Joiner, 6> rivals;
  {
    std::list<std::jthread> threads;
    for (Joiner& rival : rivals) {
      threads.emplace_back([&] { EXPECT_TRUE(rival.Join({.etcd = etcd, .name = "0"}).ok()); });
    }
  }
  EXPECT_TRUE(Eventually([&] { return std::ranges::count(rivals, false, &Joiner::fenced) == 1; }));
  std::set<uint64_t> epochs{1};
  for (const Joiner& rival : rivals) EXPECT_TRUE(epochs.insert(rival.directory.epoch()).second);
}

TEST_F(Restart, ALostAnswerToEitherStepCostsNoEpoch) {
  Crash(kManyNames);
  for (const int lost : {1, 2}) {
    const EtcdRelay relay(server, {.after = [&](int write) { return write != lost; }});
    Joiner member;
    ASSERT_TRUE(member.Join({.etcd = relay.options, .name = std::to_string(lost)}).ok());
    EXPECT_EQ(member.directory.epoch(), 1U + lost);
    EXPECT_EQ(member.directory.members().at(std::to_string(lost)), kNewAddress);
  }
}

TEST_F(Restart, AReservationThatEtcdLosesStillGivesANewEpoch) {
  for (const bool has_backup : {false, true}) {
    Crash(kManyNames);
    const EtcdRelay relay = BetweenTheSteps(
        [&] { has_backup ? Crash(1) : void(store.Commit({}, {{"epoch"}, {"holder/0"}})); });
    Joiner member;
    ASSERT_TRUE(member.Join({.etcd = relay.options, .name = "0"}).ok());
    EXPECT_GT(member.directory.epoch(), 1U);
    EXPECT_EQ(member.directory.members().at("0"), kNewAddress);
  }
}

TEST_F(Restart, ABackupWithARivalsReservationDoesNotFenceTheHolder) {
  Crash(kManyNames);
  ReserveAndStop("0");
  const Etcd::View backup = store.List();
  Joiner member;
  ASSERT_TRUE(member.Join({.etcd = etcd, .name = "0"}).ok());
  EXPECT_EQ(member.directory.epoch(), 3U);
  store.Commit({}, {{"epoch", backup.Find("epoch").value},
                    {"holder/0", backup.Find("holder/0").value},
                    {"address/0"}});
  EXPECT_TRUE(Eventually([&] { return member.directory.epoch() == 4; }));
  EXPECT_FALSE(member.fenced());
}

TEST_F(Restart, AnOldHolderCannotMakeItsOwnEpochItsSuccessors) {
  Crash(kManyNames);
  std::atomic<bool> armed = false;
  const EtcdRelay relay(server, {.before = [&](int) {
                          if (armed.exchange(false)) ReserveAndStop("primary");
                        }});
  Joiner old;
  ASSERT_TRUE(old.Join({.etcd = relay.options, .name = "primary", .lease = 2s}).ok());
  armed = true;
  ASSERT_TRUE(old.engine.AdvanceEpoch(5).ok());
  EXPECT_TRUE(Eventually([&] { return old.fenced(); }));
  EXPECT_EQ(StoredEpoch(), 6U);
}

TEST_F(Restart, TheLeaseIsRenewedBetweenTheSteps) {
  Crash(kManyNames);
  std::atomic<double> renewals = 0;
  const EtcdRelay relay(server, {.before = [&](int write) {
                          if (write == 1) std::this_thread::sleep_for(700ms);
                          if (write == 2) renewals = server.Metric(kRenewals);
                        }});
  EXPECT_TRUE(Joiner().Join({.etcd = relay.options, .name = "0", .lease = 2s}).ok());
  EXPECT_GT(renewals, 0);
}

}  // namespace
}  // namespace fenceline::test
