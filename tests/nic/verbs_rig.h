// Plain verbs, as any program would use them. Nothing here knows that the NIC is virtual.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <infiniband/verbs.h>
#include <poll.h>

#include <chrono>
#include <cstring>
#include <functional>
#include <string>
#include <thread>
#include <vector>

namespace fenceline::test {

using namespace std::chrono_literals;

inline constexpr int kAllAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                  IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
inline constexpr int kToInit = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT;

inline bool Eventually(const std::function<bool()>& done) {
  const auto limit = std::chrono::steady_clock::now() + 60s;
  while (!done()) {
    if (std::chrono::steady_clock::now() > limit) return false;
    std::this_thread::sleep_for(50us);
  }
  return true;
}

// What a peer must know.
struct Card {
  uint32_t number = 0;
  uint32_t key = 0;
  uint64_t address = 0;
};

// A context with one queue, one region and the pairs that were made on them.
struct End {
  explicit End(size_t size = 1 << 16, int entries = 255, int access = kAllAccess)
      : bytes(size, '\0') {
    ibv_device** devices = ibv_get_device_list(nullptr);
    context = ibv_open_device(devices[0]);
    ibv_free_device_list(devices);
    domain = ibv_alloc_pd(context);
    channel = ibv_create_comp_channel(context);
    queue = ibv_create_cq(context, entries, this, channel, 0);
    region = ibv_reg_mr(domain, bytes.data(), size, access);
  }
  End(const End&) = delete;
  End& operator=(const End&) = delete;

  ~End() {
    EXPECT_EQ(pair != nullptr ? ibv_destroy_qp(pair) : 0, 0);
    EXPECT_EQ(shared != nullptr ? ibv_destroy_srq(shared) : 0, 0);
    EXPECT_EQ(handle != nullptr ? ibv_destroy_ah(handle) : 0, 0);
    EXPECT_EQ(region != nullptr ? ibv_dereg_mr(region) : 0, 0);
    EXPECT_EQ(ibv_destroy_cq(queue) + ibv_destroy_comp_channel(channel), 0);
    EXPECT_EQ(ibv_dealloc_pd(domain) + ibv_close_device(context), 0);
  }

  ibv_qp_init_attr_ex Initial(ibv_qp_type type) const {
    return {.send_cq = queue,
            .recv_cq = queue,
            .srq = shared,
            .cap = {64, 64, 2, 2, 32},
            .qp_type = type,
            .comp_mask = IBV_QP_INIT_ATTR_PD,
            .pd = domain};
  }

  Card Create(ibv_qp_type type = IBV_QPT_RC) {
    ibv_qp_init_attr_ex initial = Initial(type);
    pair = ibv_create_qp_ex(context, &initial);
    return card();
  }

  void Share() {
    ibv_srq_init_attr initial{.attr = {.max_wr = 16, .max_sge = 1}};
    shared = ibv_create_srq(domain, &initial);
  }

  Card card() const {
    return {pair->qp_num, region->rkey, reinterpret_cast<uintptr_t>(bytes.data())};
  }

  // The attributes of every transition. All NICs of that number have one address.
  ibv_qp_attr Attributes(uint32_t peer = 0) const {
    ibv_qp_attr all{.path_mtu = IBV_MTU_1024,
                    .qkey = 7,
                    .dest_qp_num = peer,
                    .qp_access_flags = kAllAccess,
                    .max_rd_atomic = 1,
                    .max_dest_rd_atomic = 1,
                    .min_rnr_timer = 1,
                    .port_num = 1,
                    .timeout = 10,
                    .retry_cnt = 2,
                    .rnr_retry = 2};
    all.ah_attr = {.dlid = 1, .is_global = 1, .port_num = 1};
    all.ah_attr.grh.sgid_index = gid;
    all.ah_attr.grh.hop_limit = 1;
    ibv_query_gid(context, 1, gid, &all.ah_attr.grh.dgid);
    return all;
  }

  // The last index that has one, or else the first.
  int Ipv4Gid() const {
    int index = 3;
    for (ibv_gid found{};
         index > 0 && (ibv_query_gid(context, 1, index, &found) != 0 || found.raw[10] != 0xff);)
      --index;
    return index;
  }

