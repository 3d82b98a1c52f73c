// Peers that are idle, stopped or killed.
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>

#include "tests/nic/verbs_rig.h"

namespace fenceline::test {
namespace {

constexpr size_t kLarge = 32 << 20;

class Processes : public ::testing::Test {
 protected:
  // Connects `own` to a child, which then runs `work` for ever.
  void Fork(const std::function<void(End&, const Card&)>& work) {
    std::array<int, 2> sockets{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets.data()), 0);
    child = fork();
    const auto meet = [&](End& end, int socket) {
      const Card card = end.Create();
      ASSERT_EQ(write(socket, &card, sizeof card), static_cast<ssize_t>(sizeof card));
      ASSERT_EQ(read(socket, &peer, sizeof peer), static_cast<ssize_t>(sizeof peer));
      end.Start(end.Attributes(peer.number));
      char ready = 0;
      ASSERT_EQ(write(socket, &ready, 1) + read(socket, &ready, 1), 2);
    };
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      End end(kLarge);
      meet(end, sockets[1]);
      while (true) work(end, peer);
    }
    own.emplace(kLarge);
    meet(*own, sockets[0]);
    for (const int socket : sockets) close(socket);
  }

  void Signal(int signal) const {
    kill(child, signal);
    if (signal != SIGCONT) waitpid(child, nullptr, WUNTRACED);
  }

  void Finish() {
    Signal(SIGKILL);
    own.reset();
  }

  static void Idle(End& /*end*/, const Card& /*peer*/) { pause(); }

  pid_t child = 0;
  std::optional<End> own;
  Card peer;
};

TEST_F(Processes, OneSidedWorkLandsWhileTheTargetDoesNothing) {
  Fork(Idle);
  for (size_t i = 0; i < kLarge / 2; ++i) own->bytes[i] = static_cast<char>(i % 253);
  EXPECT_EQ(own->Do(IBV_WR_RDMA_WRITE, own->Part(0, kLarge / 2), peer), IBV_WC_SUCCESS);
  EXPECT_EQ(own->Do(IBV_WR_RDMA_READ, own->Part(kLarge / 2, kLarge / 2), peer), IBV_WC_SUCCESS);
  EXPECT_TRUE(own->bytes.substr(0, kLarge / 2) == own->bytes.substr(kLarge / 2));
  for (const char before : {'\0', '\1'}) {
    EXPECT_EQ(own->Do(IBV_WR_ATOMIC_FETCH_AND_ADD, own->Part(0, 8), peer), IBV_WC_SUCCESS);
    EXPECT_EQ(own->bytes[0], before);
  }
  Finish();
}

TEST_F(Processes, AKilledPeerLooksLikeRetriesExceeded) {
  for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
    Fork(Idle);
    Signal(SIGSTOP);
    ASSERT_EQ(own->Post(IBV_WR_ATOMIC_FETCH_AND_ADD, own->Part(0, 8), peer), 0);
    ASSERT_EQ(own->Post(opcode, own->Part(0, kLarge), peer), 0);
    Signal(SIGKILL);
    EXPECT_EQ(own->Next().status, IBV_WC_RETRY_EXC_ERR);
    EXPECT_EQ(own->Next().status, IBV_WC_WR_FLUSH_ERR);
    ASSERT_EQ(own->Modify({}, IBV_QPS_RESET), 0);
    own->Start(own->Attributes(peer.number));
    EXPECT_EQ(own->Do(opcode, own->Part(0, 8), peer), IBV_WC_RETRY_EXC_ERR);
    own.reset();
  }
}

// It is stopped at a different instruction each time, and some lie between its check and its copy.
TEST_F(Processes, AStoppedWriterNeitherHoldsUpAFenceNorGetsPastIt) {
  for (int round = 0; round < 20; ++round) {
    Fork([](End& end, const Card& target) {
      end.bytes[0] = 'x';
      ibv_wc entry{};
      end.Post(IBV_WR_RDMA_WRITE, end.Part(0, 1), target);
      while (ibv_poll_cq(end.queue, 1, &entry) == 0) {
      }
    });
    volatile char& first = own->bytes[0];
    ASSERT_TRUE(Eventually([&] { return first == 'x'; }));
    Signal(SIGSTOP);
    ASSERT_EQ(ibv_dereg_mr(std::exchange(own->region, nullptr)), 0);
    first = 0;
    Signal(SIGCONT);
    EXPECT_EQ(own->NextEvent(), IBV_EVENT_QP_ACCESS_ERR);
    EXPECT_EQ(first + 0, 0);
    Finish();
  }
}

// Without ptrace each post waits for the answer. That must not keep a write that comes later.
TEST_F(Processes, WritesThatAnswerWritesAllLandWhileBothSpinOnMemory) {
  const auto send = [](End& end, const Card& target, char value) {
    end.bytes[100] = value;
    return end.Do(IBV_WR_RDMA_WRITE, end.Part(100, 1), target);
  };
  const auto await = [](End& end, char value) {
    const volatile char& first = end.bytes[0];
    return Eventually([&] { return first == value; });
  };
  Fork([&, turn = 0](End& end, const Card& target) mutable {
    await(end, static_cast<char>(++turn));
    if (turn % 50 == 0) std::this_thread::sleep_for(3ms);
    send(end, target, static_cast<char>(turn));
  });
  for (int turn = 1; turn <= 500; ++turn) {
    ASSERT_EQ(send(*own, peer, static_cast<char>(turn)), IBV_WC_SUCCESS);
    ASSERT_TRUE(await(*own, static_cast<char>(turn)));
  }
  Finish();
}

TEST_F(Processes, AChangeAtTheTargetFailsNoValidWrite) {
  Fork([](End& end, const Card& /*peer*/) {
    end.Modify(end.Attributes(), IBV_QPS_RTS, IBV_QP_ACCESS_FLAGS);
  });
  for (int i = 0; i < 2000; ++i)
    ASSERT_EQ(own->Do(IBV_WR_RDMA_WRITE, own->Part(0, 64), peer), IBV_WC_SUCCESS);
  Finish();
}

}  // namespace
}  // namespace fenceline::test
