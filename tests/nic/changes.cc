// A NIC that changes under a program, and ECE. settings_test.cc gives each case its NIC and plan.
#include <array>

#include "tests/nic/verbs_rig.h"

namespace fenceline::test {
namespace {

// The index and first byte of each entry.
std::vector<std::pair<uint32_t, int>> Gids(const End& end) {
  std::array<ibv_gid_entry, 16> entries{};
  const ssize_t count = ibv_query_gid_table(end.context, entries.data(), entries.size(), 0);
  std::vector<std::pair<uint32_t, int>> gids;
  for (ssize_t i = 0; i < count; ++i)
    gids.emplace_back(entries[i].gid_index, entries[i].gid.raw[0]);
  return gids;
}

void JoinOverGid(End& a, End& b, uint8_t index) {
  a.Create();
  b.Create();
  for (const auto& [end, peer] : {std::pair(&a, &b), std::pair(&b, &a)}) {
    ibv_qp_attr all = end->Attributes(peer->pair->qp_num);
    all.ah_attr.grh.sgid_index = index;
    ASSERT_EQ(ibv_query_gid(end->context, 1, index, &all.ah_attr.grh.dgid), 0);
    end->Start(all);
  }
}

int ListedNics() {
  int count = 0;
  ibv_free_device_list(ibv_get_device_list(&count));
  return count;
}

TEST(Changes, AnAddedGidDisturbsNothing) {
  End a;
  End b;
  JoinOverGid(a, b, 1);
  EXPECT_EQ(a.Do(IBV_WR_RDMA_WRITE, a.Part(0, 8), b.card()), IBV_WC_SUCCESS);
  EXPECT_EQ(b.NextEvent(), IBV_EVENT_GID_CHANGE);
  EXPECT_EQ(Gids(b), (std::vector<std::pair<uint32_t, int>>{{0, 0xfe}, {1, 0}, {2, 0}}));
}

TEST(Changes, AGidThatMovesTakesItsPathsWithIt) {
  End a;
  End b;
  JoinOverGid(a, b, 1);
  EXPECT_EQ(a.Do(IBV_WR_RDMA_WRITE, a.Part(0, 8), b.card()), IBV_WC_RETRY_EXC_ERR);
  for (int i = 0; i < 2; ++i) EXPECT_EQ(b.NextEvent(), IBV_EVENT_GID_CHANGE);
  EXPECT_EQ(Gids(b), (std::vector<std::pair<uint32_t, int>>{{0, 0xfe}, {2, 0}}));
  End c;
  End d;
  JoinOverGid(c, d, 2);
  EXPECT_EQ(c.Do(IBV_WR_RDMA_WRITE, c.Part(0, 8), d.card()), IBV_WC_SUCCESS);
}

TEST(Changes, ARemovedNicFailsEveryCallAndComesBack) {
  // Their destructors would expect success.
  static auto* const ends = new std::array<End, 2>;
  auto& [a, b] = *ends;
  Join(a, b);
  for (int i = 0; i < 2; ++i) EXPECT_EQ(a.Post(IBV_WR_RDMA_WRITE, a.Part(0, 8), b.card()), 0);
  EXPECT_EQ(ListedNics(), 0);
  ibv_async_event event{};
  ASSERT_EQ(ibv_get_async_event(a.context, &event), 0);
  EXPECT_EQ(event.event_type, IBV_EVENT_DEVICE_FATAL);
  ibv_ack_async_event(&event);
  EXPECT_EQ(ibv_get_async_event(a.context, &event) == -1 ? errno : 0, EIO);
  ASSERT_TRUE(Eventually([] { return ListedNics() == 1; }));
  ibv_wc entry{};
  EXPECT_EQ(ibv_poll_cq(a.queue, 1, &entry), 0);
  EXPECT_EQ(ibv_alloc_pd(a.context) == nullptr ? errno : 0, EIO);
  EXPECT_THAT((std::array{a.Modify({}, IBV_QPS_ERR), ibv_destroy_qp(a.pair), ibv_dereg_mr(a.region),
                          ibv_destroy_cq(a.queue), ibv_dealloc_pd(a.domain)}),
              ::testing::Each(EIO));
  EXPECT_EQ(ibv_destroy_comp_channel(a.channel), EBUSY);
  EXPECT_EQ(ibv_close_device(a.context), 0);
  End c;
  End d;
  Join(c, d);
  EXPECT_EQ(c.Do(IBV_WR_RDMA_WRITE, c.Part(0, 8), d.card()), IBV_WC_SUCCESS);
}

TEST(Changes, AProgramMayAskThatDestroyingSucceeds) {
  setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", 1);  // NOLINT(concurrency-mt-unsafe)
  End a;
  End b;
  Join(a, b);
  EXPECT_EQ(a.Post(IBV_WR_RDMA_WRITE, a.Part(0, 8), b.card()), 0);
  EXPECT_EQ(a.Modify({}, IBV_QPS_ERR), EIO);
}

TEST(Changes, BothEndsNeedTheSameEceOptions) {
  for (const bool both : {true, false}) {
    End a;
    End b;
    a.Create();
    b.Create();
    ibv_ece ece{};
    ASSERT_EQ(ibv_query_ece(a.pair, &ece), 0);
    EXPECT_EQ(ece.options, 0x10000003U);
    ece.options = 0x10000006;
    ASSERT_EQ(ibv_set_ece(a.pair, &ece) + (both ? ibv_set_ece(b.pair, &ece) : 0), 0);
    a.Start(a.Attributes(b.pair->qp_num));
    b.Start(b.Attributes(a.pair->qp_num));
    ASSERT_EQ(ibv_query_ece(a.pair, &ece), 0);
    EXPECT_EQ(ece.options, 0x10000002U);
    EXPECT_EQ(a.Do(IBV_WR_RDMA_WRITE, a.Part(0, 8), b.card()),
              both ? IBV_WC_SUCCESS : IBV_WC_RETRY_EXC_ERR);
    ++ece.vendor_id;
    EXPECT_EQ(ibv_set_ece(a.pair, &ece), EINVAL);
  }
}

}  // namespace
}  // namespace fenceline::test
