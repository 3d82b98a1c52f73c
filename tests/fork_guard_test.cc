#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <cerrno>
#include <functional>
#include <vector>

#include "transport/base/descriptor.h"

namespace fenceline::test {
namespace {

using internal::Descriptor;

int OpenSocket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

mode_t TypeOf(int fd) {
  struct stat status{};
  return fstat(fd, &status) == 0 ? status.st_mode & S_IFMT : 0;
}

bool HoldsInAChild(const std::function<bool()>& condition) {
  const pid_t child = fork();
  if (child == 0) _exit(condition() ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

TEST(ForkGuard, AChildGetsTheNullDeviceInPlaceOfAnUninheritedDescriptor) {
  const Descriptor ours = Descriptor::Uninherited(OpenSocket);
  const Descriptor theirs(OpenSocket());
  EXPECT_TRUE(HoldsInAChild(
      [&] { return TypeOf(ours.get()) == S_IFCHR && TypeOf(theirs.get()) == S_IFSOCK; }));
  EXPECT_EQ(TypeOf(ours.get()), S_IFSOCK);
}

TEST(ForkGuard, ANumberThatIsUsedAgainIsInherited) {
  const int number = Descriptor::Uninherited(OpenSocket).get();
  const Descriptor theirs(OpenSocket());
  ASSERT_EQ(theirs.get(), number);
  EXPECT_TRUE(HoldsInAChild([&] { return TypeOf(number) == S_IFSOCK; }));

  const Descriptor ours = Descriptor::Uninherited(OpenSocket);
  EXPECT_TRUE(HoldsInAChild([&] {
    dup2(theirs.get(), ours.get());
    return HoldsInAChild([&] { return TypeOf(ours.get()) == S_IFSOCK; });
  }));
}

TEST(ForkGuard, WorksAtTheLimitOfDescriptors) {
  EXPECT_TRUE(HoldsInAChild([] {
    const rlimit limit{.rlim_cur = 64, .rlim_max = 64};
    setrlimit(RLIMIT_NOFILE, &limit);
    std::vector<Descriptor> all;
    while (Descriptor next = Descriptor::Uninherited(OpenSocket)) all.push_back(std::move(next));
    return errno == EMFILE && HoldsInAChild([&] {
             return TypeOf(all.front().get()) == S_IFCHR && TypeOf(all.back().get()) == S_IFCHR;
           });
  }));
}

}  // namespace
}  // namespace fenceline::test
