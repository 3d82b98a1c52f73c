// The TCP control port: addresses, the secret, and connections that are not peers.
#include <netinet/in.h>
#include <sys/socket.h>

#include "tests/support/rig.h"
#include "transport/base/descriptor.h"
#include "transport/control/address.h"
#include "transport/control/authenticator.h"
#include "transport/core/frames.h"
#include "transport/runtime/entry.h"

namespace fenceline::test {
namespace {

using namespace internal;

// A raw connection to the test's own server.
class Raw {
 public:
  explicit Raw(const std::string& address) : socket_(socket(AF_INET, SOCK_STREAM, 0)) {
    const SocketAddress to =
        Resolve(ParseAddress(address).value(), Lookup::kNumericOnly).value().front();
    EXPECT_EQ(connect(socket_.get(), to.get(), to.size), 0);
  }

  void Send(std::string_view bytes) const {
    send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  }

  void SendFrame(const Frame& frame) const {
    std::string bytes;
    EncodeFrame(frame, bytes);
    Send(Encode(bytes));
  }

  // Reads what has come, and returns whether the server has hung up.
  bool Ended() {
    std::array<char, 4096> buffer{};
    ssize_t count = 0;
    while ((count = recv(socket_.get(), buffer.data(), buffer.size(), MSG_DONTWAIT)) > 0) {
      in.append(buffer.data(), count);
    }
    return count == 0 || errno != EAGAIN;
  }

  void Authenticate(Rig& rig) {
    const Secret none = Secret::From("").value();
    std::string out;
    Authenticator authenticator(none, true, out);
    ASSERT_TRUE(rig.RunUntil([&] {
      EXPECT_FALSE(Ended());
      EXPECT_TRUE(authenticator.Advance(in, out).ok());
      Send(std::exchange(out, {}));
      return authenticator.done();
    }));
  }

  std::string in;

 private:
  Descriptor socket_;
};

class ControlPort : public ::testing::Test {
 protected:
  bool Works(rpc::Client& caller) {
    return Finish(rig, Track(caller, {.request = "ping", .timeout = kPatience})).data == "ping";
  }

  // The peer that was there before is unharmed, and a new one gets in.
  void TearDown() override {
    EXPECT_TRUE(Works(client));
    EXPECT_EQ(engine.counters().at("lanes_broken") + engine.counters().at("peers_lost"), 0U);
    rpc::Client newcomer = ReadyClient(rig, rig.Start("newcomer"), {.shards = {echo.address}});
    EXPECT_TRUE(Works(newcomer));
  }

