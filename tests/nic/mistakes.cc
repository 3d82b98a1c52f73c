// Programs with one bug each, and correct ones that look like them. bugs_test.cc reads what the NIC
// says of each.
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdlib>

#include "tests/nic/verbs_rig.h"

namespace fenceline::test {
namespace {

class Mistakes : public ::testing::Test {
 protected:
  Mistakes() { Join(a, b); }

  ibv_mr* Register(void* memory, size_t bytes) const {
    return ibv_reg_mr(a.domain, memory, bytes, kAllAccess);
  }
  static ibv_sge Whole(const ibv_mr* region) {
    return {reinterpret_cast<uintptr_t>(region->addr), static_cast<uint32_t>(region->length),
            region->lkey};
  }
  static char* Map(size_t bytes) {
    return static_cast<char*>(
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  }

  End a{1 << 20};
  End b{1 << 20};
};

TEST_F(Mistakes, SendBufferIsReused) {
  for (int i = 0; i < 50; ++i) {
    ASSERT_EQ(b.Receive(b.Part(0, 4096)) + a.Post(IBV_WR_SEND, a.Part(0, 4096)), 0);
    ++a.bytes[2000];
    EXPECT_EQ(b.Next().status, IBV_WC_SUCCESS);
    EXPECT_EQ(a.Next().status, IBV_WC_SUCCESS);
  }
}

TEST_F(Mistakes, OneByteOfALargeUnsignalledWriteChanges) {
  ASSERT_EQ(a.Post(IBV_WR_RDMA_WRITE, a.Part(0, 1 << 20), b.card(), 0), 0);
  ++a.bytes[777'777];
  EXPECT_EQ(a.Do(IBV_WR_RDMA_WRITE, a.Part(0, 8), b.card()), IBV_WC_SUCCESS);
}

TEST_F(Mistakes, OneBufferIsRefilledAndNothingPolled) {
  for (int i = 0; i < 2; ++i) {
    ++a.bytes[0];
    ASSERT_EQ(a.Post(IBV_WR_RDMA_WRITE, a.Part(0, 64), b.card(), 0), 0);
  }
}

TEST_F(Mistakes, AKeyGoesBeforeItsCompletionIsPolled) {
  ASSERT_EQ(a.Post(IBV_WR_RDMA_WRITE, a.Part(0, 64), b.card()), 0);
  EXPECT_EQ(ibv_dereg_mr(std::exchange(a.region, nullptr)), 0);
}

TEST_F(Mistakes, ThePeerIsNotReady) {
  ASSERT_EQ(b.Modify({}, IBV_QPS_RESET), 0);
  ASSERT_EQ(b.Modify(b.Attributes(), IBV_QPS_INIT, kToInit | IBV_QP_ACCESS_FLAGS), 0);
  EXPECT_EQ(a.Do(IBV_WR_RDMA_WRITE, a.Part(0, 64), b.card()), IBV_WC_RETRY_EXC_ERR);
}

TEST_F(Mistakes, MemoryIsDeleted) {
  auto memory = std::make_unique<std::array<char, 100>>();
  ibv_mr* region = Register(memory.get(), 100);
  memory.reset();
  EXPECT_EQ(ibv_dereg_mr(region), 0);
}

TEST_F(Mistakes, AVectorGrowsAfterItsFirstUse) {
  std::vector<char> memory(100);
  ibv_mr* region = Register(memory.data(), 100);
  EXPECT_EQ(a.Do(IBV_WR_RDMA_WRITE, Whole(region), b.card()), IBV_WC_SUCCESS);
  memory.resize(10'000);
  EXPECT_EQ(ibv_dereg_mr(region), 0);
}

TEST_F(Mistakes, ReallocMovesIt) {
  void* memory = std::malloc(100);
  ibv_mr* region = Register(memory, 100);
  std::free(std::realloc(memory, 64 << 20));  // NOLINT(*-realloc-usage)
  EXPECT_EQ(ibv_dereg_mr(region), 0);
}

TEST_F(Mistakes, APageIsUnmappedAndOnlyRequestsForItFail) {
  char* memory = Map(8192);
  ibv_mr* region = Register(memory, 8192);
  const Card card{.key = region->rkey, .address = reinterpret_cast<uintptr_t>(memory)};
  ASSERT_EQ(munmap(memory + 4096, 4096), 0);
  EXPECT_EQ(b.Do(IBV_WR_RDMA_WRITE, b.Part(0, 4096), card), IBV_WC_SUCCESS);
  EXPECT_EQ(b.Do(IBV_WR_RDMA_WRITE, b.Part(0, 8192), card), IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(ibv_dereg_mr(region), 0);
}

TEST_F(Mistakes, ALocalKeyIsStale) {
  const ibv_sge part = a.Part(0, 8);
  ASSERT_EQ(ibv_dereg_mr(std::exchange(a.region, nullptr)), 0);
  EXPECT_EQ(a.Do(IBV_WR_RDMA_WRITE, part, b.card()), IBV_WC_LOC_PROT_ERR);
}

TEST_F(Mistakes, AReceivesKeyIsStale) {
  ASSERT_EQ(b.Receive(b.Part(0, 8)), 0);
  ASSERT_EQ(ibv_dereg_mr(std::exchange(b.region, nullptr)), 0);
  EXPECT_EQ(a.Do(IBV_WR_SEND, a.Part(0, 8)), IBV_WC_REM_OP_ERR);
}

TEST_F(Mistakes, ARemoteKeyIsStale) {
  const Card card = b.card();
  ASSERT_EQ(ibv_dereg_mr(std::exchange(b.region, nullptr)), 0);
  EXPECT_EQ(a.Do(IBV_WR_RDMA_READ, a.Part(0, 8), card), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Mistakes, TheSendQueueOverflows) {
  for (int i = 0; i < 64; ++i) ASSERT_EQ(a.Post(IBV_WR_RDMA_WRITE, a.Part(0, 8), b.card(), 0), 0);
  EXPECT_EQ(a.Post(IBV_WR_RDMA_WRITE, a.Part(0, 8), b.card()), ENOMEM);
}

TEST_F(Mistakes, TheCompletionQueueOverruns) {
  ASSERT_EQ(ibv_resize_cq(a.queue, 3), 0);
  for (int i = 0; i < 4; ++i) ASSERT_EQ(a.Post(IBV_WR_RDMA_WRITE, a.Part(0, 8), b.card()), 0);
  EXPECT_EQ(a.NextEvent(), IBV_EVENT_CQ_ERR);
}

TEST_F(Mistakes, AMaskIsIncomplete) {
  ASSERT_EQ(a.Modify({}, IBV_QPS_RESET), 0);
  EXPECT_EQ(a.Modify(a.Attributes(), IBV_QPS_INIT, kToInit), EINVAL);
}

TEST_F(Mistakes, ASendIsPostedTooEarly) {
  ASSERT_EQ(a.Modify({}, IBV_QPS_RESET), 0);
  EXPECT_EQ(a.Post(IBV_WR_SEND, a.Part(0, 8)), EINVAL);
}

TEST_F(Mistakes, AReceiveIsTooSmall) {
  ASSERT_EQ(b.Receive(b.Part(0, 8)), 0);
  EXPECT_EQ(a.Do(IBV_WR_SEND, a.Part(0, 9)), IBV_WC_REM_INV_REQ_ERR);
}

using Correct = Mistakes;

TEST_F(Correct, AnAnswerFreesTheQuestionsBuffer) {
  for (int i = 0; i < 20; ++i) {
    ++a.bytes[0];
    // Every other answer lands in that very buffer.
    ASSERT_EQ(a.Receive(a.Part(i % 2 == 0 ? 0 : 100, 8)) + b.Receive(b.Part(0, 8)), 0);
    ASSERT_EQ(a.Post(IBV_WR_SEND, a.Part(0, 8), {}, 0), 0);
    b.Next();
    ++b.bytes[0];
    ASSERT_EQ(b.Post(IBV_WR_SEND, b.Part(0, 8), {}, 0), 0);
    EXPECT_EQ(a.Next().status, IBV_WC_SUCCESS);
  }
}

TEST_F(Correct, InlineDataAndCompletedBuffersMayChange) {
  ASSERT_EQ(a.Post(IBV_WR_RDMA_WRITE, a.Part(0, 8), b.card(), IBV_SEND_INLINE), 0);
  ++a.bytes[0];
  ASSERT_EQ(a.Post(IBV_WR_RDMA_WRITE, a.Part(0, 8), b.card(), 0), 0);
  EXPECT_EQ(a.Do(IBV_WR_RDMA_WRITE, a.Part(100, 8), b.card()), IBV_WC_SUCCESS);
  ++a.bytes[0];
}

TEST_F(Correct, ANeighbourInARegisteredPageIsFreed) {
  std::vector<std::string> blocks(10, std::string(100, 'x'));
  char* page = blocks[5].data() - reinterpret_cast<uintptr_t>(blocks[5].data()) % 4096;
  ibv_mr* region = Register(page, 4096);
  const std::string kept = std::move(blocks[5]);
  blocks.clear();
  EXPECT_EQ(kept.size(), 100U);
  EXPECT_EQ(ibv_dereg_mr(region), 0);
}

TEST_F(Correct, MemoryIsFreedOnceNoQueuePairIsLeft) {
  char* memory = Map(4096);
  ibv_mr* region = Register(memory, 4096);
  ASSERT_EQ(ibv_destroy_qp(std::exchange(a.pair, nullptr)) + munmap(memory, 4096), 0);
  EXPECT_EQ(ibv_dereg_mr(region), 0);
}

TEST_F(Correct, ASentBufferBecomesUnreadable) {
  char* memory = Map(4096);
  memory[0] = 'x';
  ibv_mr* region = Register(memory, 4096);
  ASSERT_EQ(a.Post(IBV_WR_RDMA_WRITE, Whole(region), b.card(), 0), 0);
  ASSERT_TRUE(Eventually([&] { return b.bytes[0] == 'x'; }));
  ASSERT_EQ(mprotect(memory, 4096, PROT_NONE), 0);
  EXPECT_EQ(ibv_dereg_mr(region), 0);
}

TEST_F(Correct, ItProbesAndItsPeerGoes) {
  EXPECT_EQ(ibv_alloc_null_mr(a.domain), nullptr);
  const Card card = b.card();
  ASSERT_EQ(ibv_destroy_qp(std::exchange(b.pair, nullptr)), 0);
  EXPECT_EQ(a.Do(IBV_WR_RDMA_WRITE, a.Part(0, 8), card), IBV_WC_RETRY_EXC_ERR);
}

TEST_F(Correct, ItSaysThatItRevokesKeys) {
  auto* ignore =
      reinterpret_cast<int (*)(const char*)>(dlsym(RTLD_DEFAULT, "fenceline_nic_ignore"));
  ASSERT_EQ(ignore("remote-key"), 0);
  const Card card = b.card();
  ASSERT_EQ(ibv_dereg_mr(std::exchange(b.region, nullptr)), 0);
  EXPECT_EQ(a.Do(IBV_WR_RDMA_WRITE, a.Part(0, 8), card), IBV_WC_REM_ACCESS_ERR);
}

}  // namespace
}  // namespace fenceline::test
