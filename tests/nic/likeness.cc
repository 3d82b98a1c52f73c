// What the virtual NIC and soft-RoCE must both do. `ci/test --rxe` runs these same cases there.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <csignal>

#include "tests/nic/cm_rig.h"

namespace fenceline::test {
namespace {

bool IsLikeSoftRoce(const End& end) {
  const std::string_view name = end.context->device->name;
  return name == "rxe0" || name == "vroce0";
}

void JoinOverIpv4(End& a, End& b, ibv_qp_type type = IBV_QPT_RC) {
  a.gid = b.gid = a.Ipv4Gid();
  Join(a, b, type);
}

TEST(Likeness, ARegionOfNoBytesIsRefusedOnlyAtAPageBoundary) {
  const End a;
  auto* page =
      static_cast<char*>(mmap(nullptr, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  EXPECT_EQ(ibv_reg_mr(a.domain, page, 0, 0), nullptr);
  EXPECT_EQ(errno, EINVAL);
  ibv_mr* within = ibv_reg_mr(a.domain, page + 1, 0, 0);
  ASSERT_NE(within, nullptr);
  EXPECT_EQ(ibv_dereg_mr(within) + munmap(page, 4096), 0);
}

TEST(Likeness, AReadsLocalKeyMattersOnlyWhenDataReturns) {
  for (const bool is_remote_key_bad : {true, false}) {
    End a;
    End b;
    JoinOverIpv4(a, b);
    ibv_sge part = a.Part(0, 8);
    Card target = b.card();
    part.lkey ^= 0x550000;
    if (is_remote_key_bad) target.key ^= 0x550000;
    EXPECT_EQ(a.Do(IBV_WR_RDMA_READ, part, target),
              is_remote_key_bad ? IBV_WC_REM_ACCESS_ERR : IBV_WC_LOC_PROT_ERR);
    EXPECT_TRUE(
        Eventually([&] { return b.State() == (is_remote_key_bad ? IBV_QPS_ERR : IBV_QPS_RTS); }));
  }
}

TEST(Likeness, ADatagramOverTheMtuIsNotSent) {
  End a;
  End b;
  JoinOverIpv4(a, b, IBV_QPT_UD);
  ASSERT_EQ(b.Receive(b.Part(0, 8192)), 0);
  EXPECT_EQ(a.Do(IBV_WR_SEND, a.Part(0, 4097), b.card()),
            IsLikeSoftRoce(a) ? IBV_WC_SUCCESS : IBV_WC_LOC_LEN_ERR);
  EXPECT_EQ(a.State(), IsLikeSoftRoce(a) ? IBV_QPS_RTS : IBV_QPS_SQE);
  ASSERT_EQ(IsLikeSoftRoce(a) ? 0 : a.Modify({}, IBV_QPS_RTS), 0);
  EXPECT_EQ(a.Do(IBV_WR_SEND, a.Part(0, 5), b.card()), IBV_WC_SUCCESS);
  EXPECT_EQ(b.Next().byte_len, 45U);
}

TEST(Likeness, ABadBindFailsAtTheCallOrInItsCompletion) {
  End a(4096, 255, kAllAccess | IBV_ACCESS_MW_BIND);
  End b;
  JoinOverIpv4(a, b);
  ibv_mw* window = ibv_alloc_mw(a.domain, IBV_MW_TYPE_1);
  ASSERT_NE(window, nullptr);
  ibv_mw_bind bind{.send_flags = IBV_SEND_SIGNALED,
                   .bind_info = {a.region, a.card().address, 64, IBV_ACCESS_ZERO_BASED}};
  EXPECT_EQ(ibv_bind_mw(a.pair, window, &bind), EINVAL);
  bind.bind_info = {a.region, a.card().address, 8192, IBV_ACCESS_REMOTE_READ};
  ASSERT_EQ(ibv_bind_mw(a.pair, window, &bind), 0);
  EXPECT_EQ(a.Next().status, IsLikeSoftRoce(a) ? IBV_WC_WR_FLUSH_ERR : IBV_WC_MW_BIND_ERR);
  EXPECT_EQ(ibv_dealloc_mw(window), 0);
}

TEST(Likeness, AGarbledHandleDestroysNothing) {
  End a;
  End b;
  JoinOverIpv4(a, b);
  const auto garbled = [](auto* object, auto destroy) {
    object->handle ^= 0x5500;
    const int error = destroy(object);
    object->handle ^= 0x5500;
    return error;
  };
  EXPECT_EQ(garbled(a.pair, ibv_destroy_qp), ENOENT);
  EXPECT_EQ(garbled(a.region, ibv_dereg_mr), ENOENT);
  EXPECT_EQ(garbled(a.queue, ibv_destroy_cq), ENOENT);
  EXPECT_EQ(garbled(a.domain, ibv_dealloc_pd), ENOENT);
  EXPECT_EQ(a.Do(IBV_WR_RDMA_WRITE, a.Part(0, 8), b.card()), IBV_WC_SUCCESS);
  EXPECT_EQ(close(dup(a.context->cmd_fd)), 0);
}

TEST(Likeness, AConnectionAgreesOnItsAttributesAndPadsPrivateData) {
  const Party listener;
  Party client;
  client.Route(listener.Listen());
  EXPECT_EQ(client.PairAttributes().qp_access_flags, 0U);
  const std::string text(200, 'x');
  rdma_conn_param asked{text.data(), 57, 2, 3, 0, 5, 4};
  EXPECT_EQ(rdma_connect(client.id, &asked) == 0 ? 0 : errno, EINVAL);
  asked.private_data_len = 3;
  ASSERT_EQ(rdma_connect(client.id, &asked), 0);
  const CmEvent request = listener.Expect(RDMA_CM_EVENT_CONNECT_REQUEST);
  EXPECT_EQ(request.data, "xxx" + std::string(53, '\0'));
  EXPECT_EQ(request.param.conn.responder_resources, 3);
  EXPECT_EQ(request.param.conn.initiator_depth, 2);
  Party server(request);
  EXPECT_EQ(rdma_get_dst_port(server.id), rdma_get_src_port(client.id));
  server.MakePair();
  server.Receive();
  rdma_conn_param granted{text.data(), 196, 2, 2, 0, 1, 6};
  ASSERT_EQ(rdma_accept(server.id, &granted), 0);
  EXPECT_EQ(client.Expect(RDMA_CM_EVENT_ESTABLISHED).data, text.substr(4));
  server.Expect(RDMA_CM_EVENT_ESTABLISHED);
  const ibv_qp_attr active = client.PairAttributes();
  const ibv_qp_attr passive = server.PairAttributes();
  EXPECT_EQ(std::tuple(active.retry_cnt, active.rnr_retry, active.max_rd_atomic),
            std::tuple(5, 6, 2));
  EXPECT_EQ(std::tuple(passive.retry_cnt, passive.rnr_retry, passive.min_rnr_timer),
            std::tuple(5, 4, 0));
  EXPECT_EQ(passive.qp_access_flags & kAllAccess, unsigned{kAllAccess & ~IBV_ACCESS_LOCAL_WRITE});
  client.Send("hello");
  EXPECT_EQ(server.Received(), "hello");
}

TEST(Likeness, ARejectionSaysWho) {
  Party listener;
  const uint16_t port = listener.Listen();
  for (const bool is_explicit : {true, false}) {
    Party client;
    client.Route(port);
    ASSERT_EQ(rdma_connect(client.id, nullptr), 0);
    Party server(listener.Expect(RDMA_CM_EVENT_CONNECT_REQUEST));
    if (is_explicit) rdma_reject(server.id, "no", 2);
    server.Destroy();
    EXPECT_EQ(client.Expect(RDMA_CM_EVENT_REJECTED, 28).data,
              (is_explicit ? "no" : std::string(2, '\0')) + std::string(146, '\0'));
  }
  listener.Destroy();
  Party late;
  late.Route(port);
  ASSERT_EQ(rdma_connect(late.id, nullptr), 0);
  late.Expect(RDMA_CM_EVENT_REJECTED, 8);
}

TEST(Likeness, ADisconnectEndsOnlyWhenThePeerHasAnswered) {
  const Party listener;
  listener.Listen();
  for (const bool peer_destroys : {false, true}) {
    Party client;
    const std::unique_ptr<Party> server = Connect(listener, client);
    ASSERT_EQ(rdma_disconnect(client.id), 0);
    server->Expect(RDMA_CM_EVENT_DISCONNECTED);
    EXPECT_EQ(server->PairAttributes().qp_state, IBV_QPS_RTS);
    EXPECT_FALSE(client.HasEvent(20));
    peer_destroys ? server->Destroy() : void(rdma_disconnect(server->id));
    client.Expect(RDMA_CM_EVENT_DISCONNECTED);
    if (peer_destroys) continue;
    client.Expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
    server->Expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
  }
}

// The parent has used librdmacm before, so the child finds its context there.
TEST(Likeness, AForkedChildConnectsAndItsDeathDisconnects) {
  const Party listener;
  const uint16_t port = listener.Listen();
  // Soft-RoCE posts with a system call, which it refuses to a child.
  const bool may_send = std::string_view(listener.id->verbs->device->name) != "rxe0";
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);
    Party client;
    client.Route(port);
    rdma_connect(client.id, nullptr);
    client.Next();
    if (may_send) client.Send("hello");
    pause();
  }
  Party server(listener.Expect(RDMA_CM_EVENT_CONNECT_REQUEST));
  server.MakePair();
  server.Receive();
  ASSERT_EQ(rdma_accept(server.id, nullptr), 0);
  server.Expect(RDMA_CM_EVENT_ESTABLISHED);
  EXPECT_TRUE(!may_send || server.Received() == "hello");
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
  server.Expect(RDMA_CM_EVENT_DISCONNECTED);
  EXPECT_EQ(server.PairAttributes().qp_state, IBV_QPS_RTS);
}

TEST(Likeness, ADatagramPortGivesOutItsQueuePair) {
  Party listener(RDMA_PS_UDP);
  Party client(RDMA_PS_UDP);
  const uint16_t port = listener.Listen();
  client.Route(port);
  ASSERT_EQ(rdma_connect(client.id, nullptr), 0);
  const CmEvent request = listener.Expect(RDMA_CM_EVENT_CONNECT_REQUEST);
  EXPECT_EQ(request.data.size(), 180U);
  Party server(request);
  server.MakePair();
  server.Receive();
  ASSERT_EQ(rdma_accept(server.id, nullptr), 0);
  const CmEvent answer = client.Expect(RDMA_CM_EVENT_ESTABLISHED);
  EXPECT_EQ(answer.data.size(), 136U);
  EXPECT_EQ(answer.param.ud.qkey, 0x01234567U);
  client.Send("hello", answer.param.ud);
  EXPECT_EQ(server.Received(), "hello");
  EXPECT_FALSE(server.HasEvent());
  listener.Destroy();
  Party late(RDMA_PS_UDP);
  late.Route(port);
  ASSERT_EQ(rdma_connect(late.id, nullptr), 0);
  late.Expect(RDMA_CM_EVENT_UNREACHABLE, 1);
}

TEST(Likeness, AChannelIsReadableExactlyWhileEventsWait) {
  Party first;
  const Party second;
  ASSERT_EQ(fcntl(first.channel->fd, F_SETFL, O_NONBLOCK), 0);
  rdma_cm_event* none = nullptr;
  EXPECT_EQ(rdma_get_cm_event(first.channel, &none) == 0 ? 0 : errno, EAGAIN);
  sockaddr_in address = NicAddress(1);
  ASSERT_EQ(rdma_resolve_addr(first.id, nullptr, reinterpret_cast<sockaddr*>(&address), 5000), 0);
  EXPECT_TRUE(first.HasEvent(60'000));
  ASSERT_EQ(rdma_migrate_id(first.id, second.channel), 0);
  EXPECT_FALSE(first.HasEvent());
  EXPECT_TRUE(second.HasEvent());
  first.Destroy();
  EXPECT_FALSE(second.HasEvent());
}

TEST(Likeness, APortHasOneOwnerInItsSpace) {
  Party owner;
  const uint16_t port = owner.Listen();
  EXPECT_EQ(Party().Bind(NicAddress(port)), EADDRINUSE);
  EXPECT_NE(Party().Bind({.sin_family = AF_INET, .sin_port = htons(port)}), 0);
  EXPECT_EQ(Party(RDMA_PS_UDP).Bind(NicAddress(port)), 0);
  owner.Destroy();
  const Party wildcard;
  EXPECT_EQ(wildcard.Bind({.sin_family = AF_INET, .sin_port = htons(port)}), 0);
  EXPECT_EQ(wildcard.id->verbs, nullptr);
  EXPECT_NE(Party().Bind(NicAddress(port)), 0);
}

TEST(Likeness, AQueuePairHasOneConnection) {
  const Party listener;
  listener.Listen();
  Party client;
  const std::unique_ptr<Party> server = Connect(listener, client);
  Party second;
  second.Route(listener.port());
  rdma_destroy_qp(second.id);
  rdma_conn_param same{.qp_num = client.id->qp->qp_num};
  ASSERT_EQ(rdma_connect(second.id, &same), 0);
  second.Expect(RDMA_CM_EVENT_REJECTED, 10);
  client.Expect(RDMA_CM_EVENT_DISCONNECTED);
}

}  // namespace
}  // namespace fenceline::test
