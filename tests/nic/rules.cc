// Where a NIC is strict, within one process.
#include <sys/mman.h>

#include "tests/nic/verbs_rig.h"

namespace fenceline::test {
namespace {

TEST(Rules, StatesCannotBeSkippedAndMasksAreExact) {
  End a;
  a.Create();
  const ibv_qp_attr all = a.Attributes(a.pair->qp_num);
  EXPECT_EQ(a.Receive(a.Part(0, 1)), EINVAL);
  EXPECT_EQ(a.Modify(all, IBV_QPS_RTS), EINVAL);
  EXPECT_EQ(a.Modify(all, IBV_QPS_INIT, kToInit), EINVAL);
  EXPECT_EQ(a.Modify(all, IBV_QPS_INIT, kToInit | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY), EINVAL);
  EXPECT_EQ(a.State(), IBV_QPS_RESET);
  a.Start(all);
  EXPECT_EQ(a.Modify(all, IBV_QPS_ERR), 0);
  EXPECT_EQ(a.Modify(all, IBV_QPS_RTS), EINVAL);
  EXPECT_EQ(ibv_dealloc_pd(a.domain), EBUSY);
  EXPECT_EQ(ibv_destroy_cq(a.queue), EBUSY);
}

TEST(Rules, ABadLocalKeyFlushesTheRestAndSparesThePeer) {
  End a;
  End b;
  Join(a, b);
  ibv_sge part = a.Part(0, 8);
  part.lkey ^= 1;
  ASSERT_EQ(a.Receive(a.Part(0, 8)), 0);
  ASSERT_EQ(a.Post(IBV_WR_RDMA_WRITE, part, b.card(), 0), 0);
  ASSERT_EQ(a.Post(IBV_WR_RDMA_WRITE, a.Part(0, 8), b.card(), 0), 0);
  EXPECT_EQ(a.Next().status, IBV_WC_LOC_PROT_ERR);
  EXPECT_EQ(a.Next().status, IBV_WC_WR_FLUSH_ERR);
  EXPECT_EQ(a.Next().status, IBV_WC_WR_FLUSH_ERR);
  EXPECT_EQ(a.State(), IBV_QPS_ERR);
  EXPECT_EQ(b.State(), IBV_QPS_RTS);
}

TEST(Rules, ARemoteAccessErrorBreaksBothEndsAndPlacesNothing) {
  for (const bool past_the_end : {false, true}) {
    End a;
    End b(1 << 16, 255, past_the_end ? kAllAccess : IBV_ACCESS_REMOTE_READ);
    Join(a, b);
    std::ranges::fill(a.bytes, 'x');
    Card target = b.card();
    target.address += past_the_end ? 1 : 0;
    EXPECT_EQ(a.Do(IBV_WR_RDMA_WRITE, a.Part(0, 1 << 16), target), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(b.NextEvent(), IBV_EVENT_QP_ACCESS_ERR);
    EXPECT_EQ(b.State(), IBV_QPS_ERR);
    EXPECT_EQ(b.bytes.find('x'), std::string::npos);
  }
}

TEST(Rules, AReceiveThatIsTooSmallOrMissingFails) {
  End a;
  End b;
  Join(a, b);
  EXPECT_EQ(a.Do(IBV_WR_SEND, a.Part(0, 9)), IBV_WC_RNR_RETRY_EXC_ERR);
  EXPECT_EQ(b.State(), IBV_QPS_RTS);
  ASSERT_EQ(a.Modify({}, IBV_QPS_RESET), 0);
  a.Start(a.Attributes(b.pair->qp_num));
  ASSERT_EQ(b.Receive(b.Part(0, 8)), 0);
  EXPECT_EQ(a.Do(IBV_WR_SEND, a.Part(0, 9)), IBV_WC_REM_INV_REQ_ERR);
  EXPECT_EQ(b.Next().status, IBV_WC_LOC_LEN_ERR);
  EXPECT_EQ(b.State(), IBV_QPS_ERR);
}

TEST(Rules, SendsThatWaitForTheReceiverArriveOnceAndInOrder) {
  End a(4 << 20);
  End b(4 << 20);
  a.Create();
  b.Start(b.Attributes((b.Create(), a.pair->qp_num)));
  ibv_qp_attr patient = a.Attributes(b.pair->qp_num);
  patient.rnr_retry = 7;
  a.Start(patient);
  for (size_t i = 0; i < a.bytes.size(); ++i) a.bytes[i] = static_cast<char>(i % 251);
  constexpr size_t kEach = 128 << 10;
  for (size_t i = 0; i < 32; ++i) {
    ASSERT_EQ(a.Post(i % 2 == 0 ? IBV_WR_SEND : IBV_WR_RDMA_WRITE_WITH_IMM,
                     a.Part(i * kEach, kEach), {0, b.card().key, b.card().address + i * kEach}),
              0);
  }
  for (size_t i = 0; i < 32; ++i) {
    ASSERT_EQ(b.Receive(b.Part(i * kEach, kEach)), 0);
    EXPECT_EQ(b.Next().opcode, i % 2 == 0 ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
    EXPECT_EQ(a.Next().wr_id, i + 1);
  }
  EXPECT_TRUE(a.bytes == b.bytes);
}

TEST(Rules, SequenceNumbersAndMtusMustAgree) {
  for (const bool wrong_mtu : {false, true}) {
    End a;
    End b;
    ibv_qp_attr ours = a.Attributes(b.Create().number);
    b.Start(b.Attributes(a.Create().number));
    ours.sq_psn = wrong_mtu ? 0 : 5;
    ours.path_mtu = wrong_mtu ? IBV_MTU_4096 : IBV_MTU_1024;
    a.Start(ours);
    EXPECT_EQ(a.Do(IBV_WR_RDMA_WRITE, a.Part(0, 2000), b.card()),
              wrong_mtu ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_RETRY_EXC_ERR);
  }
}

TEST(Rules, UnsignalledRequestsHoldTheirSlotsUntilALaterCompletionIsPolled) {
  End a;
  End b;
  Join(a, b);
  for (int i = 0; i < 64; ++i)
    ASSERT_EQ(a.Post(IBV_WR_RDMA_WRITE, a.Part(0, 8), b.card(), i == 63 ? IBV_SEND_SIGNALED : 0),
              0);
  EXPECT_EQ(a.Post(IBV_WR_RDMA_WRITE, a.Part(0, 8), b.card()), ENOMEM);
  EXPECT_EQ(a.Next().wr_id, 64U);
  EXPECT_EQ(a.Post(IBV_WR_RDMA_WRITE, a.Part(0, 33), b.card(), IBV_SEND_INLINE), EINVAL);
  EXPECT_EQ(a.Do(IBV_WR_RDMA_WRITE, a.Part(0, 8), b.card()), IBV_WC_SUCCESS);
}

TEST(Rules, AnOverrunRuinsTheQueue) {
  End a(4096, 3);
  End b;
  Join(a, b);
  for (int i = 0; i < 4; ++i) ASSERT_EQ(a.Post(IBV_WR_RDMA_WRITE, a.Part(0, 8), b.card()), 0);
  EXPECT_EQ(a.NextEvent(), IBV_EVENT_CQ_ERR);
  EXPECT_EQ(a.NextEvent(), IBV_EVENT_QP_FATAL);
}

TEST(Rules, ADatagramHasItsHeader) {
  End a;
  End b;
  Join(a, b, IBV_QPT_UD);
  a.bytes.replace(0, 5, "hello");
  ASSERT_EQ(b.Receive(b.Part(0, 100)), 0);
  EXPECT_EQ(a.Do(IBV_WR_SEND, a.Part(0, 5), b.card()), IBV_WC_SUCCESS);
  ibv_wc entry = b.Next();
  EXPECT_EQ(entry.byte_len, 45U);
  EXPECT_EQ(entry.src_qp, a.pair->qp_num);
  EXPECT_EQ(b.bytes.substr(40, 5), "hello");
  ibv_ah_attr back{};
  ASSERT_EQ(
      ibv_init_ah_from_wc(b.context, 1, &entry, reinterpret_cast<ibv_grh*>(b.bytes.data()), &back),
      0);
  EXPECT_EQ(back.grh.dgid.global.interface_id, a.Attributes().ah_attr.grh.dgid.global.interface_id);
  EXPECT_EQ(a.Post(IBV_WR_RDMA_WRITE, a.Part(0, 5), b.card()), EINVAL);
}

TEST(Rules, ArmingFiresOnceAndOnlyForWhatComesAfter) {
  End a;
  End b;
  Join(a, b);
  pollfd readable{.fd = b.channel->fd, .events = POLLIN};
  for (int i = 0; i < 3; ++i) ASSERT_EQ(b.Receive(b.Part(0, 8)), 0);
  ASSERT_EQ(a.Do(IBV_WR_SEND, a.Part(0, 8)), IBV_WC_SUCCESS);
  ASSERT_EQ(ibv_req_notify_cq(b.queue, 1), 0);
  ASSERT_EQ(a.Do(IBV_WR_SEND, a.Part(0, 8)), IBV_WC_SUCCESS);
  EXPECT_EQ(poll(&readable, 1, 0), 0);
  ASSERT_EQ(a.Post(IBV_WR_SEND, a.Part(0, 8), {}, IBV_SEND_SOLICITED), 0);
  ibv_cq* queue = nullptr;
  void* owner = nullptr;
  ASSERT_EQ(ibv_get_cq_event(b.channel, &queue, &owner), 0);
  EXPECT_EQ(owner, &b);
  ibv_ack_cq_events(queue, 1);
  EXPECT_EQ(poll(&readable, 1, 0), 0);
}

TEST(Rules, ASharedQueueReportsItsLimitAndOutlivesAPair) {
  End a;
  End b;
  b.Share();
  Join(a, b);
  for (int i = 0; i < 2; ++i) ASSERT_EQ(b.Receive(b.Part(0, 8)), 0);
  ibv_srq_attr limit{.srq_limit = 2};
  ASSERT_EQ(ibv_modify_srq(b.shared, &limit, IBV_SRQ_LIMIT), 0);
  ASSERT_EQ(a.Do(IBV_WR_SEND, a.Part(0, 8)), IBV_WC_SUCCESS);
  EXPECT_EQ(b.NextEvent(), IBV_EVENT_SRQ_LIMIT_REACHED);
  ASSERT_EQ(b.Modify({}, IBV_QPS_ERR), 0);
  EXPECT_EQ(b.NextEvent(), IBV_EVENT_QP_LAST_WQE_REACHED);
  std::array<ibv_wc, 2> entries{};
  EXPECT_EQ(ibv_poll_cq(b.queue, 2, entries.data()), 1);
}

TEST(Rules, AResetDeletesCompletionsExceptAsOnSoftRoce) {
  End a;
  End b;
  Join(a, b);
  ASSERT_EQ(b.Receive(b.Part(0, 8)), 0);
  ASSERT_EQ(a.Do(IBV_WR_SEND, a.Part(0, 8)), IBV_WC_SUCCESS);
  ASSERT_EQ(b.Modify({}, IBV_QPS_RESET), 0);
  ibv_wc entry{};
  EXPECT_EQ(ibv_poll_cq(b.queue, 1, &entry),
            std::string_view(b.context->device->name) == "vroce0" ? 1 : 0);
}

TEST(Rules, RegistrationNeedsMappedMemoryAndCoherentFlags) {
  const End a;
  void* page = mmap(nullptr, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT_EQ(ibv_reg_mr(a.domain, page, 4096, IBV_ACCESS_REMOTE_WRITE), nullptr);
  EXPECT_EQ(errno, EINVAL);
  munmap(page, 4096);
  EXPECT_EQ(ibv_reg_mr(a.domain, page, 4096, 0), nullptr);
  EXPECT_EQ(errno, EFAULT);
  EXPECT_EQ(ibv_import_pd(a.context, 1), nullptr);
  EXPECT_EQ(errno, EOPNOTSUPP);
}

}  // namespace
}  // namespace fenceline::test
