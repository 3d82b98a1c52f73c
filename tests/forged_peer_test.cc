// What the tcp and shm devices do with a peer that has passed the handshake, and then lies.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "soft/shm/rendezvous.h"
#include "tests/support/bare.h"
#include "tests/support/forged_peer.h"
#include "transport/base/wire.h"

namespace fenceline::test {
namespace {

using BlockKind = Block::Kind;

class Forged : public ::testing::TestWithParam<std::string> {};

TEST_P(Forged, WhatIsValidIsTaken) {
  ForgedPeer peer(GetParam());
  peer.Post(Opcode::kRead, 3);
  peer.Post(Opcode::kWrite, 3);
  peer.Send(peer.Frame(
      {{.kind = BlockKind::kSend, .bytes = 2},
       {.kind = BlockKind::kWrite, .bytes = 4, .key = peer.writable().key, .offset = 996},
       {.kind = BlockKind::kReply, .bytes = 3}},
      "hilastabc"));
  peer.SayPlaced(1);
  peer.Poll();
  EXPECT_FALSE(peer.failure());
  EXPECT_THAT(peer.messages(), ::testing::ElementsAre("hi"));
  EXPECT_TRUE(peer.written().ends_with("last"));
  EXPECT_EQ(peer.succeeded(), 2U);
  EXPECT_THAT(peer.Finish(), ::testing::IsEmpty());
}

TEST_P(Forged, EachLieBreaksTheLinkAndPlacesNothing) {
  const ForgedPeer sample(GetParam());
  const uint64_t writable = sample.writable().key;
  const uint64_t readable = sample.readable().key;
  const std::vector<std::vector<Block>> lies{
      {{.kind = BlockKind{0}}},
      {{.kind = BlockKind{9}}},
      {{.kind = BlockKind::kSend, .bytes = kCopiedSendBytes + 1}},
      {{.kind = BlockKind::kWrite, .bytes = 8, .key = readable}},
      {{.kind = BlockKind::kWrite, .bytes = 8, .key = writable + (uint64_t{2} << 32)}},
      {{.kind = BlockKind::kWrite, .bytes = 8, .key = writable, .offset = 993}},
      {{.kind = BlockKind::kWrite, .bytes = 8, .key = writable, .offset = UINT64_MAX - 3}},
      {{.kind = BlockKind::kWrite, .bytes = 8, .key = writable, .rest = UINT32_MAX - 3}},
      {{.kind = BlockKind::kRead, .key = writable, .rest = 8}},
      {{.kind = BlockKind::kRead, .key = readable, .rest = 1001}},
      {{.kind = BlockKind::kRead, .bytes = 8, .key = readable}},
      {{.kind = BlockKind::kReply, .bytes = 17}},
      {{.kind = BlockKind::kReply, .bytes = 8}},
      std::vector<Block>(129, {.kind = BlockKind::kSend}),
  };
  for (const std::vector<Block>& lie : lies) {
    SCOPED_TRACE(&lie - lies.data());
    ForgedPeer peer(GetParam());
    peer.Post(Opcode::kRead, 16);
    peer.Send(peer.Frame(lie, std::string(lie.front().bytes, 'x')));
    peer.Poll();
    EXPECT_TRUE(peer.failure());
    EXPECT_TRUE(IsZero(peer.written()) && peer.messages().empty() && peer.succeeded() == 0);
    EXPECT_THAT(peer.Finish(), ::testing::IsEmpty());
  }
}

TEST_P(Forged, AWriteThatWasNeverMadeCannotBeAcknowledged) {
  ForgedPeer peer(GetParam());
  peer.Post(Opcode::kWrite, 16);
  peer.SayPlaced(2);
  peer.Poll();
  EXPECT_TRUE(peer.failure());
  EXPECT_EQ(peer.succeeded(), 0U);
}

TEST_P(Forged, APeerThatAsksAndNeverReadsCannotQueueAnswersWithoutLimit) {
  ForgedPeer peer(GetParam());
  const std::vector<Block> reads(
      128, {.kind = BlockKind::kRead, .key = peer.readable().key, .rest = ForgedPeer::kGrantBytes});
  for (size_t asked = 0; asked < 2 * kCopiedQueueDepth && !peer.failure(); asked += reads.size()) {
    peer.Send(peer.Frame(reads, {}));
    peer.Poll();
  }
  EXPECT_TRUE(peer.failure());
  EXPECT_THAT(peer.Finish(), ::testing::IsEmpty());
}

TEST_P(Forged, WhatCameBeforeTheEndStillCounts) {
  ForgedPeer peer(GetParam());
  peer.Post(Opcode::kWrite, 16);
  peer.Poll();
  peer.Consume(0);
  peer.Send(peer.Frame({{.kind = BlockKind::kSend, .bytes = 3}}, "bye"));
  peer.SayPlaced(1);
  peer.HangUp();
  while (!peer.failure()) peer.Poll();
  EXPECT_THAT(peer.messages(), ::testing::ElementsAre("bye"));
  EXPECT_EQ(peer.succeeded(), 1U);
}

// ci/fuzz plays the same scripts, guided by coverage.
TEST_P(Forged, RandomScriptsHarmOnlyTheirLink) {
  for (uint64_t seed = Seed(); seed < Seed() + 500; ++seed) {
    EXPECT_THAT(PlayForgedPeer(GetParam(), Pattern(200, seed)), ::testing::IsEmpty()) << seed;
  }
}

INSTANTIATE_TEST_SUITE_P(Own, Forged, ::testing::Values("tcp", "shm"), ParameterName);

TEST(ForgedStream, AFrameMayComeByteByByte) {
  ForgedPeer peer("tcp");
  const std::string frame =
      peer.Frame({{.kind = BlockKind::kWrite, .bytes = 2, .key = peer.writable().key},
                  {.kind = BlockKind::kSend, .bytes = 5},
                  {.kind = BlockKind::kSend, .bytes = 0}},
                 "okhello");
  for (const char byte : frame + frame) {
    peer.Send({&byte, 1});
    peer.Poll();
  }
  EXPECT_TRUE(peer.written().starts_with("ok"));
  EXPECT_THAT(peer.messages(), ::testing::ElementsAre("hello", "", "hello", ""));
}

TEST(ForgedStream, AReadMayBeAnsweredWhileItsFrameIsStillLeaving) {
  ForgedPeer peer("tcp");
  int room = 0;
  socklen_t size = sizeof room;
  const Descriptor like_ours(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  ASSERT_EQ(getsockopt(like_ours.get(), SOL_SOCKET, SO_SNDBUF, &room, &size), 0);
  if (room > 256 << 10) GTEST_SKIP() << "this machine's sockets hold a whole frame";
  // The other two wait behind the first, and so share a frame.
  peer.Post(Opcode::kWrite, room * 3 / 2);
  peer.Post(Opcode::kWrite, 500'000);
  peer.Post(Opcode::kRead, 3);
  peer.Consume(0);
  peer.Poll();
  peer.Send(peer.Frame({{.kind = BlockKind::kReply, .bytes = 3}}, "abc"));
  peer.Poll();
  EXPECT_FALSE(peer.failure());
  EXPECT_EQ(peer.succeeded(), 1U);
}

TEST(ForgedStream, TheRestOfAFrameIsNotPlacedAfterARevoke) {
  ForgedPeer peer("tcp");
  const std::string frame =
      peer.Frame({{.kind = BlockKind::kWrite, .bytes = 4, .key = peer.writable().key}}, "abcd");
  peer.Send(frame.substr(0, frame.size() - 2));
  peer.Poll();
  peer.RevokeWritable();
  peer.Send("cd");
  EXPECT_THAT(peer.Finish(), ::testing::IsEmpty());
  EXPECT_EQ(peer.written().substr(0, 4), std::string("ab\0\0", 4));
}

class Mailbox : public BareDevices {
 protected:
  void SetUp() override {
    server = &NewSide();
    client = &NewSide();
    near = client->OpenTo(*server).value();
    far = server->Open({}).value();
    ASSERT_TRUE(server->device->Connect(far.id, near.address).ok());
  }

  void SendOffer(Descriptor memory, bool knows_token) {
    std::string_view token;
    uint64_t name = 0;
    uint8_t in_folder = 0;
    ASSERT_TRUE(Decode(far.address, token, name, in_folder));
    const Offer offer{.token = knows_token ? std::string(token) : Pattern(kLinkTokenBytes, 1),
                      .memory = std::move(memory),
                      .bell = Descriptor(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0))};
    EXPECT_EQ(Rendezvous().Send(name, false, offer).message(), "");
  }

  Side* server = nullptr;
  Side* client = nullptr;
  OpenedLink near;
  OpenedLink far;
};

TEST_P(Mailbox, StrangersGetNothingAndKeepNobodyOut) {
  for (int i = 0; i < 1000; ++i) SendOffer(CreateRings().value(), false);
  server->Poll();
  EXPECT_TRUE(server->up.empty() && server->down.empty());
  ASSERT_EQ(client->device->Connect(near.id, far.address).message(), "");
  EXPECT_TRUE(RunUntil([&] { return !client->up.empty() && !server->up.empty(); }));
}

TEST_P(Mailbox, MemoryThatCouldShrinkIsRefused) {
  Descriptor memory(memfd_create("unsealed", MFD_CLOEXEC));
  ASSERT_EQ(ftruncate(memory.get(), sizeof(Rings)), 0);
  SendOffer(std::move(memory), true);
  EXPECT_TRUE(RunUntil([&] { return !server->down.empty(); }));
  EXPECT_TRUE(server->up.empty());
}

TEST_P(Mailbox, MemoryThatIsTooSmallIsRefused) {
  Descriptor memory(memfd_create("small", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  ASSERT_EQ(fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK), 0);
  SendOffer(std::move(memory), true);
  EXPECT_TRUE(RunUntil([&] { return !server->down.empty(); }));
  EXPECT_TRUE(server->up.empty());
}

INSTANTIATE_TEST_SUITE_P(Own, Mailbox, ::testing::Values("shm"), ParameterName);

}  // namespace
}  // namespace fenceline::test