  int Modify(ibv_qp_attr attributes, ibv_qp_state state, int mask = 0) const {
    attributes.qp_state = state;
    return ibv_modify_qp(pair, &attributes, IBV_QP_STATE | mask);
  }

  void Start(const ibv_qp_attr& all) {
    const bool reliable = pair->qp_type == IBV_QPT_RC;
    const bool connected = reliable || pair->qp_type == IBV_QPT_UC;
    const int path = connected ? IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN : 0;
    const int retries =
        IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    EXPECT_EQ(Modify(all, IBV_QPS_INIT, kToInit | (connected ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY)),
              0);
    EXPECT_EQ(Modify(all, IBV_QPS_RTR,
                     path | (reliable ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0)),
              0);
    EXPECT_EQ(Modify(all, IBV_QPS_RTS, IBV_QP_SQ_PSN | (reliable ? retries : 0)), 0);
    if (!connected) Address();
  }

  void Address() {
    ibv_ah_attr address = Attributes().ah_attr;
    if (handle == nullptr) handle = ibv_create_ah(domain, &address);
  }

  ibv_sge Part(size_t offset, size_t size) const {
    return {reinterpret_cast<uintptr_t>(bytes.data()) + offset, static_cast<uint32_t>(size),
            region->lkey};
  }

  int Post(ibv_wr_opcode opcode, ibv_sge part, const Card& peer = {},
           unsigned flags = IBV_SEND_SIGNALED) {
    ibv_send_wr request{
        .wr_id = ++posted, .sg_list = &part, .num_sge = 1, .opcode = opcode, .send_flags = flags};
    request.wr.rdma = {peer.address, peer.key};
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) request.wr.atomic = {peer.address, 1, 0, peer.key};
    if (handle != nullptr && opcode == IBV_WR_SEND) request.wr.ud = {handle, peer.number, 7};
    ibv_send_wr* refused = nullptr;
    return ibv_post_send(pair, &request, &refused);
  }

  int Receive(ibv_sge part) const {
    ibv_recv_wr request{.wr_id = 1000, .sg_list = &part, .num_sge = 1};
    ibv_recv_wr* refused = nullptr;
    return shared != nullptr ? ibv_post_srq_recv(shared, &request, &refused)
                             : ibv_post_recv(pair, &request, &refused);
  }

  ibv_wc Next() const {
    ibv_wc entry{.status = IBV_WC_FATAL_ERR};
    EXPECT_TRUE(Eventually([&] { return ibv_poll_cq(queue, 1, &entry) != 0; }));
    return entry;
  }

  ibv_wc_status Do(ibv_wr_opcode opcode, ibv_sge part, const Card& peer = {}) {
    EXPECT_EQ(Post(opcode, part, peer), 0);
    return Next().status;
  }

  ibv_qp_state State() const {
    ibv_qp_attr attributes{};
    ibv_qp_init_attr initial{};
    ibv_query_qp(pair, &attributes, IBV_QP_STATE, &initial);
    return attributes.qp_state;
  }

  ibv_event_type NextEvent() const {
    pollfd readable{.fd = context->async_fd, .events = POLLIN};
    ibv_async_event event{};
    if (poll(&readable, 1, 60'000) != 1 || ibv_get_async_event(context, &event) != 0)
      return IBV_EVENT_DEVICE_FATAL;
    ibv_ack_async_event(&event);
    return event.event_type;
  }

  std::string bytes;
  ibv_context* context = nullptr;
  ibv_pd* domain = nullptr;
  ibv_comp_channel* channel = nullptr;
  ibv_cq* queue = nullptr;
  ibv_mr* region = nullptr;
  ibv_srq* shared = nullptr;
  ibv_qp* pair = nullptr;
  ibv_ah* handle = nullptr;
  uint64_t posted = 0;
  int gid = 0;
};

inline void Join(End& a, End& b, ibv_qp_type type = IBV_QPT_RC) {
  a.Create(type);
  b.Create(type);
  a.Start(a.Attributes(b.pair->qp_num));
  b.Start(b.Attributes(a.pair->qp_num));
}

}  // namespace fenceline::test
