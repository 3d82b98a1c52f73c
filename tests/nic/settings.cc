// What a kind's settings change. settings_test.cc names the NIC for each case.
#include <infiniband/efadv.h>
#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <future>

#include "tests/nic/verbs_rig.h"

namespace fenceline::test {
namespace {

constexpr size_t kPage = 4096;

// Zero, or why it cannot be registered now.
int TryToRegister(End& end, size_t bytes, int access = 0) {
  ibv_mr* region = ibv_reg_mr(end.domain, end.bytes.data(), bytes, access);
  return region == nullptr ? errno : ibv_dereg_mr(region);
}

void ExpectEfa(uint32_t part, uint32_t capabilities, int read_error) {
  End end(kPage, 255, IBV_ACCESS_LOCAL_WRITE);
  ibv_device_attr device{};
  efadv_device_attr efa{};
  ASSERT_EQ(ibv_query_device(end.context, &device), 0);
  ASSERT_EQ(efadv_query_device(end.context, &efa, sizeof efa), 0);
  EXPECT_EQ(device.vendor_part_id, part);
  EXPECT_EQ(efa.device_caps, capabilities);
  EXPECT_EQ(TryToRegister(end, 8, IBV_ACCESS_REMOTE_READ), read_error);
  EXPECT_EQ(TryToRegister(end, 8, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE), EOPNOTSUPP);
  ibv_qp_init_attr_ex initial = end.Initial(IBV_QPT_DRIVER);
  initial.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
  efadv_qp_init_attr direct{.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};
  initial.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE;
  EXPECT_EQ(efadv_create_qp_ex(end.context, &initial, &direct, sizeof direct), nullptr);
  initial.send_ops_flags = IBV_QP_EX_WITH_RDMA_READ;
  end.pair = efadv_create_qp_ex(end.context, &initial, &direct, sizeof direct);
  EXPECT_EQ(end.pair == nullptr ? errno : 0, read_error);
}

TEST(Settings, EfaWithReadAlone) { ExpectEfa(0xefa1, 7, 0); }
TEST(Settings, EfaWithNoRdma) { ExpectEfa(0xefa0, 6, EOPNOTSUPP); }

TEST(Settings, EachRegistrationCountsAgainstAHundredPages) {
  End end(60 * kPage, 255, 0);
  EXPECT_EQ(TryToRegister(end, 41 * kPage), ENOMEM);
  for (int i = 0; i < 3; ++i) EXPECT_EQ(TryToRegister(end, 38 * kPage), 0);
}

// As an ordinary user whose hard limit is that.
void LimitLockedMemory(rlim_t bytes) {
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3, .pid = 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> none{};
  const rlimit limit{bytes, bytes};
  ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
  ASSERT_EQ(syscall(SYS_capset, &header, none.data()), 0);
}

TEST(Settings, EachRegistrationButADmaBufIsLockedMemory) {
  LimitLockedMemory(1 << 20);
  End end(600 << 10, 255, 0);
  EXPECT_EQ(TryToRegister(end, 600 << 10), ENOMEM);
  for (int i = 0; i < 3; ++i) EXPECT_EQ(TryToRegister(end, 200 << 10), 0);
  const int file = memfd_create("dma-buf", MFD_CLOEXEC);
  ASSERT_EQ(ftruncate(file, 2 << 20), 0);
  ibv_mr* region = ibv_reg_dmabuf_mr(end.domain, 0, 2 << 20, 0, file, 0);
  ASSERT_NE(region, nullptr);
  EXPECT_EQ(ibv_dereg_mr(region) + close(file), 0);
  LimitLockedMemory(0);
  EXPECT_EQ(TryToRegister(end, 1), EPERM);
}

TEST(Settings, ALowLimitIsLifted) {
  LimitLockedMemory(1 << 20);
  EXPECT_NE(End(2 << 20).region, nullptr);
}

TEST(Settings, TheKernelsLimitIsLifted) {
  LimitLockedMemory(8 << 20);
  End end(9 << 20);
  EXPECT_EQ(TryToRegister(end, 9 << 20), 0);
}

TEST(Settings, TheKernelsLimitHolds) {
  LimitLockedMemory(8 << 20);
  EXPECT_EQ(End(9 << 20).region, nullptr);
}

// At 1,000 s for each GB it outlasts the test, which ends without it.
TEST(Settings, TrafficGoesOnDuringARegistration) {
  End a(8);
  End b(8);
  Join(a, b);
  constexpr size_t kBytes = 200 << 20;
  void* memory = mmap(nullptr, kBytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::packaged_task<ibv_mr*()> task(
      [memory, domain = ibv_alloc_pd(a.context)] { return ibv_reg_mr(domain, memory, kBytes, 0); });
  const std::future<ibv_mr*> region = task.get_future();
  std::thread(std::move(task)).detach();
  for (int i = 0; i < 20; ++i) {
    ASSERT_EQ(region.wait_for(10ms), std::future_status::timeout);
    ASSERT_EQ(a.Do(IBV_WR_RDMA_WRITE, a.Part(0, 8), b.card()), IBV_WC_SUCCESS);
  }
}

TEST(Settings, ACommandTakesTwentyMilliseconds) {
  End end;
  const auto start = std::chrono::steady_clock::now();
  end.Create();
  EXPECT_GE(std::chrono::steady_clock::now() - start, 20ms);
}

TEST(Settings, NoSharedReceiveQueue) {
  End end;
  ibv_device_attr device{};
  ASSERT_EQ(ibv_query_device(end.context, &device), 0);
  EXPECT_EQ(device.max_srq, 0);
  end.Share();
  EXPECT_EQ(end.shared == nullptr ? errno : 0, EOPNOTSUPP);
}

TEST(Settings, PacketsBeyondAnMtuOf512AreLost) {
  End a;
  End b;
  Join(a, b);
  ibv_port_attr port{};
  ASSERT_EQ(ibv_query_port(a.context, 1, &port), 0);
  EXPECT_EQ(port.active_mtu, IBV_MTU_512);
  EXPECT_EQ(a.Do(IBV_WR_RDMA_WRITE, a.Part(0, 512), b.card()), IBV_WC_SUCCESS);
  EXPECT_EQ(a.Do(IBV_WR_RDMA_WRITE, a.Part(0, 513), b.card()), IBV_WC_RETRY_EXC_ERR);
}

TEST(Settings, ThePortIsInfiniBand) {
  const End end;
  ibv_port_attr port{};
  ASSERT_EQ(ibv_query_port(end.context, 1, &port), 0);
  EXPECT_EQ(port.link_layer, IBV_LINK_LAYER_INFINIBAND);
  EXPECT_EQ(port.lid, 1);
}

}  // namespace
}  // namespace fenceline::test
