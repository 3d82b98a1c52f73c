// The directory, against a real etcd.
#include <fcntl.h>
#include <fmt/core.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <list>
#include <mutex>
#include <set>

#include "directory/etcd.h"
#include "tests/support/etcd.h"

namespace fenceline::test {
namespace {

using Names = std::map<std::string, std::string>;

// An engine that echoes, and keeps what its directory has told it.
struct Member {
  Member(const EtcdOptions& etcd, const std::string& name,
         const std::string& deployment = "default")
      : engine(Open("tcp", {.deployment = deployment, .log_level = LogLevel::kOff}).value()) {
    const auto on_change = [this](const std::string& who, const std::optional<std::string>& at) {
      const std::scoped_lock lock(mutex);
      at ? void(told[who] = *at) : void(told.erase(who));
    };
    directory = Directory::Join(engine, {.etcd = etcd,
                                         .name = name,
                                         .lease = 2s,
                                         .timeout = kPatience,
                                         .on_change = on_change,
                                         .on_fenced = [this](const Status&) { ++fenced; }})
                    .value();
  }

  bool IsTold(const Names& names) {
    return Eventually([&] {
      const std::scoped_lock lock(mutex);
      return told == names && directory.members() == names;
    });
  }

  rpc::Client Dial(const std::string& name) {
    return rpc::Client::Connect(engine, {.shards = {directory.Resolve(name, kPatience).value()}})
        .value();
  }

