// DC on mlx5, and SRD on EFA.
#include <infiniband/efadv.h>
#include <infiniband/mlx5dv.h>

#include <algorithm>

#include "tests/nic/verbs_rig.h"

namespace fenceline::test {
namespace {

constexpr uint64_t kDcKey = 0x1234;

class Mlx5 : public ::testing::Test {
 protected:
  static ibv_qp* Make(End& end, mlx5dv_dc_type type, uint64_t builders) {
    ibv_qp_init_attr_ex initial = end.Initial(IBV_QPT_DRIVER);
    initial.comp_mask |= builders != 0 ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0;
    initial.send_ops_flags = builders;
    mlx5dv_qp_init_attr direct{.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
                               .dc_init_attr = {.dc_type = type}};
    direct.dc_init_attr.dct_access_key = kDcKey;
    return end.pair = mlx5dv_create_qp(end.context, &initial, &direct);
  }

  void SetUp() override {
    ASSERT_EQ(Make(target, MLX5DV_DCTYPE_DCT, 0), nullptr) << "it needs a shared receive queue";
    target.Share();
    ASSERT_EQ(Make(target, MLX5DV_DCTYPE_DCT, IBV_QP_EX_WITH_SEND), nullptr);
    ASSERT_NE(Make(target, MLX5DV_DCTYPE_DCT, 0), nullptr);
    ASSERT_EQ(target.Modify(all, IBV_QPS_INIT, kToInit | IBV_QP_ACCESS_FLAGS), 0);
    EXPECT_EQ(target.pair->qp_num, 0U);
    ASSERT_EQ(target.Modify(all, IBV_QPS_RTR, IBV_QP_MIN_RNR_TIMER | IBV_QP_AV | IBV_QP_PATH_MTU),
              0);
    ASSERT_NE(Make(initiator, MLX5DV_DCTYPE_DCI, IBV_QP_EX_WITH_RDMA_WRITE), nullptr);
    initiator.Address();
    StartInitiator();
  }

  void StartInitiator() {
    ASSERT_EQ(initiator.Modify(all, IBV_QPS_INIT, kToInit | IBV_QP_ACCESS_FLAGS), EINVAL);
    ASSERT_EQ(initiator.Modify(all, IBV_QPS_INIT, kToInit), 0);
    ASSERT_EQ(initiator.Modify(all, IBV_QPS_RTR, IBV_QP_PATH_MTU), 0);
    ASSERT_EQ(initiator.Modify(all, IBV_QPS_RTS,
                               IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                   IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC),
              0);
  }

  int Write(uint64_t dc_key, uint32_t key, bool sets_address = true, bool sets_data = true) const {
    ibv_qp_ex* pair = ibv_qp_to_qp_ex(initiator.pair);
    ibv_wr_start(pair);
    pair->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_rdma_write(pair, key, target.card().address);
    if (sets_address)
      mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(pair), initiator.handle,
                            target.pair->qp_num, dc_key);
    const ibv_sge part = initiator.Part(0, 8);
    if (sets_data) ibv_wr_set_sge_list(pair, 1, &part);
    return ibv_wr_complete(pair);
  }

