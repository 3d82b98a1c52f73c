#include <fmt/core.h>
#include <sys/mman.h>

#include <cstring>

#include "tests/support/rig.h"
#include "transport/token/text.h"

namespace fenceline::test {
namespace {

constexpr std::string_view kVector =
    "0102030405060708:01020304:01020304:0102:010203:1:0102030405060708090a0b0c0d0e0f10";

TEST(TokenText, TheCuObjectVectorIsReadAndWrittenExactly) {
  const token::Fields fields = token::Parse(kVector).value();
  EXPECT_EQ(fields.address, 0x0102030405060708U);
  EXPECT_EQ(fields.size, 0x01020304U);
  EXPECT_EQ(fields.rkey, 0x01020304U);
  EXPECT_EQ(fields.lid, 0x0102);
  EXPECT_EQ(fields.dct_number, 0x010203U);
  EXPECT_THAT(*fields.gid,
              ::testing::ElementsAre(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16));
  EXPECT_EQ(fields.window_size, fields.size);
  EXPECT_EQ(internal::FormatToken(fields), kVector);
}

TEST(TokenText, EitherCaseAndAWindowAreTaken) {
  const token::Fields fields =
      token::Parse("00000000000AB000:00001000:0000CAFE:0001:00ABCD:0:" + std::string(32, '0') +
                   ":00000000000aB010:0000000000000020")
          .value();
  EXPECT_EQ(fields.rkey, 0xcafeU);
  EXPECT_FALSE(fields.gid);
  EXPECT_EQ(fields.window_offset, 16U);
  EXPECT_EQ(fields.window_size, 32U);
}

TEST(TokenText, AnErrorNamesTheField) {
  const auto with = [](size_t at, char letter) {
    return std::string(kVector).replace(at, 1, 1, letter);
  };
  const std::string whole(kVector);
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "field 1 of the token, the address, is missing"},
      {with(0, '-'), "the address"},
      {with(17, 'g'), "field 2 of the token, the size"},
      {with(26, ' '), "the rkey"},
      {with(36, 'x'), "the LID"},
      {with(40, '\n'), "the DCT number, is '\\x0a10203'"},
      {with(47, '2'), "the GID flag, must be 0 or 1"},
      {whole.substr(0, 80), "field 7 of the token, the GID,"},
      {whole.substr(0, 48), "the GID, is missing"},
      {whole + ":0102030405060707:0000000000000001", "the window's address, lies outside"},
      {whole + ":0102030405060709:0000000001020304", "the window's size, goes past"},
      {whole + ":0102030405060708", "the window's size, is missing"},
      {whole + ":0102030405060708:0000000000000001:0", "must be the last"},
      {"ffffffffffffffff" + whole.substr(16), "past the end of memory"},
      {"0000000000000000:00000010:fl1:0000000000000001:0000000000000001:313", "the peer's address"},
      {std::string(100'000, '0'), "none has more than"}};
  for (const auto& [text, message] : cases) {
    EXPECT_THAT(token::Parse(text).status().message(), HasSubstr(message));
  }
}

class Tokens : public ::testing::TestWithParam<std::string> {
 protected:
  struct Asked {
    int failures = 0;
    int answers = 0;
    Status status;
  };

  static std::string_view TextOf(const token::Buffer& buffer) {
    return Bytes(buffer.bytes()).text();
  }

  static token::Buffer Holding(token::Agent& agent, std::string_view text) {
    token::Buffer buffer = agent.Allocate(text.size()).value();
    std::memcpy(buffer.bytes().data(), text.data(), text.size());
    return buffer;
  }

  std::shared_ptr<Asked> Ask(const token::Request& request) {
    auto asked = std::make_shared<Asked>();
    const Status status = server.Submit(
        request,
        [asked](const Status& result) {
          EXPECT_EQ(++asked->answers, 1);
          EXPECT_EQ(asked->failures, result.ok() ? 0 : 1);
          asked->status = result;
        },
        [asked](const Status& /*result*/) { ++asked->failures; });
    if (!status.ok()) *asked = {.answers = 1, .status = status};
    return asked;
  }

  Status Await(const std::shared_ptr<Asked>& asked) {
    EXPECT_TRUE(rig.RunUntil([&] { return asked->answers > 0; }));
    return asked->status;
  }

  Status Move(token::Op op, std::string_view text, const token::Buffer& local,
              uint64_t remote = 0) {
    return Await(Ask({.op = op,
                      .token = text,
                      .memory = &local.memory(),
                      .remote = remote,
                      .bytes = local.bytes().size(),
                      .timeout = kPatience / 2}));
  }

  void Revoke(token::Token& lent) {
    bool safe = false;
    ASSERT_TRUE(lent.Revoke([&] { safe = true; }).ok());
    ASSERT_TRUE(rig.RunUntil([&] { return safe; }));
  }

  bool on_dc() const { return GetParam().starts_with("dc") || GetParam() == "sim:dc"; }

  const std::string secret = "a secret that no token may reveal";
  Rig rig{GetParam()};
  Engine& client_engine = rig.Start("client", {.secret = secret});
  Engine& server_engine = rig.Start("server", {.secret = secret});
  token::Agent client = token::Agent::Start(client_engine).value();
  token::Agent server = token::Agent::Start(server_engine).value();
};

TEST_P(Tokens, AServerReadsAndWritesGivenOnlyTheText) {
  for (const size_t size : {1, 4097, 3'000'000}) {
    const token::Buffer theirs = Holding(client, Pattern(size, 1));
    token::Token lent = client.Issue(theirs.memory(), token::Access::kReadWrite).value();
    const token::Buffer read = server.Allocate(size).value();
    EXPECT_EQ(Move(token::Op::kRead, lent.text(), read).message(), "");
    EXPECT_TRUE(TextOf(read) == Pattern(size, 1));
    EXPECT_EQ(Move(token::Op::kWrite, lent.text(), Holding(server, Pattern(size, 2))).message(),
              "");
    Revoke(lent);
    EXPECT_TRUE(TextOf(theirs) == Pattern(size, 2));
  }
  // The second request finds the first one's link. On dc there is no control plane at all.
  EXPECT_EQ(server_engine.counters().at("peers_connected"), on_dc() ? 0U : 1U);
  if (on_dc()) {
    EXPECT_EQ(client_engine.counters().at("operations_posted"), 0U);
  }
}

TEST_P(Tokens, TheTextHasItsDevicesForm) {
  const token::Buffer buffer = client.Allocate(0x1234).value();
  const token::Token lent = client.Issue(buffer.memory(), token::Access::kWrite).value();
  const token::Fields fields = token::Parse(lent.text()).value();
  EXPECT_EQ(fields.size, 0x1234U);
  EXPECT_THAT(
      lent.text(),
      ::testing::MatchesRegex(
          on_dc() ? "[0-9a-f]{16}:00001234:[0-9a-f]{8}:[0-9a-f]{4}:[0-9a-f]{6}:1:[0-9a-f]{32}"
                  : "0{16}:00001234:fl1:[0-9a-f]{16}:[0-9a-f]{16}:[0-9a-f]+"));
  EXPECT_EQ(fields.address != 0, on_dc());
  EXPECT_THAT(fields.peer, ::testing::Not(HasSubstr(secret)));
  const std::string other =
      on_dc() ? "0000000000000000:00000010:fl1:0000000000000001:0000000000000001:31"
              : std::string(kVector);
  EXPECT_EQ(Move(token::Op::kWrite, other, Holding(server, "x")).code(), Code::kUnsupported);
}

TEST_P(Tokens, APartAndAWindowBoundEveryRequest) {
  const token::Buffer theirs = Holding(client, "................");
  token::Token lent = client.Issue(theirs.memory(), token::Access::kWrite, 4, 8).value();
  const uint64_t address = token::Parse(lent.text())->address;
  const std::string window = lent.text() + fmt::format(":{:016X}:{:016x}", address + 5, 3);
  EXPECT_EQ(Move(token::Op::kWrite, lent.text(), Holding(server, "ab"), 1).message(), "");
  EXPECT_EQ(Move(token::Op::kWrite, window, Holding(server, "yz"), 1).message(), "");
  EXPECT_THAT(Move(token::Op::kWrite, window, Holding(server, "long")).message(),
              HasSubstr("past the token's 3 bytes"));
  EXPECT_EQ(Move(token::Op::kWrite, lent.text(), Holding(server, "x"), UINT64_MAX).code(),
            Code::kInvalidArgument);
  // Whoever changes the size gets no further.
  const std::string grown = std::string(lent.text()).replace(17, 8, "0000000c");
  EXPECT_FALSE(Move(token::Op::kWrite, grown, Holding(server, "0123456789ab")).ok());
  EXPECT_FALSE(Move(token::Op::kRead, lent.text(), Holding(server, "x")).ok());
  Revoke(lent);
  EXPECT_EQ(TextOf(theirs), ".....ab...yz....");
  EXPECT_EQ(client.Issue(theirs.memory(), token::Access::kRead, 9, 8).status().code(),
            Code::kInvalidArgument);
}

TEST_P(Tokens, ATokenNamesWhereTheEngineListensByThen) {
  const token::Buffer theirs = client.Allocate(1).value();
  token::Token early = client.Issue(theirs.memory(), token::Access::kWrite).value();
  const std::string address = client_engine.Listen("127.0.0.2:0").value();
  token::Token late = client.Issue(theirs.memory(), token::Access::kWrite).value();
  EXPECT_EQ(token::Parse(late.text())->peer, on_dc() ? "" : address);
  for (token::Token* lent : {&early, &late}) {
    EXPECT_EQ(Move(token::Op::kWrite, lent->text(), Holding(server, "x")).message(), "");
    EXPECT_EQ(lent->Revoke({}).code(), Code::kInvalidArgument);
    Revoke(*lent);
  }
}

TEST(TokenAddress, LoopbackGivesWayToAnAddressThatOtherMachinesCanDial) {
  Rig rig("sim:rc");
  Engine& engine = rig.Start("client", {.allow_unauthenticated = true});
  token::Agent agent = token::Agent::Start(engine).value();
  const token::Buffer buffer = agent.Allocate(1).value();
  const auto named = [&] {
    const Result<token::Token> lent = agent.Issue(buffer.memory(), token::Access::kRead, 0, 0);
    return lent.ok() ? token::Parse(lent->text())->peer : lent.status().message();
  };
  for (const auto& [address, expected] : {std::pair("127.0.0.1:1", "127.0.0.1:1"),
                                          {"0.0.0.0:2", "set AgentOptions::address"},
                                          {"192.0.2.1:3", "192.0.2.1:3"},
                                          {"192.0.2.2:4", "192.0.2.1:3"}}) {
    ASSERT_EQ(engine.Listen(address).status().message(), "");
    EXPECT_THAT(named(), HasSubstr(expected));
  }
}

TEST_P(Tokens, AnEmptyObjectNeedsNoMemory) {
  const token::Buffer theirs = client.Allocate(1).value();
  token::Token lent = client.Issue(theirs.memory(), token::Access::kRead, 0, 0).value();
  EXPECT_EQ(token::Parse(lent.text())->size, 0U);
  EXPECT_EQ(Await(Ask({.op = token::Op::kRead, .token = lent.text()})).message(), "");
  EXPECT_EQ(server.Run({.token = lent.text()}).message(), "");
  EXPECT_EQ(Move(token::Op::kRead, lent.text(), Holding(server, "x")).code(),
            Code::kInvalidArgument);
  Revoke(lent);
}

TEST_P(Tokens, ARevokedTokenNeverReachesTheNextRequestsData) {
  const token::Buffer theirs = client.Allocate(8 << 20).value();
  const token::Buffer late = Holding(server, Pattern(8 << 20, 3));
  token::Token first = client.Issue(theirs.memory(), token::Access::kWrite).value();
  const std::string text = first.text();
  const auto slow = Ask({.token = text, .memory = &late.memory(), .bytes = late.bytes().size()});
  ASSERT_TRUE(rig.RunUntil([&] { return theirs.bytes()[0] != std::byte{0} || slow->answers > 0; }));
  rig.Pause(server_engine);
  Revoke(first);
  std::ranges::fill(theirs.bytes(), std::byte{0});
  token::Token second = client.Issue(theirs.memory(), token::Access::kWrite).value();
  rig.Resume(server_engine);
  (void)Await(slow);
  EXPECT_EQ(Move(token::Op::kWrite, text, late).code(), Code::kStale);
  EXPECT_EQ(TextOf(theirs).find_first_not_of('\0'), std::string_view::npos);
  EXPECT_EQ(Move(token::Op::kWrite, second.text(), Holding(server, "next")).message(), "");
  EXPECT_EQ(second.Revoke([] {}).message(), "");
  EXPECT_EQ(second.Revoke([] {}).code(), Code::kInvalidArgument);
  rig.RunFor(50ms);
}

TEST_P(Tokens, ARequestToAClientThatIsGoneIsAnsweredByItsDeadline) {
  token::Buffer theirs = client.Allocate(4096).value();
  const token::Token lent = client.Issue(theirs.memory(), token::Access::kWrite).value();
  client_engine.Close();
  const token::Buffer ours = Holding(server, "x");
  const auto asked =
      Ask({.token = lent.text(), .memory = &ours.memory(), .bytes = 1, .timeout = 50ms});
  bool checked = false;
  server_engine.After(50ms, [&] { checked = asked->failures == 1; });
  EXPECT_EQ(Await(asked).code(), Code::kTimeout);
  EXPECT_TRUE(rig.RunUntil([&] { return checked; }));
  EXPECT_EQ(client.Issue(theirs.memory(), token::Access::kRead).status().code(), Code::kClosed);
}

TEST_P(Tokens, DestroyingAnAgentAnswersItsWork) {
  const token::Buffer theirs = client.Allocate(1 << 20).value();
  token::Token lent = client.Issue(theirs.memory(), token::Access::kWrite).value();
  const token::Buffer ours = server.Allocate(1 << 20).value();
  const auto asked = Ask({.token = lent.text(), .memory = &ours.memory(), .bytes = 1 << 20});
  server = {};
  EXPECT_EQ(asked->status.code(), Code::kCancelled);
  int safe = 0;
  ASSERT_TRUE(lent.Revoke([&] { ++safe; }).ok());
  EXPECT_THAT(token::Agent::Start(client_engine).status().message(),
              HasSubstr("has a token agent already"));
  client = {};
  EXPECT_EQ(safe, 1);
}

TEST_P(Tokens, ReadOnlyMemoryIsReadAndItsOldTokenStaysDead) {
  void* page = mmap(nullptr, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Memory memory = client_engine.Register(page, 4096, {.read_only = true}).value();
  EXPECT_EQ(client.Issue(memory, token::Access::kWrite).status().code(), Code::kInvalidArgument);
  token::Token first = client.Issue(memory, token::Access::kRead).value();
  Revoke(first);
  token::Token second = client.Issue(memory, token::Access::kRead).value();
  const token::Buffer ours = Holding(server, "x");
  EXPECT_EQ(Move(token::Op::kRead, first.text(), ours).code(), Code::kStale);
  EXPECT_EQ(Move(token::Op::kRead, second.text(), ours).message(), "");
  EXPECT_EQ(ours.bytes()[0], std::byte{0});
  Revoke(second);
  memory = {};
  munmap(page, 4096);
}

TEST_P(Tokens, FourGiBIsRefused) {
  EXPECT_THAT(client.Allocate(size_t{1} << 32).status().message(), HasSubstr("4 GiB - 1"));
}

INSTANTIATE_TEST_SUITE_P(Device, Tokens, ::testing::ValuesIn(AllDevices()), ParameterName);

}  // namespace
}  // namespace fenceline::test