  std::mutex mutex;
  Names told;
  std::atomic<int> fenced = 0;
  Engine engine;
  EchoServer echo{engine};
  Directory directory;
  Runner runner{engine};
};

Code Echo(rpc::Client& client, Duration timeout = kPatience) {
  return client.Invoke({.request = "hi", .timeout = timeout}).status.code();
}

class OnEtcd : public ::testing::Test {
 protected:
  EtcdServer server;
  const EtcdOptions etcd{.endpoints = {server.url}};
};

TEST_F(OnEtcd, NoChildKeepsASocketOfTheDirectory) {
  const auto sockets = [] {
    std::set<int> found;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      std::error_code closed_meanwhile;
      if (entry.is_socket(closed_meanwhile)) found.insert(std::stoi(entry.path().filename()));
    }
    return found;
  };
  Engine engine = Open("tcp").value();
  const std::set<int> before = sockets();
  const Directory directory = Directory::Join(engine, {.etcd = etcd, .timeout = kPatience}).value();
  const std::set<int> after = sockets();
  EXPECT_GT(after.size(), before.size());
  for (const int fd : after) EXPECT_TRUE(before.contains(fd) || fcntl(fd, F_GETFD) != 0) << fd;
  const pid_t child = fork();
  if (child == 0) _exit(std::ranges::includes(before, sockets()) ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(OnEtcd, AForkedChildIsRefusedAndLeavesItsParentListed) {
  Member member(etcd, "parent");
  ASSERT_TRUE(member.IsTold({{"parent", member.echo.address}}));
  const pid_t child = fork();
  if (child == 0) {
    const bool refused =
        member.directory.status().code() == Code::kClosed &&
        member.directory.Resolve("parent", kPatience).status().code() == Code::kClosed &&
        Directory::Join(member.engine, {.etcd = etcd}).status().code() == Code::kClosed;
    member.directory = {};
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  Member watcher(etcd, "");
  EXPECT_TRUE(watcher.IsTold({{"parent", member.echo.address}}));
}

TEST_F(OnEtcd, MembersFindEachOtherAndAnOrderlyChangeNeedsNoEpoch) {
  const std::string odd = "a/b \"é\"\n";
  Member watcher(etcd, "");
  const Member stranger(etcd, "other", "default/address");
  for (int round = 0; round < 2; ++round) {
    Member member(etcd, odd);
    EXPECT_TRUE(watcher.IsTold({{odd, member.echo.address}}));
    rpc::Client client = watcher.Dial(odd);
    EXPECT_EQ(Echo(client), Code::kOk);
    EXPECT_EQ(member.directory.epoch(), 1U);
  }
  EXPECT_TRUE(watcher.IsTold({}));
  EXPECT_THAT(watcher.directory.Resolve("nobody", 1ms).status().message(),
              HasSubstr("'nobody' is not in the directory"));
}

TEST_F(OnEtcd, AMemberThatListensAfterItHasJoinedIsListedThere) {
  Member watcher(etcd, "");
  Engine engine = Open("tcp").value();
  token::Agent agent = token::Agent::Start(engine).value();
  const token::Buffer buffer = agent.Allocate(1).value();
  // The port on loopback that this opens is not for the directory.
  const token::Token lent = agent.Issue(buffer.memory(), token::Access::kRead).value();
  const Directory directory =
      Directory::Join(engine, {.etcd = etcd, .name = "late", .lease = 1h, .timeout = kPatience})
          .value();
  ASSERT_TRUE(watcher.IsTold({{"late", ""}}));
  EXPECT_THAT(watcher.directory.Resolve("late", 1ms).status().message(), HasSubstr("no address"));
  const std::string address = engine.Listen("127.0.0.2:0").value();
  EXPECT_EQ(watcher.directory.Resolve("late", kPatience).value(), address);
  EXPECT_TRUE(watcher.IsTold({{"late", address}}));
  EXPECT_EQ(directory.epoch(), 1U);
}

TEST_F(OnEtcd, AReplacedMemberIsToldAndRefused) {
  Member peer(etcd, "peer");
  Member old(etcd, "primary");
  rpc::Client from_old = old.Dial("peer");
  ASSERT_EQ(Echo(from_old), Code::kOk);

  Member successor(etcd, "primary");
  EXPECT_TRUE(peer.IsTold({{"peer", peer.echo.address}, {"primary", successor.echo.address}}));
  EXPECT_EQ(peer.directory.epoch(), 2U);
  EXPECT_TRUE(
      Eventually([&] { return old.fenced == 1 && Echo(from_old, 50ms) == Code::kRefused; }));
  EXPECT_EQ(old.directory.epoch(), 1U);
  EXPECT_EQ(old.directory.status().code(), Code::kRefused);
  old.directory = {};
  rpc::Client to_successor = peer.Dial("primary");
  EXPECT_EQ(Echo(to_successor), Code::kOk);
  EXPECT_EQ(successor.fenced, 0);
}

TEST_F(OnEtcd, OfRivalsWhoJoinAtOnceOneIsLeftAndEachHadItsOwnEpoch) {
  std::array<std::optional<Member>, 6> rivals;
  {
    std::list<std::jthread> threads;
    for (auto& rival : rivals) threads.emplace_back([&] { rival.emplace(etcd, "primary"); });
  }
  EXPECT_TRUE(Eventually(
      [&] { return std::ranges::count_if(rivals, [](auto& r) { return r->fenced == 0; }) == 1; }));
  const uint64_t last =
      std::stoull(server.Control({"get", "--print-value-only", "/fenceline/default/epoch"}));
  EXPECT_GE(last, rivals.size());
  for (auto& rival : rivals) EXPECT_EQ(rival->directory.epoch() == last, rival->fenced == 0);
}

TEST_F(OnEtcd, AnOutageStopsNoTrafficAndEvenLostDataIsPutBack) {
  Member one(etcd, "one");
  Member two(etcd, "two");
  const Names both{{"one", one.echo.address}, {"two", two.echo.address}};
  rpc::Client client = one.Dial("two");
  for (const bool loses_data : {false, true}) {
    loses_data ? server.Wipe() : server.process->Signal(SIGSTOP);
    EXPECT_TRUE(Eventually([&] {
      EXPECT_EQ(Echo(client), Code::kOk);
      return !one.directory.status().ok() && !two.directory.status().ok();
    }));
    EXPECT_EQ(one.directory.members(), both);
    loses_data ? server.Start() : server.process->Signal(SIGCONT);
    EXPECT_TRUE(
        Eventually([&] { return one.directory.status().ok() && two.directory.status().ok(); }));
    EXPECT_TRUE(Member(etcd, "").IsTold(both));
    EXPECT_TRUE(one.IsTold(both));
  }
  EXPECT_EQ(one.engine.counters().at("lanes_broken"), 0U);
  EXPECT_EQ(one.directory.epoch(), 1U);
  EXPECT_EQ(one.fenced + two.fenced, 0);
}

TEST_F(OnEtcd, AWatchGoesOnAfterCompaction) {
  internal::Etcd client(etcd, "/p/");
  internal::Etcd::View view = client.List();
  for (const char* key : {"/p/a", "/p/b", "/p/c"}) server.Control({"put", key, "1"});
  server.Control({"compact", "--physical", std::to_string(view.revision + 3)});
  EXPECT_TRUE(Eventually([&] { return client.Follow(view, 10ms); }));
  EXPECT_EQ(view.entries.size(), 3U);
  server.Control({"del", "/p/a"});
  EXPECT_TRUE(Eventually([&] { return client.Follow(view, 10ms) && view.entries.size() == 2; }));
}

TEST_F(OnEtcd, AnEpochThatWasRaisedByHandIsSharedAndTheNextOneIsAboveIt) {
  Member watcher(etcd, "");
  const Member old(etcd, "primary");
  ASSERT_TRUE(watcher.engine.AdvanceEpoch(5).ok());
  EXPECT_TRUE(Eventually([&] { return old.directory.epoch() == 5; }));
  EXPECT_EQ(Member(etcd, "primary").directory.epoch(), 6U);
}

TEST_F(OnEtcd, ARestoredBackupDoesNotBringBackAReplacedMember) {
  const Member old(etcd, "primary");
  const std::string key = "/fenceline/default/holder/primary";
  const std::string backup = server.Control({"get", "--print-value-only", key});
  const Member successor(etcd, "primary");
  server.Control({"put", key, backup.substr(0, backup.find('\n'))});
  EXPECT_TRUE(Eventually([&] { return successor.directory.epoch() == 3; }));
  EXPECT_EQ(successor.fenced, 0);
}

TEST_F(OnEtcd, AMemberWhoseEngineHasClosedLeavesTheList) {
  Member watcher(etcd, "");
  Member member(etcd, "member");
  ASSERT_TRUE(watcher.IsTold({{"member", member.echo.address}}));
  member.engine.Close();
  EXPECT_EQ(member.directory.status().code(), Code::kClosed);
  EXPECT_TRUE(watcher.IsTold({}));
}

TEST_F(OnEtcd, AKilledMemberLeavesTheListAndItsSuccessorHasANewEpoch) {
  const Words command{"examples/cluster", server.url, "127.0.0.1:0"};
  Member watcher(etcd, "");
  const Process first(command);
  EXPECT_THAT(first.FirstLine(), HasSubstr("epoch 1"));
  ASSERT_TRUE(watcher.directory.Resolve("ledger", kPatience).ok());
  first.Signal(SIGKILL);
  EXPECT_TRUE(watcher.IsTold({}));
  EXPECT_THAT(Process(command).FirstLine(), HasSubstr("epoch 2"));
}

Status Joining(const DirectoryOptions& options) {
  Engine engine = Open("sim").value();
  return Directory::Join(engine, options).status();
}

TEST(Etcd, TlsAndCredentialsAreUsedAndChecked) {
  const std::string file = TemporaryFile("certificate", "");
  Succeeded(Process({"/usr/bin/openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt",
                     "ec_paramgen_curve:P-256", "-nodes", "-subj", "/O=test", "-addext",
                     "subjectAltName=IP:127.0.0.1", "-out", file, "-keyout", file + ".key"})
                .Wait());
  const EtcdServer server({.certificate = file});
  for (const Words& words : std::vector<Words>{
           {"user", "add", "root:root"},
           {"user", "add", "app:p\"ss"},
           {"role", "add", "app"},
           {"role", "grant-permission", "--prefix", "app", "readwrite", "/fenceline/"},
           {"user", "grant-role", "app", "app"},
           {"auth", "enable"}}) {
    server.Control(words);
  }
  // Nothing listens at the first.
  const EtcdOptions right{.endpoints = {"https://127.0.0.1:" + FreePort(), server.url + "/"},
                          .ca_file = file,
                          .certificate_file = file,
                          .key_file = file + ".key",
                          .user = "app",
                          .password = "p\"ss"};
  Member watcher(right, "");
  const Member member(right, "member");
  EXPECT_TRUE(watcher.IsTold({{"member", member.echo.address}}));

  for (const auto& [field, value, words] :
       {std::tuple(&EtcdOptions::password, "wrong", "check the user"),
        {&EtcdOptions::user, "", "check the user"},
        {&EtcdOptions::prefix, "/other/", "rights under '/other/"},
        {&EtcdOptions::ca_file, "", "check ca_file"},
        {&EtcdOptions::key_file, "/no/such/file", "key_file"}}) {
    EtcdOptions wrong = right;
    wrong.*field = value;
    EXPECT_THAT(Joining({.etcd = wrong, .name = "x", .timeout = kPatience}).message(),
                HasSubstr(words));
  }
}

TEST(Etcd, MistakesAreNamed) {
  const EtcdOptions nowhere{.endpoints = {"http://127.0.0.1:" + FreePort()}};
  for (const auto& [options, words] : std::vector<std::pair<DirectoryOptions, std::string>>{
           {{}, "no endpoint"},
           {{.etcd = {.endpoints = {"127.0.0.1:2379"}}}, "write http://HOST:PORT"},
           {{.etcd = {.endpoints = {"http://me:secret@127.0.0.1"}}}, "as user and password"},
           {{.etcd = nowhere, .name = std::string(256, 'n')}, "at most 255"},
           {{.etcd = nowhere, .lease = 1ms}, "from 2s to 1h"},
           {{.etcd = nowhere, .timeout = 300ms}, "check that it runs there"}}) {
    EXPECT_THAT(Joining(options).message(), HasSubstr(words));
  }
}

TEST(Etcd, AnotherThreadCanStopAJoin) {
  std::stop_source stop;
  const std::jthread stopper([&] {
    std::this_thread::sleep_for(100ms);
    stop.request_stop();
  });
  const DirectoryOptions options{.etcd = {.endpoints = {"http://127.0.0.1:" + FreePort()}},
                                 .timeout = kPatience,
                                 .stop_joining = stop.get_token()};
  EXPECT_EQ(Joining(options).code(), Code::kCancelled);
}

TEST(ThreeEtcds, ASilentServerDoesNotCostTheLease) {
  const EtcdCluster cluster;
  const EtcdServer& leader = *cluster.servers[2];
  Engine engine = Open("sim", {.log_level = LogLevel::kOff}).value();
  const Directory directory = Directory::Join(engine, {.etcd = cluster.options(),
                                                       .name = "member",
                                                       .address = "127.0.0.1:7000",
                                                       .lease = 3s,
                                                       .timeout = kPatience})
                                  .value();
  internal::Etcd witness({.endpoints = {leader.url}}, "/fenceline/default/");
  const int64_t listed = witness.List().Find("address/member").revision;
  cluster.servers[0]->process->Signal(SIGSTOP);
  const auto renewals = [&] { return leader.Metric("etcd_debugging_lease_renewed_total"); };
  const double before = renewals();
  EXPECT_TRUE(Eventually([&] {
    std::this_thread::sleep_for(200ms);
    return renewals() >= before + 2 && directory.status().ok();
  }));
  EXPECT_EQ(witness.List().Find("address/member").revision, listed);
}

TEST(ThreeEtcds, AWatchThatLosesTheQuorumEndsInEtcdsWords) {
  const EtcdCluster cluster;
  internal::Etcd client({.endpoints = {cluster.servers[0]->url}}, "/p/");
  internal::Etcd::View view = client.List();
  cluster.servers[0]->Control({"put", "/p/a", "1"});
  ASSERT_TRUE(Eventually([&] { return client.Follow(view, 10ms); }));
  cluster.servers[1]->Wipe();
  cluster.servers[2]->Wipe();
  const auto failure = [&]() -> std::string {
    try {
      Eventually([&] { return client.Follow(view, 10ms); });
      return "none";
    } catch (const Error& error) {
      return error.what();
    }
  };
  EXPECT_THAT(failure(), HasSubstr("etcdserver: no leader")) << "a watch under way";
  EXPECT_THAT(failure(), HasSubstr("etcdserver: no leader")) << "a new watch";
}

// Hosts in network namespaces of their own. One more has etcd, and routes between them.
class Network {
 public:
  static Words Into(const Process& host) {
    return {"/usr/bin/nsenter",        "--preserve-credentials", "-U", "-n", "-t",
            std::to_string(host.pid())};
  }
  static void Shell(const Process& host, const std::string& script) {
    Succeeded(Process(Into(host) +
                      Words{"/bin/sh", "-ec", "PATH=/usr/sbin:/usr/bin:/sbin:/bin;" + script})
                  .Wait());
  }

  Network() {
    router.FirstLine();
    Shell(
        router,
        "ip link set lo up; ip address add 10.9.0.1 dev lo; echo 1 >/proc/sys/net/ipv4/ip_forward");
  }

  // It has the address 10.9.N.2.
  const Process& AddHost(int n) {
    const Process& host =
        hosts_.emplace_back(Into(router) + Words{"/usr/bin/unshare", "-n"} + idle_);
    host.FirstLine();
    Shell(router, fmt::format("ip link add to{0} type veth peer name eth0 netns {1}; ip address "
                              "add 10.9.{0}.1/24 dev to{0}; ip link set to{0} up",
                              n, host.pid()));
    Shell(host, fmt::format("ip link set lo up; ip address add 10.9.{0}.2/24 dev eth0; ip link set "
                            "eth0 up; ip route add default via 10.9.{0}.1",
                            n));
    return host;
  }

 private:
  const Words idle_{"/bin/sh", "-c", "echo ready; exec sleep 600"};
  std::list<Process> hosts_;

 public:
  const Process router{Words{"/usr/bin/unshare", "-Urn"} + idle_};
};

TEST(Namespaces, APartitionedServerIsReplacedChangesNothingAndLearnsOfIt) {
  if (Process({"/usr/bin/unshare", "-Urn", "/bin/true"}).Wait().status != 0) {
    GTEST_SKIP() << "this user may not make network namespaces";
  }
  Network network;
  const EtcdServer etcd({.host = "10.9.0.1", .launcher = Network::Into(network.router)});
  const auto start = [&](int n, const Words& label) {
    return Process(Network::Into(network.AddHost(n)) +
                       Words{"examples/cluster", etcd.url, fmt::format("10.9.{}.2:7000", n)} +
                       label,
                   {"CLUSTER_SECRET=sixteen bytes or more"});
  };
  const auto says = [](const Process& process, const std::string& words) {
    return Eventually([&] { return process.out().find(words) != std::string::npos; });
  };
  const Process ledger = start(1, {});
  const Process old = start(2, {"old"});
  ASSERT_TRUE(says(ledger, "from old")) << ledger.err() << old.err();

  Network::Shell(network.router, "ip link set to2 down");
  const Process successor = start(3, {"new"});
  ASSERT_TRUE(says(ledger, "from new")) << successor.err();
  EXPECT_THAT(successor.out(), HasSubstr("joined in epoch 2"));
  EXPECT_THAT(old.out(), Not(HasSubstr("fenced")));

  Network::Shell(network.router, "ip link set to2 up");
  EXPECT_TRUE(says(old, "fenced: another process has taken the name 'writer'")) << old.err();
  EXPECT_TRUE(says(old, "the ledger says: refused")) << old.out();
  EXPECT_EQ(ledger.out(), "joined in epoch 1\nentries from old\nentries from new\n");
}

}  // namespace
}  // namespace fenceline::test
