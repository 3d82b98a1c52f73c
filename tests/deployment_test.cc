// tcp and shm where they are deployed: behind a mapped port, over several connections, in
// containers.
#include <fcntl.h>
#include <poll.h>
#include <sys/un.h>

#include <filesystem>
#include <list>
#include <numeric>
#include <thread>

#include "tests/support/command.h"
#include "transport/control/address.h"

namespace fenceline::test {
namespace {

using internal::Descriptor;

// Forwards one port, as a NAT or a container's published port does.
class Relay {
 public:
  explicit Relay(const std::string& target)
      : target_(Numeric(target)), address_("127.0.0.1:" + FreePort()) {
    const internal::SocketAddress own = Numeric(address_);
    EXPECT_EQ(bind(listener_.get(), own.get(), own.size), 0);
    EXPECT_EQ(listen(listener_.get(), 64), 0);
    thread_ = std::jthread([this](const std::stop_token& stop) { Accept(stop); });
  }

  const std::string& address() const { return address_; }
  // For each connection, the bytes towards the target.
  std::vector<size_t> Carried() {
    const std::scoped_lock lock(mutex_);
    std::vector<size_t> bytes;
    for (const Pair& pair : pairs_) bytes.push_back(pair.carried);
    return bytes;
  }

 private:
  struct Pair {
    Descriptor near;
    Descriptor far;
    std::atomic<size_t> carried = 0;
    std::atomic<size_t> returned = 0;
    std::array<std::jthread, 2> pumps;
  };

  static internal::SocketAddress Numeric(const std::string& text) {
    return Resolve(internal::ParseAddress(text).value(), internal::Lookup::kNumericOnly)
        .value()
        .at(0);
  }

  static bool Await(const std::stop_token& stop, const Descriptor& socket) {
    pollfd wait{.fd = socket.get(), .events = POLLIN, .revents = 0};
    while (!stop.stop_requested() && poll(&wait, 1, 20) <= 0) {
    }
    return !stop.stop_requested();
  }

  static std::jthread Pump(const Descriptor& from, const Descriptor& to, std::atomic<size_t>& sum) {
    return std::jthread([&](const std::stop_token& stop) {
      std::string buffer(65536, '\0');
      ssize_t count = 0;
      while (Await(stop, from) && (count = recv(from.get(), buffer.data(), buffer.size(), 0)) > 0) {
        sum += count;
        send(to.get(), buffer.data(), count, MSG_NOSIGNAL);
      }
      shutdown(to.get(), SHUT_WR);
    });
  }

