// /sys and /dev, through the calls that C programs make.
#include <fcntl.h>
#include <glob.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <filesystem>
#include <fstream>

#include "tests/nic/verbs_rig.h"

namespace fenceline::test {
namespace {

std::string LineOf(const std::filesystem::path& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

TEST(Files, TheDevicesAreCharacterDevices) {
  struct stat found{};
  ASSERT_EQ(lstat("/dev//infiniband/./uverbs1", &found), 0);
  EXPECT_EQ(found.st_mode, unsigned{S_IFCHR | 0666});
  EXPECT_EQ(found.st_rdev, makedev(231, 193));
  EXPECT_EQ(access("/dev/infiniband/uverbs1", R_OK | W_OK), 0);
  EXPECT_NE(access("/dev/infiniband/uverbs2", F_OK), 0);
  const int folder = open("/dev", O_RDONLY | O_CLOEXEC);
  const int manager = openat(folder, "infiniband/rdma_cm", O_RDWR | O_CLOEXEC);
  ASSERT_EQ(fstat(manager, &found), 0);
  EXPECT_TRUE(S_ISCHR(found.st_mode));
  EXPECT_EQ(close(folder) + close(manager), 0);
}

TEST(Files, SysfsAgreesWithVerbsAndCannotBeWritten) {
  const End end;
  const std::filesystem::path nic = end.context->device->ibdev_path;
  EXPECT_EQ(nic, "/sys/class/infiniband/vroce0");
  EXPECT_EQ(LineOf(nic / "ports/1/gids/1"), "0000:0000:0000:0000:0000:ffff:7f00:0001");
  EXPECT_EQ(LineOf(nic / "ports/1/gid_attrs/types/1"), "RoCE v2");
  const std::filesystem::path pci = canonical(nic / "device");
  EXPECT_THAT(pci.string(), ::testing::StartsWith("/sys/devices/pci"));
  EXPECT_EQ(canonical(nic / "../.."), pci);
  EXPECT_EQ(LineOf(pci / "numa_node"), "-1");
  EXPECT_FALSE(std::ofstream(nic / "node_guid"));
}

TEST(Files, RealFoldersListOursOnce) {
  glob_t found{};
  ASSERT_EQ(glob("/sys/class/infini*/*1", 0, nullptr, &found), 0);  // NOLINT(concurrency-mt-unsafe)
  EXPECT_THAT(std::vector<std::string>(found.gl_pathv, found.gl_pathv + found.gl_pathc),
              ::testing::UnorderedElementsAre("/sys/class/infiniband/vroce1",
                                              "/sys/class/infiniband_verbs/uverbs1"));
  globfree(&found);
  int count = 0;
  for (const auto& outer : std::filesystem::directory_iterator("/sys/class")) {
    if (outer.path().filename() != "infiniband") continue;
    for (const auto& inner : std::filesystem::directory_iterator("/dev")) {
      ASSERT_LT(count += inner.path().filename() == "infiniband" ? 1 : 0, 2);
    }
  }
  EXPECT_EQ(count, 1);
}

TEST(FileFaults, APortThatIsDownSaysSo) {
  const char* state = "/sys/class/infiniband/vroce0/ports/1/state";
  End a;
  End b;
  Join(a, b);
  EXPECT_EQ(LineOf(state), "4: ACTIVE");
  ASSERT_EQ(a.Post(IBV_WR_RDMA_WRITE, a.Part(0, 8), b.card()), 0);
  EXPECT_EQ(LineOf(state), "1: DOWN");
}

}  // namespace
}  // namespace fenceline::test
