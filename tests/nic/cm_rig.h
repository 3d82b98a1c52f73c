// Plain librdmacm, as any program would use it.
#pragma once

#include <arpa/inet.h>
#include <rdma/rdma_cma.h>

#include <memory>

#include "tests/nic/verbs_rig.h"

namespace fenceline::test {

// That of the first NIC's IPv4 GID, as soft-RoCE takes no other. InfiniBand has none.
inline sockaddr_in NicAddress(uint16_t port = 0) {
  sockaddr_in address{
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const End end;
  ibv_gid gid{};
  if (ibv_query_gid(end.context, 1, end.Ipv4Gid(), &gid) == 0 && gid.raw[11] == 0xff &&
      gid.raw[0] == 0) {
    std::memcpy(&address.sin_addr, &gid.raw[12], sizeof address.sin_addr);
  }
  return address;
}

struct CmEvent {
  rdma_cm_event_type type = RDMA_CM_EVENT_ADDR_CHANGE;
  int status = 0;
  rdma_cm_id* id = nullptr;
  std::string data;
  decltype(rdma_cm_event::param) param{};
};

// An id with a channel of its own, and perhaps a queue pair and memory.
struct Party {
  explicit Party(rdma_port_space space = RDMA_PS_TCP) {
    EXPECT_EQ(rdma_create_id(channel, &id, this, space), 0);
  }
  explicit Party(const CmEvent& request) : id(request.id) {
    EXPECT_EQ(rdma_migrate_id(id, channel), 0);
  }
  Party(const Party&) = delete;
  Party& operator=(const Party&) = delete;
  ~Party() {
    Destroy();
    rdma_destroy_event_channel(channel);
  }

  void Destroy() {
    if (id != nullptr && id->qp != nullptr) rdma_destroy_qp(id);
    if (region != nullptr) ibv_dereg_mr(std::exchange(region, nullptr));
    EXPECT_EQ(id != nullptr ? rdma_destroy_id(std::exchange(id, nullptr)) : 0, 0);
  }

  bool HasEvent(int milliseconds = 0) const {
    pollfd readable{.fd = channel->fd, .events = POLLIN};
    return poll(&readable, 1, milliseconds) == 1;
  }

  CmEvent Next() const {
    rdma_cm_event* event = nullptr;
    if (!HasEvent(60'000) || rdma_get_cm_event(channel, &event) != 0) return {};
    const auto* data = static_cast<const char*>(event->param.conn.private_data);
    CmEvent copy{event->event, event->status, event->id,
                 std::string(data, data + event->param.conn.private_data_len), event->param};
    rdma_ack_cm_event(event);
    return copy;
  }

  CmEvent Expect(rdma_cm_event_type type, int status = 0) const {
    CmEvent event = Next();
    EXPECT_STREQ(rdma_event_str(event.type), rdma_event_str(type));
    EXPECT_EQ(event.status, status);
    return event;
  }

  int Bind(sockaddr_in address) const {
    return rdma_bind_addr(id, reinterpret_cast<sockaddr*>(&address)) == 0 ? 0 : errno;
  }

  uint16_t port() const { return ntohs(rdma_get_src_port(id)); }

  uint16_t Listen(int backlog = 0) const {
    EXPECT_EQ(Bind(NicAddress()), 0);
    EXPECT_EQ(rdma_listen(id, backlog), 0);
    return port();
  }

  void Route(uint16_t port) {
    sockaddr_in address = NicAddress(port);
    ASSERT_EQ(rdma_resolve_addr(id, nullptr, reinterpret_cast<sockaddr*>(&address), 5000), 0);
    Expect(RDMA_CM_EVENT_ADDR_RESOLVED);
    ASSERT_EQ(rdma_resolve_route(id, 5000), 0);
    Expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
    MakePair();
  }

  void MakePair() {
    ibv_qp_init_attr initial{.cap = {16, 16, 1, 1, 0}, .qp_type = id->qp_type, .sq_sig_all = 1};
    ASSERT_EQ(rdma_create_qp(id, nullptr, &initial), 0);
    region = ibv_reg_mr(id->pd, bytes.data(), bytes.size(), kAllAccess);
  }

  ibv_qp_attr PairAttributes() const {
    ibv_qp_attr attributes{};
    ibv_qp_init_attr initial{};
    EXPECT_EQ(ibv_query_qp(id->qp, &attributes, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_TIMEOUT,
                           &initial),
              0);
    return attributes;
  }

  void Receive() {
    ibv_sge part{reinterpret_cast<uintptr_t>(bytes.data()), 1024, region->lkey};
    ibv_recv_wr request{.sg_list = &part, .num_sge = 1};
    ibv_recv_wr* refused = nullptr;
    ASSERT_EQ(ibv_post_recv(id->qp, &request, &refused), 0);
  }

  // A datagram goes where `to` says.
  void Send(const std::string& text, rdma_ud_param to = {}) {
    ibv_sge part{reinterpret_cast<uintptr_t>(&bytes[2048]),
                 static_cast<uint32_t>(text.copy(&bytes[2048], 100)), region->lkey};
    ibv_send_wr request{.sg_list = &part, .num_sge = 1, .opcode = IBV_WR_SEND};
    if (to.qp_num != 0) request.wr.ud = {ibv_create_ah(id->pd, &to.ah_attr), to.qp_num, to.qkey};
    ibv_send_wr* refused = nullptr;
    ASSERT_EQ(ibv_post_send(id->qp, &request, &refused), 0);
    ibv_wc entry{};
    EXPECT_TRUE(Eventually([&] { return ibv_poll_cq(id->send_cq, 1, &entry) == 1; }));
    EXPECT_EQ(entry.status, IBV_WC_SUCCESS);
    if (to.qp_num != 0) ibv_destroy_ah(request.wr.ud.ah);
  }

  std::string Received() const {
    ibv_wc entry{};
    EXPECT_TRUE(Eventually([&] { return ibv_poll_cq(id->recv_cq, 1, &entry) == 1; }));
    return bytes.substr(0, entry.byte_len)
        .substr(id->qp_type == IBV_QPT_UD && entry.byte_len > 0 ? 40 : 0);
  }

  rdma_event_channel* channel = rdma_create_event_channel();
  rdma_cm_id* id = nullptr;
  std::string bytes = std::string(4096, '\0');
  ibv_mr* region = nullptr;
};

// Returns the server's end.
inline std::unique_ptr<Party> Connect(const Party& listener, Party& client) {
  client.Route(listener.port());
  EXPECT_EQ(rdma_connect(client.id, nullptr), 0);
  auto server = std::make_unique<Party>(listener.Expect(RDMA_CM_EVENT_CONNECT_REQUEST));
  server->MakePair();
  EXPECT_EQ(rdma_accept(server->id, nullptr), 0);
  client.Expect(RDMA_CM_EVENT_ESTABLISHED);
  server->Expect(RDMA_CM_EVENT_ESTABLISHED);
  return server;
}

}  // namespace fenceline::test