  void Accept(const std::stop_token& stop) {
    while (Await(stop, listener_)) {
      const std::scoped_lock lock(mutex_);
      Pair& pair = pairs_.emplace_back();
      pair.near = Descriptor(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
      pair.far = Descriptor(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
      EXPECT_EQ(connect(pair.far.get(), target_.get(), target_.size), 0);
      pair.pumps = {Pump(pair.near, pair.far, pair.carried),
                    Pump(pair.far, pair.near, pair.returned)};
    }
  }

  const internal::SocketAddress target_;
  const std::string address_;
  const Descriptor listener_{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  std::mutex mutex_;
  std::list<Pair> pairs_;
  std::jthread thread_;
};

// The bytes of each connection, and the client's result.
std::pair<std::vector<size_t>, Json> RunThroughARelay(const std::string& workload,
                                                      const std::string& device,
                                                      const Words& load) {
  const Process server(Command({"bench", workload, "--device", device, "--listen", "127.0.0.1:0"}));
  Relay relay(ListeningAddress(server));
  const Process::Ended run =
      Fenceline(Words{"bench", workload, "--device", device, "--connect", relay.address(),
                      "--seconds", "0.2", "--deadline", "1min", "--verify", "--json"} +
                load);
  Succeeded(run);
  return {relay.Carried(), Json::parse(run.out)};
}

TEST(OnePort, AllOfTcpGoesThroughIt) {
  for (const char* workload : {"rpc", "transfer", "messages"}) {
    const auto [carried, result] = RunThroughARelay(workload, "tcp", {"--size", "64k"});
    EXPECT_EQ(result.at("failed"), 0) << workload;
    EXPECT_GE(std::reduce(carried.begin(), carried.end()), result.at("succeeded").get<size_t>()
                                                               << 16);
  }
}

TEST(OnePort, EachRailIsAConnectionAndTakesItsShare) {
  const auto [carried, result] =
      RunThroughARelay("transfer", "tcp,tcp,tcp,tcp", {"--size", "4m", "--depth", "4"});
  EXPECT_EQ(result.at("failed"), 0);
  EXPECT_EQ(std::ranges::count_if(carried, [](size_t bytes) { return bytes > 512 << 10; }), 4);
}

std::string NewFolder(const std::string& name) {
  const std::string path = ::testing::TempDir() + name;
  std::filesystem::remove_all(path);
  std::filesystem::create_directories(path);
  return path;
}

// The server has its own network, processes and mounts, and sees the folder under another name.
// Neither has a /dev/shm to write to.
constexpr const char* kTwoContainers = R"sh(
  PATH=$PATH:/usr/sbin:/sbin
  { ip link add near type veth peer name far && mount -t tmpfs -o ro,size=4k none /dev/shm; } || exit 77
  unshare --net --pid --fork --mount-proc --kill-child sh -ec '
    mount --bind "$2/shared" "$2/other"
    echo >"$2/started"
    until ip link show far >/dev/null 2>&1; do sleep 0.01; done
    ip address add 10.0.0.2/24 dev far; ip link set far up
    exec "$1" bench transfer --device "$3" --listen 10.0.0.2:7000 --secret-file "$2/secret" 2>/dev/null
  ' sh "$1" "$2" "$3" &
  trap 'kill -9 $!' EXIT
  until [ -e "$2/started" ]; do kill -0 $! || exit 77; sleep 0.01; done
  ip link set far netns $!
  ip address add 10.0.0.1/24 dev near; ip link set near up
  "$1" bench transfer --device shm --connect 10.0.0.2:7000 --secret-file "$2/secret" \
    --size 1m --seconds 0.2 --deadline "$4" --verify
)sh";

class Containers : public ::testing::Test {
 protected:
  void SetUp() override {
    for (const char* name : {"/shared", "/other"}) std::filesystem::create_directory(folder + name);
    TemporaryFile("containers/secret", "a secret of some length");
    if (Process({"/bin/sh", "-c", "unshare -rnm true"}).Wait().status != 0)
      GTEST_SKIP() << kNotAllowed;
  }

  Process::Ended Run(const std::string& servers_device, const std::string& clients_folder,
                     const std::string& deadline) {
    return Process({"/usr/bin/env", "unshare", "-rnm", "sh", "-ec", kTwoContainers, "sh",
                    "tools/fenceline", folder, servers_device, deadline},
                   {"FENCELINE_SHM_DIR=" + clients_folder})
        .Wait();
  }

  static constexpr const char* kNotAllowed = "this user may not make namespaces with a veth pair";
  const std::string folder = NewFolder("containers");
};

TEST_F(Containers, ShmNeedsOnlyAFolderThatBothHave) {
  const Process::Ended run = Run("shm:dir=" + folder + "/other", folder + "/shared", "1min");
  if (run.status == 77) GTEST_SKIP() << kNotAllowed;
  EXPECT_THAT(Succeeded(run), HasSubstr(" 0 failed, 0 wrong"));
  EXPECT_TRUE(std::filesystem::is_empty(folder + "/shared"));
}

TEST_F(Containers, WithoutOneTheErrorSaysSo) {
  const Process::Ended run = Run("shm", "", "4s");
  if (run.status == 77) GTEST_SKIP() << kNotAllowed;
  EXPECT_EQ(run.status, 1);
  EXPECT_THAT(run.err, HasSubstr("shm:dir=FOLDER"));
}

// It is filled once the links are up, and the calls then touch pages that they had not before.
TEST_F(Containers, NoDeviceDiesOfAFullDevShm) {
  const char* script = R"sh(
    PATH=$PATH:/usr/sbin:/sbin
    { ip link set lo up && mount -t tmpfs -o "size=$((64 * $(nproc --all)))m" none /dev/shm; } || exit 77
    "$1" bench rpc --device "$2" --listen 127.0.0.1:7000 2>/dev/null &
    server=$!
    trap 'kill -9 $server' EXIT
    "$1" bench rpc --device "$2" --connect 127.0.0.1:7000 --seconds 0.05 --deadline 1min >/dev/null
    "$1" bench rpc --device "$2" --connect 127.0.0.1:7000 --seconds 2 --size 4000 --depth 512 &
    sleep 0.5
    cat /dev/zero >/dev/shm/other 2>/dev/null || true
    wait $! || [ $? = 1 ]
    cat /dev/zero >>/dev/shm/other 2>/dev/null || true
    "$1" bench rpc --device "$2" --connect 127.0.0.1:7000 --seconds 0.05 --deadline 2s || [ $? = 1 ]
    kill -0 $server
  )sh";
  for (const std::string device : {"shm", "fabric:shm"}) {
    const Process::Ended run = Process({"/usr/bin/env", "unshare", "-rnm", "sh", "-ec", script,
                                        "sh", "tools/fenceline", device})
                                   .Wait();
    if (run.status == 77) GTEST_SKIP() << kNotAllowed;
    Succeeded(run);
    EXPECT_THAT(run.err,
                device == "shm" ? ::testing::Matcher<std::string>("") : HasSubstr("/dev/shm"));
  }
}

TEST(ShmFolder, AServerThatHasOneTellsAClientThatHasNone) {
  Engine serving = Open("shm:dir=" + NewFolder("a folder: with odd % name")).value();
  const EchoServer echo(serving);
  const Runner runner(serving);
  Engine engine = Open("shm", {.log_level = LogLevel::kOff}).value();
  rpc::Client client = rpc::Client::Connect(engine, {.shards = {echo.address}}).value();
  EXPECT_THAT(client.Invoke({.timeout = kPatience}).status.message(), HasSubstr("shm:dir=FOLDER"));
  Engine other = Open(serving.device()).value();
  client = rpc::Client::Connect(other, {.shards = {echo.address}}).value();
  EXPECT_EQ(client.Invoke({.request = "hi", .timeout = kPatience}).text(), "hi");
}

TEST(ShmFolder, OneThatIsMadeAgainGoesOnWorking) {
  Engine engine = Open("shm:dir=" + NewFolder("again")).value();
  const EchoServer echo(engine);
  NewFolder("again");
  rpc::Client client = rpc::Client::Connect(engine, {.shards = {echo.address}}).value();
  EXPECT_EQ(client.Invoke({.request = "hi", .timeout = kPatience}).text(), "hi");
}

TEST(ShmFolder, OneThatCannotBeUsedIsNamed) {
  EXPECT_THAT(Open("shm:dir=/no/such").status().message(), HasSubstr("'/no/such'"));
  EXPECT_THAT(Open("shm:dir=/a,b").status().message(), HasSubstr("FENCELINE_SHM_DIR"));
  for (const char* name : {"shm:dir=", "shm:/tmp"}) {
    EXPECT_THAT(Open(name).status().message(), HasSubstr("write 'shm' or 'shm:dir=FOLDER'"));
  }
}

TEST(ShmFolder, OnlyOurOwnAbandonedSocketsAreRemoved) {
  const std::string folder = NewFolder("sockets");
  const Descriptor handle(open(folder.c_str(), O_PATH | O_CLOEXEC));
  const auto bound = [&](const std::string& name) {
    Descriptor mailbox(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
    ("/proc/self/fd/" + std::to_string(handle.get()) + "/" + name).copy(address.sun_path, 100);
    EXPECT_EQ(bind(mailbox.get(), reinterpret_cast<sockaddr*>(&address), sizeof address), 0);
    return mailbox;
  };
  bound("fenceline-shm-0000000000000001");
  const Descriptor living = bound("fenceline-shm-0000000000000002");
  bound("another-program");
  TemporaryFile("sockets/fenceline-shm-0000000000000003", "a file");
  EXPECT_TRUE(Open("shm:dir=" + folder).ok());
  EXPECT_FALSE(std::filesystem::exists(folder + "/fenceline-shm-0000000000000001"));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder), {}), 3);
}

}  // namespace
}  // namespace fenceline::test
