// What a device leaves to the process that it runs in: its children, signals and descriptors.
#include <dlfcn.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <rdma/fi_eq.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "tests/support/bare.h"
#include "tests/support/process.h"

namespace fenceline::test {
namespace {

// With what each stands for.
std::map<int, std::string> DescriptorsNow() {
  std::map<int, std::string> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const std::string target = std::filesystem::read_symlink(entry);
    if (!target.starts_with("/proc/")) found[std::stoi(entry.path().filename())] = target;
  }
  return found;
}

std::map<int, std::string> OpenedSince(const std::map<int, std::string>& before) {
  std::map<int, std::string> found = DescriptorsNow();
  std::erase_if(found, [&](const auto& entry) { return before.contains(entry.first); });
  return found;
}

// Its expectations count.
int RunInAChild(const std::function<void()>& work) {
  std::fflush(stdout);
  const pid_t child = fork();
  if (child == 0) {
    alarm(kPatience / 1s);
    work();
    std::fflush(stdout);
    _exit(::testing::Test::HasFailure() ? 1 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

std::vector<void (*)(int)> Handlers() noexcept {
  std::vector<void (*)(int)> handlers;
  for (int signal = 1; signal < SIGRTMIN; ++signal) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    handlers.push_back(action.sa_handler);
  }
  return handlers;
}

// A provider installs its own only once, which may be in any test.
const std::vector<void (*)(int)> kHandlersAtStart = Handlers();

class Guest : public BareDevices {
 protected:
  bool IsTcp() const { return GetParam().find("tcp") != std::string::npos; }
  bool IsSoft() const { return IsTcp() || GetParam().ends_with("shm"); }
  bool IsOurs() const { return GetParam() == "tcp" || GetParam() == "shm"; }

  void ExpectCarries(Side& from, LinkId link, Side& to) {
    const size_t before = to.messages.size();
    EXPECT_EQ(Await(from, Send(from, link, "news")), WorkError::kNone);
    EXPECT_TRUE(RunUntil([&] { return to.messages.size() > before; }));
  }

  // It would sleep, and nothing would wake it at once.
  bool ComesToRest(Side& side) {
    return RunUntil([&] {
      Waits waits;
      return side.device->Arm(Now(), waits) > 5ms && poll(waits.data(), waits.size(), 0) == 0;
    });
  }
};

TEST_P(Guest, NoChildKeepsADescriptorOrASharedMapping) {
  const std::map<int, std::string> before = DescriptorsNow();
  Side& near = NewSide();
  Side& far = NewSide();
  const Link link = Connect(near, far);
  const std::map<int, std::string> ours = OpenedSince(before);
  EXPECT_FALSE(ours.empty());
  for (const auto& [fd, target] : ours) {
    EXPECT_NE(fcntl(fd, F_GETFD) & FD_CLOEXEC, 0) << target;
  }
  const auto look = [&] {
    for (const auto& [fd, target] : OpenedSince(before)) {
      EXPECT_THAT(target, ::testing::AnyOf("/dev/null", "/dev/urandom")) << fd;
    }
    EXPECT_THAT(Contents("/proc/self/maps"),
                ::testing::Not(::testing::ContainsRegex("(/dev/shm/|memfd:)fenceline-")));
  };
  EXPECT_EQ(RunInAChild(look), 0);
  ExpectCarries(near, link.dialler, far);
}

TEST_P(Guest, AChildKeepsWhatTheApplicationOpensUnderNumbersThatWereOurs) {
  Side& near = NewSide();
  Side& far = NewSide();
  Connect(near, far);
  const size_t count = DescriptorsNow().size();
  near.device = nullptr;
  far.device = nullptr;
  std::vector<Descriptor> theirs(count);
  for (Descriptor& file : theirs) file = Descriptor(open("/dev/zero", O_RDONLY | O_CLOEXEC));
  const auto look = [&] {
    const std::map<int, std::string> inherited = DescriptorsNow();
    for (const Descriptor& file : theirs) EXPECT_EQ(inherited.at(file.get()), "/dev/zero");
  };
  EXPECT_EQ(RunInAChild(look), 0);
}

TEST_P(Guest, WhatLibfabricOpensForTheApplicationIsLeftAlone) {
  if (GetParam() != "fabric:tcp") GTEST_SKIP() << "one device is enough";
  NewSide();
  void* library = dlopen("libfabric.so.1", RTLD_NOW | RTLD_NOLOAD);
  ASSERT_NE(library, nullptr);
  const auto find = [&]<typename Function>(Function* /*type*/, const char* name) {
    return reinterpret_cast<Function*>(dlsym(library, name));
  };
  fi_info* all = nullptr;
  ASSERT_EQ(find(decltype (&fi_getinfo)(), "fi_getinfo")(FI_VERSION(1, 17), nullptr, nullptr, 0,
                                                         nullptr, &all),
            0);
  const fi_info* info = all;
  while (std::string_view(info->fabric_attr->prov_name) != "tcp") info = info->next;
  fid_fabric* fabric = nullptr;
  ASSERT_EQ(find(decltype (&fi_fabric)(), "fi_fabric")(info->fabric_attr, &fabric, nullptr), 0);
  const std::map<int, std::string> before = DescriptorsNow();
  fi_eq_attr attributes{.wait_obj = FI_WAIT_FD};
  fid_eq* queue = nullptr;
  ASSERT_EQ(fi_eq_open(fabric, &attributes, &queue, nullptr), 0);
  const std::map<int, std::string> theirs = OpenedSince(before);
  EXPECT_FALSE(theirs.empty());
  EXPECT_EQ(RunInAChild([&] { EXPECT_EQ(OpenedSince(before), theirs); }), 0);
  fi_close(&queue->fid);
  fi_close(&fabric->fid);
  find(decltype (&fi_freeinfo)(), "fi_freeinfo")(all);
}

TEST_P(Guest, AForkedChildMayCallItsParent) {
  if (!IsSoft()) GTEST_SKIP() << "a child's own NIC needs threads, or is refused";
  Engine engine = Open(GetParam(), {.peer_timeout = kPatience}).value();
  const EchoServer echo(engine);
  const std::string request = Pattern(200'000, 1);
  const rpc::Call call{.request = request, .timeout = kPatience};
  rpc::Client own = rpc::Client::Connect(engine, {.shards = {echo.address}}).value();
  ASSERT_EQ(own.Invoke(call).status.message(), "");
  const pid_t child = fork();
  if (child == 0) {
    const bool is_answered = [&] {
      Engine its = Open(GetParam(), {.peer_timeout = kPatience}).value();
      return rpc::Client::Connect(its, {.shards = {echo.address}}).value().Invoke(call).text() ==
             request;
    }();
    _exit(is_answered ? 0 : 1);
  }
  int status = -1;
  while (waitpid(child, &status, WNOHANG) == 0) engine.RunFor(10ms);
  EXPECT_EQ(status, 0);
}

TEST_P(Guest, NoHandlerIsInstalledAndNoThreadTakesASignal) {
  Connect(NewSide(), NewSide());
  EXPECT_EQ(Handlers(), kHandlersAtStart);
#ifndef __SANITIZE_THREAD__  // It has a thread of its own.
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    const std::string status = Contents(task.path() / "status");
    const size_t field = status.find("SigBlk:");
    if (task.path().filename() == std::to_string(getpid()) || field == std::string::npos) continue;
    const uint64_t blocked = std::stoull(status.substr(field + 7), nullptr, 16);
    for (const int signal : {SIGINT, SIGTERM, SIGALRM, SIGCHLD, SIGUSR1}) {
      EXPECT_NE(blocked & uint64_t{1} << (signal - 1), 0U) << status.substr(0, status.find('\n'));
    }
  }
#endif
}

TEST_P(Guest, AnIdleDeviceSleepsAndAnArrivalWakesIt) {
  Side& near = NewSide();
  Side& far = NewSide();
  std::vector<Link> links(40);
  for (Link& link : links) link = Connect(near, far);
  Waits waits;
  Linger();
  if (GetParam().starts_with("efa") &&
      RunUntil([&] { return far.device->Arm(Now(), waits) > 0s; }) && waits.size() < 2) {
    GTEST_SKIP() << "this libfabric gives EFA no descriptor";
  }
  for (const Link& link : links) {
    ASSERT_TRUE(ComesToRest(far));
    far.polls = false;
    waits.clear();
    const Duration sleep = far.device->Arm(Now(), waits);
    Send(near, link.dialler, "wake up");
    ASSERT_TRUE(RunUntil([&] { return sleep == 0s || poll(waits.data(), waits.size(), 0) > 0; }));
    far.polls = true;
    ASSERT_TRUE(RunUntil([&] { return !far.messages.empty(); }));
    far.messages.clear();
    ASSERT_TRUE(ComesToRest(far));
    ExpectCarries(far, link.acceptor, near);
  }
}

// Leaves the process this many descriptors.
class Shortage {
 public:
  explicit Shortage(size_t left) {
    getrlimit(RLIMIT_NOFILE, &before_);
    const rlimit limit{.rlim_cur = static_cast<rlim_t>(DescriptorsNow().rbegin()->first) + 64,
                       .rlim_max = before_.rlim_max};
    setrlimit(RLIMIT_NOFILE, &limit);
    TakeTheRest();
    taken_.resize(taken_.size() - left);
  }
  Shortage(const Shortage&) = delete;
  Shortage& operator=(const Shortage&) = delete;
  ~Shortage() { setrlimit(RLIMIT_NOFILE, &before_); }

  void TakeTheRest() {
    while (Descriptor file{open("/dev/null", O_RDONLY | O_CLOEXEC)})
      taken_.push_back(std::move(file));
  }

 private:
  rlimit before_{};
  std::vector<Descriptor> taken_;
};

class NoDescriptors : public Guest {
 protected:
  void SetUp() override {
#ifdef __SANITIZE_ADDRESS__
    GTEST_SKIP() << "the sanitizer needs descriptors to check a pointer";
#endif
    if (!IsSoft()) GTEST_SKIP() << "a NIC's links need no descriptors";
  }
};

TEST_P(NoDescriptors, ALinkSaysSoAsItOpensOrElseComesUp) {
  for (size_t left = 0; left < 36; ++left) {
    // Both ends, being in one process, would count on the same one.
    if (left == 1 && GetParam() == "tcp") continue;
    SCOPED_TRACE(left);
    Side& near = NewSide();
    Side& far = NewSide();
    {
      Shortage shortage(left);
      const Result<OpenedLink> dialler = near.OpenTo(far);
      const Result<OpenedLink> acceptor = far.Open({.local_host = "127.0.0.1"});
      std::string problem = dialler.status().message() + acceptor.status().message();
      if (problem.empty()) {
        ASSERT_EQ(far.device->Connect(acceptor->id, dialler->address).message(), "");
        // libfabric cannot say so later, so its links set theirs aside.
        if (!IsOurs()) shortage.TakeTheRest();
        problem = near.device->Connect(dialler->id, acceptor->address).message();
      }
      if (problem.empty()) {
        ASSERT_TRUE(RunUntil([&] { return !near.up.empty() && !far.up.empty(); }));
        ExpectCarries(near, dialler->id, far);
      } else {
        EXPECT_LT(left, 35U);
        EXPECT_THAT(problem, HasSubstr("ulimit -n"));
      }
    }
    Connect(near, far);
    near.device = nullptr;
    far.device = nullptr;
    near.listener = nullptr;
    far.listener = nullptr;
  }
}

TEST_P(NoDescriptors, TheDeviceSleepsServesItsPeersAndTakesNewOnesLater) {
  Side& client = NewSide();
  Side& server = NewSide();
  const Link link = Connect(client, server);
  const Descriptor stranger(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  {
    const Shortage shortage(0);
    if (IsTcp() && !IsOurs()) {
      // The address ends with the data port's.
      const std::string& address = server.opened.at(link.acceptor).address;
      sockaddr_in port{};
      std::memcpy(&port, address.data() + address.size() - sizeof port, sizeof port);
      ASSERT_EQ(port.sin_addr.s_addr, htonl(INADDR_LOOPBACK));
      ASSERT_EQ(connect(stranger.get(), reinterpret_cast<sockaddr*>(&port), sizeof port), 0);
    }
    EXPECT_THAT(server.Open({.local_host = "127.0.0.1", .peer = 2}).status().message(),
                HasSubstr("Too many open files; raise the limit"));
    Linger();
    EXPECT_TRUE(ComesToRest(server));
    ExpectCarries(client, link.dialler, server);
  }
  Connect(NewSide(), server);
}

// Both ends of a veth pair, each of which knows the link by another index.
TEST_P(Guest, LinksRunOverLinkLocalAddresses) {
  if (!IsTcp()) GTEST_SKIP() << "only these run over IP";
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "with the sanitizer's thread, a process cannot enter a user namespace";
#endif
  constexpr int kNoNamespace = 77;
  const auto talk = [&, user = getuid()] {
    if (unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0) _exit(kNoNamespace);
    std::ofstream("/proc/self/uid_map") << "0 " + std::to_string(user) + " 1";
    const char* script = R"(PATH=$PATH:/usr/sbin:/sbin; ip link set lo up
      ip link add near type veth peer name far
      ip address add fe80::1/64 dev near nodad; ip link set near up
      ip address add fe80::2/64 dev far nodad; ip link set far up)";
    if (Process({"/bin/sh", "-ec", script}).Wait().status != 0) _exit(kNoNamespace);
    Side& near = NewSide();
    Side& far = NewSide();
    std::string address;
    if (IsOurs()) {
      const std::string bound = far.listener->Listen("[fe80::2%far]:0").value().value();
      address = "[fe80::2%near]" + bound.substr(bound.rfind(':'));
    }
    const OpenedLink dialler =
        near.Open({.dials = true, .local_host = "fe80::1%near", .remote_address = address}).value();
    const OpenedLink acceptor = far.Open({.local_host = "fe80::2%far"}).value();
    ASSERT_EQ(far.device->Connect(acceptor.id, dialler.address).message(), "");
    ASSERT_EQ(near.device->Connect(dialler.id, acceptor.address).message(), "");
    ASSERT_TRUE(RunUntil([&] { return !near.up.empty() && !far.up.empty(); }));
    ExpectCarries(near, dialler.id, far);
    ExpectCarries(far, acceptor.id, near);
    EXPECT_LT(far.device->IdleTime(acceptor.id), kPatience);
  };
  const int status = RunInAChild(talk);
  if (WIFEXITED(status) && WEXITSTATUS(status) == kNoNamespace) {
    GTEST_SKIP() << "this user may not make a network namespace with IPv6 on a veth pair";
  }
  EXPECT_EQ(status, 0);
}

INSTANTIATE_TEST_SUITE_P(Device, Guest, ::testing::ValuesIn(RealDevices()), ParameterName);
INSTANTIATE_TEST_SUITE_P(Device, NoDescriptors, ::testing::ValuesIn(RealDevices()), ParameterName);

}  // namespace
}  // namespace fenceline::test
