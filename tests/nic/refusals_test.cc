// A NIC that refuses to free a key, or loses its port. A NIC's plan is its process's, so each case
// runs in a process of its own: this program again, under `fenceline exec`.
#include <fmt/core.h>

#include <filesystem>
#include <thread>

#include "tests/nic/on_nic.h"
#include "tests/support/bare.h"

namespace fenceline::test {
namespace {

constexpr const char* kDeviceVariable = "FENCELINE_TEST_REFUSING_DEVICE";
constexpr const char* kRefusal = "deregistration-error after=0 for=200ms";
// Two links say hello four times, and a window is bound. The next request would withdraw it.
constexpr const char* kFailedUnbind = "completion-error after=5 when=before";

class Refused : public BareDevices {
 protected:
  void SetUp() override {
    peer = &NewSide();
    owner = &NewSide();
    fenced = Connect(*peer, *owner);
    other = Connect(*peer, *owner);
    target = owner->Allocate("mine");
  }

  // A key serves any link of its device, so another link tells whether it is still valid.
  void ExpectDead(RemoteKey key) {
    const Segment copy = peer->Allocate(4);
    EXPECT_EQ(Await(*peer, Read(*peer, other.dialler, copy, key)), WorkError::kRemoteAccess);
    EXPECT_TRUE(IsZero(Text(copy)));
  }

  Side* peer = nullptr;
  Side* owner = nullptr;
  Link fenced;
  Link other;
  Segment target;
};

TEST_P(Refused, ARegistration) {
  target.region = owner->Register({.bytes = {target.data, 4}, .read_only = true}).value();
  const Granted grant = owner->Grant(fenced.acceptor, target, Rights::kRead);
  Fence(*owner, grant.id);
  ExpectDead(grant.key);
}

TEST_P(Refused, AWindow) {
  const Granted grant = owner->Grant(fenced.acceptor, target);
  Fence(*owner, grant.id);
  ExpectDead(grant.key);
}

TEST_P(Refused, AWindowThatWasFreedEarly) {
  const Granted first = owner->Grant(fenced.acceptor, target);
  Fence(*owner, first.id);
  for (int i = 0; i < 300; ++i) {
    const Granted next = owner->Grant(other.acceptor, target);
    ASSERT_NE(next.key.key >> 8, first.key.key >> 8) << "its tags would come round";
    owner->device->Revoke(next.id, Quiet::kYes);
    ASSERT_TRUE(RunUntil([&] { return owner->revoked.contains(next.id); }));
  }
}

TEST_P(Refused, APool) {
  target.region = owner->Register({.bytes = {target.data, 4}, .is_pool = true}).value();
  const Granted grant = owner->Grant(fenced.acceptor, target);
  Fence(*owner, grant.id);
  owner->Deregister(target.region);
  const Segment copy = peer->Allocate(4);
  WorkError error = WorkError::kNone;
  for (const TimePoint limit = Now() + kPatience; error == WorkError::kNone && Now() < limit;) {
    error = Await(*peer, Read(*peer, other.dialler, copy, grant.key));
  }
  EXPECT_EQ(error, WorkError::kRemoteAccess) << "it is still pinned";
}

TEST_P(Refused, AKeyThatLibfabricHasForgotten) {
  for (const bool is_pool : {false, true}) {
    target.region = owner->Register({.bytes = {target.data, 4}, .is_pool = is_pool}).value();
    const Granted grant = owner->Grant(fenced.acceptor, target);
    owner->device->Revoke(grant.id, is_pool ? Quiet::kNo : Quiet::kYes);
    Linger();
    EXPECT_FALSE(owner->revoked.contains(grant.id)) << is_pool;
  }
}

// A public link opens in two jobs. The poll that ends the first also reads the port's event.
TEST_P(Refused, ALinkThatIsOpening) {
  const Segment text = peer->Allocate("x");
  const LinkId id = owner->device->OpenLink({.public_key = 7});
  std::this_thread::sleep_for(100ms);
  peer->TryPost({.link = other.dialler, .local = {&text, 1}});
  ASSERT_TRUE(RunUntil([&] { return owner->opened.contains(id); }));
  EXPECT_TRUE(!owner->opened.at(id).status.ok() || owner->down.contains(id));
}

std::vector<std::string> RefusingDevice() {
  const char* device = secure_getenv(kDeviceVariable);
  return device != nullptr ? Words{device} : Words{};
}

INSTANTIATE_TEST_SUITE_P(InChild, Refused, ::testing::ValuesIn(RefusingDevice()), ParameterName);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Refused);

void RunRefused(const std::string& nic, const std::string& device, const std::string& name,
                const std::string& plan, const std::string& injected) {
  const Words program{kDeviceVariable + ("=" + device),
                      std::filesystem::read_symlink("/proc/self/exe")};
  EXPECT_THAT(RunCase(nic, plan, program, "InChild/Refused." + name + "/*"),
              HasSubstr("injected: " + injected));
}

TEST(Refusals, MemoryStaysInQuarantineUntilItsKeyIsGone) {
  RunRefused("mlx5", "dc", "ARegistration", kRefusal, kRefusal);
  RunRefused("roce", "verbs", "ARegistration", kRefusal, kRefusal);
  RunRefused("mlx5", "dc", "AWindow", fmt::format("{}; {}", kFailedUnbind, kRefusal), kRefusal);
}

TEST(Refusals, AWindowThatWasFreedEarlyIsNotUsedAgain) {
  RunRefused("mlx5", "dc", "AWindowThatWasFreedEarly", kFailedUnbind, "completion-error");
}

TEST(Refusals, APoolIsDeregisteredInTheEnd) {
  RunRefused("roce", "verbs", "APool", kRefusal, kRefusal);
}

TEST(Refusals, APortThatGoesDownTakesALinkThatIsOpening) {
  RunRefused("mlx5", "dc", "ALinkThatIsOpening", "port-down after=4 for=60s", "port-down");
}

TEST(Refusals, AnEngineHasNoSuchFault) {
  EXPECT_THAT(Open("sim", {.faults = kRefusal}).status().message(), HasSubstr("fenceline exec"));
}

class RefusalsOnLibfabric : public ::testing::TestWithParam<std::string> {};

TEST_P(RefusalsOnLibfabric, AFailedCloseIsNoFence) {
  if (secure_getenv("FENCELINE_LIBFABRIC") == nullptr) {
    GTEST_SKIP() << "it needs libfabric 2; run `ci/test --nic efa efa`";
  }
  RunRefused("efa", GetParam(), "AKeyThatLibfabricHasForgotten", "deregistration-error every=1",
             "deregistration-error");
}

INSTANTIATE_TEST_SUITE_P(Device, RefusalsOnLibfabric, ::testing::Values("efa"), ParameterName);

}  // namespace
}  // namespace fenceline::test
