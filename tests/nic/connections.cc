// The connection manager, where soft-RoCE cannot show the same. Some cases need a fault plan.
#include <fcntl.h>
#include <sys/resource.h>

#include <array>
#include <list>

#include "tests/nic/cm_rig.h"

namespace fenceline::test {
namespace {

sockaddr_in Ipv4(const char* text, uint16_t port = 0) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {inet_addr(text)}};
}

TEST(Connections, EachNicHasAnAddressAndNoOtherMachineIsReached) {
  const Party first;
  const Party second;
  ASSERT_EQ(first.Bind(Ipv4("127.0.0.1")), 0);
  ASSERT_EQ(second.Bind(Ipv4("127.0.0.2", first.port())), 0);
  EXPECT_EQ(ibv_get_device_index(first.id->verbs->device), 0);
  EXPECT_EQ(ibv_get_device_index(second.id->verbs->device), 1);
  // It is kept for documentation, and the NIC sends nothing there.
  sockaddr_in far = Ipv4("203.0.113.77", 7);
  const Party client;
  EXPECT_EQ(client.Bind(far), EADDRNOTAVAIL);
  ASSERT_EQ(rdma_resolve_addr(client.id, nullptr, reinterpret_cast<sockaddr*>(&far), 100), 0);
  client.Expect(RDMA_CM_EVENT_ADDR_ERROR, -EHOSTUNREACH);
}

TEST(Connections, CallersBeyondTheBacklogWaitAndIdsTakeNoDescriptorsOfTheProgram) {
  rlimit limit{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
  limit.rlim_cur = 300;
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
  const Party listener;
  const Party clients;
  sockaddr_in address = NicAddress(listener.Listen(2));
  std::array<rdma_cm_id*, 400> ids{};
  for (uint32_t number = 1; rdma_cm_id * &id : ids) {
    ASSERT_EQ(rdma_create_id(clients.channel, &id, nullptr, RDMA_PS_TCP), 0);
    ASSERT_EQ(rdma_resolve_addr(id, nullptr, reinterpret_cast<sockaddr*>(&address), 100), 0);
    clients.Expect(RDMA_CM_EVENT_ADDR_RESOLVED);
    ASSERT_EQ(rdma_resolve_route(id, 100), 0);
    clients.Expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
    rdma_conn_param parameters{.qp_num = number++};
    ASSERT_EQ(rdma_connect(id, &parameters), 0);
  }
  EXPECT_LT(dup(0), 300);
  for (size_t i = 0; i < ids.size(); ++i) {
    rdma_destroy_id(listener.Expect(RDMA_CM_EVENT_CONNECT_REQUEST).id);
    rdma_destroy_id(clients.Expect(RDMA_CM_EVENT_REJECTED, 28).id);
  }
}

TEST(Connections, AGroupReachesItsMembersUntilTheyLeave) {
  sockaddr_in group = Ipv4("239.1.2.3");
  auto* name = reinterpret_cast<sockaddr*>(&group);
  std::list<Party> members;
  CmEvent joined;
  for (const char* address : {"127.0.0.1", "127.0.0.2"}) {
    Party& member = members.emplace_back(RDMA_PS_UDP);
    ASSERT_EQ(member.Bind(Ipv4(address)), 0);
    member.MakePair();
    for (int i = 0; i < 2; ++i) member.Receive();
    ASSERT_EQ(rdma_join_multicast(member.id, name, nullptr), 0);
    joined = member.Expect(RDMA_CM_EVENT_MULTICAST_JOIN);
  }
  members.back().Send("both", joined.param.ud);
  for (const Party& member : members) EXPECT_EQ(member.Received(), "both");
  EXPECT_EQ(ibv_destroy_qp(members.back().id->qp), EBUSY);
  ASSERT_EQ(rdma_leave_multicast(members.back().id, name), 0);
  members.back().Send("one", joined.param.ud);
  EXPECT_EQ(members.front().Received(), "one");
  ibv_wc entry{};
  EXPECT_EQ(ibv_poll_cq(members.back().id->recv_cq, 1, &entry), 0);
  EXPECT_EQ(rdma_leave_multicast(members.front().id, name), 0);
}

TEST(Connections, AThreadThatWaitsCanBeCancelled) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "ASan trips over the stack that a cancelled thread has left poisoned";
#endif
  Party party;
  End end;
  const auto cancel = [](void* (*wait)(void*), void* with) {
    pthread_t thread{};
    void* result = nullptr;
    ASSERT_EQ(pthread_create(&thread, nullptr, wait, with) + pthread_cancel(thread) +
                  pthread_join(thread, &result),
              0);
    EXPECT_EQ(result, PTHREAD_CANCELED);
  };
  cancel(
      [](void* channel) -> void* {
        rdma_cm_event* event = nullptr;
        rdma_get_cm_event(static_cast<rdma_event_channel*>(channel), &event);
        return nullptr;
      },
      party.channel);
  cancel(
      [](void* channel) -> void* {
        ibv_cq* queue = nullptr;
        ibv_get_cq_event(static_cast<ibv_comp_channel*>(channel), &queue, &channel);
        return nullptr;
      },
      end.channel);
  cancel(
      [](void* /*nothing*/) -> void* {
        while (true) close(open("/dev/null", O_RDONLY | O_CLOEXEC));
      },
      nullptr);
}

TEST(ConnectionFaults, TheFirstIsRejectedAndTheSecondLost) {
  const Party listener;
  listener.Listen();
  for (const auto& [type, status] :
       {std::pair(RDMA_CM_EVENT_REJECTED, 28), {RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT}}) {
    Party client;
    client.Route(listener.port());
    ASSERT_EQ(rdma_connect(client.id, nullptr), 0);
    client.Expect(type, status);
    EXPECT_FALSE(listener.HasEvent());
  }
  Party client;
  Connect(listener, client);
}

TEST(ConnectionFaults, BothEndsHearOfADisconnect) {
  const Party listener;
  listener.Listen();
  Party client;
  const std::unique_ptr<Party> server = Connect(listener, client);
  server->Receive();
  client.Send("hello");
  client.Expect(RDMA_CM_EVENT_DISCONNECTED);
  server->Expect(RDMA_CM_EVENT_DISCONNECTED);
  EXPECT_EQ(rdma_disconnect(client.id) + rdma_disconnect(server->id), 0);
}

TEST(ConnectionFaults, ARemovedNicTakesItsIdsAndComesBackAsANewDevice) {
  const Party listener;
  ASSERT_EQ(rdma_listen(listener.id, 0), 0);
  {
    Party client;
    const std::unique_ptr<Party> server = Connect(listener, client);
    ibv_send_wr request{.opcode = IBV_WR_RDMA_WRITE};
    ibv_send_wr* refused = nullptr;
    ASSERT_EQ(ibv_post_send(client.id->qp, &request, &refused), 0);
    client.Expect(RDMA_CM_EVENT_DEVICE_REMOVAL);
    server->Expect(RDMA_CM_EVENT_DEVICE_REMOVAL);
  }
  EXPECT_TRUE(Eventually([] { return Party().Bind(Ipv4("127.0.0.1")) == 0; }));
  Party client;
  const std::unique_ptr<Party> server = Connect(listener, client);
  server->Receive();
  client.Send("again");
  EXPECT_EQ(server->Received(), "again");
}

}  // namespace
}  // namespace fenceline::test
