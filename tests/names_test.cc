// Names and addresses, on real sockets. The resolver is this file's own, so nothing leaves
// loopback.
#include <dlfcn.h>
#include <netdb.h>
#include <netinet/in.h>

#include <future>
#include <thread>

#include "tests/support/rig.h"
#include "transport/base/text.h"
#include "transport/control/address.h"

namespace {

std::shared_future<void>& SlowAnswer() {
  static std::shared_future<void> answer;
  return answer;
}
std::atomic<int> slow_questions = 0;

}  // namespace

// "127.0.0.2+127.0.0.1.test" has those addresses, in that order. "slow.test" waits for the test.
// NOLINTNEXTLINE(readability-*): it replaces the C library's.
extern "C" int getaddrinfo(const char* host, const char* port, const addrinfo* hints,
                           addrinfo** found) {
  static const auto real =
      reinterpret_cast<decltype(&getaddrinfo)>(dlsym(RTLD_NEXT, "getaddrinfo"));
  if (host == nullptr || hints == nullptr || (hints->ai_flags & AI_NUMERICHOST) != 0) {
    return real(host, port, hints, found);
  }
  addrinfo numeric = *hints;
  numeric.ai_flags = (numeric.ai_flags | AI_NUMERICHOST) & ~AI_IDN;
  std::string_view name = host;
  if (name == "slow.test") {
    ++slow_questions;
    std::shared_future<void>(SlowAnswer()).wait();
    name = "127.0.0.1";
  }
  if (name == "bücher.test" && (hints->ai_flags & AI_IDN) != 0) name = "127.0.0.1";
  if (name.ends_with(".test")) name.remove_suffix(5);
  for (const std::string_view part : fenceline::internal::Split(name, '+')) {
    if (const int error = real(std::string(part).c_str(), port, &numeric, found)) return error;
    while (*found != nullptr) found = &(*found)->ai_next;
  }
  return 0;
}

namespace fenceline::test {
namespace {

using internal::Descriptor;
using internal::ParseAddress;

std::string PortOf(const std::string& address) { return address.substr(address.rfind(':')); }

// It takes `backlog` connections and says nothing. Further ones get no answer at all.
struct Mute {
  Mute(const std::string& at, bool is_full) {
    auto bound =
        internal::Resolve(ParseAddress(at).value(), internal::Lookup::kNumericOnly).value()[0];
    listener = internal::NewSocket(bound);
    EXPECT_EQ(bind(listener.get(), bound.get(), bound.size), 0);
    EXPECT_EQ(listen(listener.get(), is_full ? 0 : 16), 0);
    getsockname(listener.get(), bound.get(), &bound.size);
    address = bound.ToString();
    filler = Descriptor(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    EXPECT_EQ(connect(filler.get(), bound.get(), bound.size), 0);
  }

  Descriptor listener;
  Descriptor filler;
  std::string address;
};

class HostNames : public ::testing::Test {
 protected:
  Status Call(const std::string& address, Duration timeout = kPatience) {
    Result<rpc::Client> client = rpc::Client::Connect(engine, {.shards = {address}});
    return client.ok() ? Finish(rig, Track(*client, {.timeout = timeout})).status : client.status();
  }

  Rig rig{"tcp"};
  Engine& engine = rig.Start("client");
  EchoServer server{rig.Start("server")};
  const std::string port = PortOf(server.address);
};

TEST_F(HostNames, EveryFormThatCurlOrSshTakesReachesTheServer) {
  for (const char* host :
       {"localhost", "LOCALHOST.", "shard-1.localhost", "127.1", "0x7f.0.0.1", "0177.0.0.1",
        "2130706433", "0.0.0.0", "[127.0.0.1]", "[::ffff:127.0.0.1]", "[::FFFF:7f00:1]",
        "bücher.test", "127.0.0.3+127.0.0.2+127.0.0.1.test"}) {
    const Status status = Call(host + port);
    EXPECT_TRUE(status.ok()) << host << ": " << status.message();
  }
}

TEST(Addresses, AZoneMayBeEscapedAndAPortMayBeNamed) {
  for (const char* text : {"[fe80::1%lo]:22", "[fe80::1%25lo]:022"}) {
    EXPECT_EQ(ParseAddress(text).value().host, "fe80::1%lo");
    EXPECT_EQ(ParseAddress(text).value().port, 22);
  }
  EXPECT_EQ(ParseAddress("[fe80::1%25]:22").value().host, "fe80::1%25");
  EXPECT_THAT(ParseAddress("host:no-such-service").status().message(), HasSubstr("service's name"));
  EXPECT_THAT(ParseAddress("tcp://host:1").status().message(), HasSubstr("is a URL"));
  EXPECT_THAT(ParseAddress("[::1:22").status().message(), HasSubstr("bracket is not closed"));
  if (access("/etc/services", R_OK) != 0) GTEST_SKIP() << "this machine has no /etc/services";
  EXPECT_EQ(ParseAddress("host:ssh").value().port, 22);
}

TEST_F(HostNames, AnAddressThatNeverAnswersDoesNotHideTheNext) {
  const Mute black_hole("127.0.0.2" + port, true);
  const Status status = Call("127.0.0.2+127.0.0.1.test" + port);
  EXPECT_TRUE(status.ok()) << status.message();
}

TEST_F(HostNames, AResolverThatIsSlowHoldsUpNothingElse) {
  std::promise<void> answer;
  SlowAnswer() = answer.get_future();
  slow_questions = 0;
  rpc::Client by_name = rpc::Client::Connect(engine, {.shards = {"slow.test" + port}}).value();
  const auto waiting = Track(by_name, {.timeout = kPatience});
  auto listening = std::async(std::launch::async, [&] { return engine.Listen("slow.test:0"); });
  ASSERT_TRUE(rig.RunUntil([&] { return slow_questions == 2; }));
  EXPECT_TRUE(Call(server.address).ok());
  EXPECT_THAT(engine.peer("slow.test" + port).detail, HasSubstr("look-up of 'slow.test'"));
  answer.set_value();
  EXPECT_THAT(listening.get().value(), ::testing::StartsWith("127.0.0.1:"));
  EXPECT_TRUE(Finish(rig, waiting).status.ok());
}

TEST(DialErrors, EachSaysWhatWasSeenAtWhichStep) {
  const Mute black_hole("127.0.0.1:0", true);
  const Mute stopped("127.0.0.1:0", false);
  const std::string closed = Mute("127.0.0.1:0", false).address;
  Engine engine =
      Open("tcp", {.peer_timeout = 300ms, .log_level = LogLevel::kOff, .fail_fast = true}).value();
  for (const auto& [address, seen] :
       {std::pair<std::string, const char*>("nobody.test:1", "cannot look up 'nobody.test'"),
        {closed, "nothing listens there"},
        {black_hole.address, "has had no answer; check the address, the route and the firewalls"},
        {stopped.address, "has taken the connection, and has said nothing"}}) {
    rpc::Client client = rpc::Client::Connect(engine, {.shards = {address}}).value();
    const Status status = client.Invoke({.timeout = kPatience}).status;
    EXPECT_EQ(status.code(), Code::kUnavailable);
    EXPECT_THAT(status.message(), HasSubstr(seen));
    EXPECT_EQ(engine.peer(address).state, PeerStatus::State::kDown);
  }
}

}  // namespace
}  // namespace fenceline::test