  Rig rig{"tcp"};
  EchoServer echo{rig.Start("server")};
  Engine& engine = rig.Start("client");
  rpc::Client client = ReadyClient(rig, engine, {.shards = {echo.address}});
};

TEST_F(ControlPort, GarbageIsTurnedAway) {
  for (const std::string& garbage : {std::string("GET / HTTP/1.1\r\n\r\n"), Pattern(1, 1),
                                     Pattern(50'000, 2), "FENCELN1" + Pattern(500, 3)}) {
    Raw raw(echo.address);
    raw.Send(garbage);
    EXPECT_TRUE(rig.RunUntil([&] { return raw.Ended(); }));
  }
  EXPECT_EQ(echo.engine.counters().at("peers_connected"), 1U);
}

TEST_F(ControlPort, OversizeAndMalformedFramesEndTheirConnection) {
  std::string hello;
  EncodeFrame({.type = FrameType::kHello, .deployment = "default"}, hello);
  for (const std::string& bytes :
       {Encode(uint32_t{0xffffffff}), Encode(uint32_t{65537}), Encode(std::string("x")),
        Encode(hello.substr(0, hello.size() - 1)), Encode(hello + "x"),
        Encode(Encode(kProtocolVersion) + Pattern(200, 4))}) {
    Raw raw(echo.address);
    raw.Authenticate(rig);
    raw.Send(bytes);
    EXPECT_TRUE(rig.RunUntil([&] { return raw.Ended(); }, 2s));
  }
}

TEST_F(ControlPort, SilentAndTruncatedConnectionsTimeOut) {
  Raw silent(echo.address);
  Raw half_open(echo.address);
  half_open.Send("FENCE");
  Raw truncated(echo.address);
  truncated.Authenticate(rig);
  truncated.Send(Encode(uint32_t{100}) + "only the start");
  EXPECT_TRUE(Works(client));
  EXPECT_TRUE(
      rig.RunUntil([&] { return silent.Ended() && half_open.Ended() && truncated.Ended(); }));
}

TEST_F(ControlPort, ALinkWithNoTokenFromAHandshakeGetsNothing) {
  for (const size_t size : {kLinkTokenBytes, kLinkTokenBytes + 500}) {
    Raw raw(echo.address);
    raw.Send(std::string(kLinkOpening) + Pattern(size, 1));
    EXPECT_TRUE(rig.RunUntil([&] { return raw.Ended(); }, 2s));
    EXPECT_EQ(raw.in, "");
  }
}

// Across a real network, a link can give its token only in a later poll than the one that dialled.
TEST_F(ControlPort, ASilentConnectionIsKeptWhileAPeerOnItsMachineIsBusy) {
  std::optional<Raw> busy(echo.address);
  busy->Authenticate(rig);
  Raw silent(echo.address);
  for (int beat = 0; beat < 8; ++beat) {
    busy->Send(Encode(std::string_view()));
    rig.RunFor(500ms);
  }
  EXPECT_FALSE(silent.Ended());
  busy.reset();
  EXPECT_TRUE(rig.RunUntil([&] { return silent.Ended(); }));
}

TEST_F(ControlPort, AFloodOfSilentConnectionsKeepsNobodyOut) {
  std::deque<Raw> flood;
  for (int i = 0; i < 400; ++i) {
    flood.emplace_back(echo.address);
    echo.engine.Poll();
  }
  rpc::Client newcomer = ReadyClient(rig, rig.Start("newcomer"), {.shards = {echo.address}});
  EXPECT_TRUE(Works(newcomer));
  EXPECT_TRUE(flood.front().Ended());
}

TEST_F(ControlPort, APeerWithNonsenseInItsLaneFramesHarmsOnlyItself) {
  Raw raw(echo.address);
  raw.Authenticate(rig);
  const std::string provider = Access::loop(engine)->core().limits().provider;
  Frame frame{.type = FrameType::kHello,
              .from = Incarnation{7},
              .epoch = Epoch{1},
              .deployment = "default",
              .provider = provider};
  raw.SendFrame(frame);
  ASSERT_TRUE(rig.RunUntil([&] { return echo.engine.counters().at("peers_connected") == 2; }));
  frame.to = Access::loop(echo.engine)->core().incarnation();
  frame.service = "rpc";
  frame.max_send_bytes = 4096;
  // These generations are also those of the real client's lanes.
  for (uint64_t lane = 0; lane < 4; ++lane) {
    const std::string terms = Pattern(lane * 12, lane);
    frame.lane = Generation{lane};
    frame.terms = frame.link_address = terms;
    for (const FrameType type : {FrameType::kLaneOpen, FrameType::kLaneReady, FrameType::kLaneClose,
                                 FrameType::kLaneCloseAck}) {
      frame.type = type;
      raw.SendFrame(frame);
    }
  }
  EXPECT_TRUE(
      rig.RunUntil([&] { return raw.Ended() || raw.in.find("slot RPC") != std::string::npos; }));
}

class Addresses : public ::testing::TestWithParam<std::string> {
 protected:
  bool Reaches(const std::string& address, const EngineOptions& options = {}) {
    rpc::Client client = ReadyClient(rig, rig.Start("client", options), {.shards = {address}});
    const std::string request = Pattern(50'000, 1);
    return Finish(rig, Track(client, {.request = request, .timeout = kPatience})).data == request;
  }

  Rig rig{GetParam()};
};

TEST_P(Addresses, Ipv6AndIpv4OnOneEngine) {
  const EchoServer echo(rig.Start("server"));
  const Result<std::string> v6 = echo.engine.Listen("[::1]:0");
  if (!v6.ok()) GTEST_SKIP() << "this machine has no IPv6 loopback: " << v6.status().message();
  EXPECT_TRUE(Reaches(*v6));
  EXPECT_TRUE(Reaches(echo.address));
}

TEST_P(Addresses, HostNamesAndASecret) {
  const EngineOptions options{.secret = "a secret of some length"};
  const EchoServer echo(rig.Start("server", options), "localhost:0");
  EXPECT_TRUE(Reaches("localhost" + echo.address.substr(echo.address.rfind(':')), options));
}

INSTANTIATE_TEST_SUITE_P(Device, Addresses, ::testing::ValuesIn(RealDevices()), ParameterName);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Addresses);

TEST(Listen, BeyondLoopbackNeedsASecret) {
  Rig rig("tcp");
  Engine& engine = rig.Start("server");
  for (const char* address : {"0.0.0.0:0", "[::]:0"}) {
    EXPECT_THAT(engine.Listen(address).status().message(), HasSubstr("Set a secret"));
  }
  EXPECT_THAT(Open("tcp", {.secret = "short"}).status().message(), HasSubstr("at least 16"));
  EXPECT_THAT(engine.Listen(engine.Listen("127.0.0.1:0").value()).status().message(),
              HasSubstr("another port"));
}

TEST(Listen, AMissingSecretOrAnotherDeviceIsNamed) {
  Rig rig("tcp");
  const EchoServer guarded(rig.Start("server", {.secret = "a secret of some length"}));
  const EchoServer open(rig.Start("server"));
  const Runner first(guarded.engine);
  const Runner second(open.engine);
  const auto refusal = [](const char* device, const std::string& address) {
    Engine engine = Open(device, {.log_level = LogLevel::kOff}).value();
    return rpc::Client::Connect(engine, {.shards = {address}})
        .value()
        .WaitUntilReady(kPatience)
        .message();
  };
  EXPECT_THAT(refusal("tcp", guarded.address),
              HasSubstr("the server has a secret and the client has none"));
  EXPECT_THAT(refusal("shm", open.address), HasSubstr("device provider differs"));
}

}  // namespace
}  // namespace fenceline::test