  End initiator;
  End target;
  const ibv_qp_attr all = target.Attributes();
};

TEST_F(Mlx5, BothSettersAreMandatoryAndATargetOnlyGoesUp) {
  EXPECT_EQ(Write(kDcKey, target.card().key, false, true), EINVAL);
  EXPECT_EQ(Write(kDcKey, target.card().key, true, false), EINVAL);
  EXPECT_EQ(initiator.Post(IBV_WR_RDMA_WRITE, initiator.Part(0, 8), target.card()), EINVAL);
  for (const ibv_qp_state state : {IBV_QPS_RTS, IBV_QPS_ERR, IBV_QPS_RESET})
    EXPECT_EQ(target.Modify(all, state), EINVAL);
}

TEST_F(Mlx5, AnErrorFlushesTheInitiatorAndSparesTheTarget) {
  initiator.bytes[0] = 'x';
  for (const bool wrong_dc_key : {true, false}) {
    ASSERT_EQ(Write(wrong_dc_key ? 1 : kDcKey, target.card().key ^ (wrong_dc_key ? 0 : 1)), 0);
    ASSERT_EQ(Write(kDcKey, target.card().key), 0);
    EXPECT_EQ(initiator.Next().status, wrong_dc_key ? IBV_WC_RETRY_EXC_ERR : IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(initiator.Next().status, IBV_WC_WR_FLUSH_ERR);
    ASSERT_EQ(initiator.Modify(all, IBV_QPS_RESET), 0);
    StartInitiator();
  }
  EXPECT_EQ(target.bytes[0], 0);
  ASSERT_EQ(Write(kDcKey, target.card().key), 0);
  EXPECT_EQ(initiator.Next().status, IBV_WC_SUCCESS);
  EXPECT_EQ(target.bytes[0], 'x');
}

TEST_F(Mlx5, ARegionTakesTheLastFreedKeyUnchanged) {
  ibv_pd* domain = target.region->pd;
  ibv_mr* first = ibv_reg_mr(domain, target.bytes.data(), 8, 0);
  const uint32_t key = first->rkey;
  ASSERT_EQ(ibv_dereg_mr(first), 0);
  ibv_mr* second = ibv_reg_mr(domain, &target.bytes[8], 8, 0);
  EXPECT_EQ(second->rkey, key);
  EXPECT_EQ(ibv_dereg_mr(second), 0);
}

class Efa : public ::testing::Test {
 protected:
  void SetUp() override {
    for (End* end : {&a, &b}) {
      ibv_qp_init_attr_ex initial = end->Initial(IBV_QPT_RC);
      ASSERT_EQ(ibv_create_qp_ex(end->context, &initial), nullptr);
      initial.qp_type = IBV_QPT_DRIVER;
      initial.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
      initial.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE;
      efadv_qp_init_attr direct{.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};
      end->pair = efadv_create_qp_ex(end->context, &initial, &direct, sizeof direct);
      end->Start(end->Attributes());
    }
  }

  ibv_wc_status Write(uint32_t key, uint32_t qkey = 7) const {
    ibv_qp_ex* pair = ibv_qp_to_qp_ex(a.pair);
    ibv_wr_start(pair);
    pair->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_rdma_write(pair, key, b.card().address);
    ibv_wr_set_sge(pair, a.region->lkey, a.card().address, 8);
    ibv_wr_set_ud_addr(pair, a.handle, b.pair->qp_num, qkey);
    EXPECT_EQ(ibv_wr_complete(pair), 0);
    return a.Next().status;
  }

  End a{1 << 16, 255, kAllAccess & ~IBV_ACCESS_REMOTE_ATOMIC};
  End b{1 << 16, 255, kAllAccess & ~IBV_ACCESS_REMOTE_ATOMIC};
};

TEST_F(Efa, MessagesArriveOnceAndOutOfOrder) {
  bool was_in_order = true;
  ASSERT_TRUE(Eventually([&] {
    for (int i = 0; i < 64; ++i) {
      a.bytes[i] = static_cast<char>(i);
      b.Receive(b.Part(i, 1));
    }
    for (int i = 0; i < 64; ++i) a.Post(IBV_WR_SEND, a.Part(i, 1), b.card());
    for (int i = 0; i < 64; ++i) EXPECT_EQ(a.Next().status + b.Next().status, 0);
    was_in_order = a.bytes == b.bytes;
    EXPECT_TRUE(std::ranges::is_permutation(a.bytes.substr(0, 64), b.bytes.substr(0, 64)));
    return !was_in_order;
  }));
}

TEST_F(Efa, NeitherAKeyNorTheQKeyStopsALateWrite) {
  const uint32_t key = b.card().key;
  ASSERT_EQ(ibv_dereg_mr(b.region), 0);
  b.region =
      ibv_reg_mr(b.domain, b.bytes.data(), 8, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
  EXPECT_EQ(Write(key, 8), IBV_WC_SUCCESS);
}

TEST_F(Efa, ARemoteErrorFailsOneRequestAndTheTargetMustKnowTheInitiator) {
  EXPECT_EQ(Write(b.card().key ^ 1), IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(Write(b.card().key), IBV_WC_SUCCESS);
  ASSERT_EQ(ibv_destroy_ah(std::exchange(b.handle, nullptr)), 0);
  EXPECT_EQ(Write(b.card().key), IBV_WC_REM_OP_ERR);
  EXPECT_EQ(a.State(), IBV_QPS_RTS);
}

}  // namespace
}  // namespace fenceline::test
