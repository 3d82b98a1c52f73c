#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "tests/support/rig.h"
#include "transport/base/pages.h"

namespace fenceline::test {
namespace {

class Fork : public ::testing::TestWithParam<std::string> {};

// Field failure F19.
TEST_P(Fork, AChildKeepsItsMemoryGetsAClearErrorAndLeavesTheParentAlone) {
  const EngineOptions options{.peer_timeout = kPatience};
  Engine server = Open(GetParam(), options).value();
  std::optional<EchoServer> echo(server);
  std::optional<Runner> runner(server);
  Engine engine = Open(GetParam(), options).value();
  rpc::Client client =
      rpc::Client::Connect(engine, {.shards = {echo->address}, .lanes = 1, .slots_per_lane = 2})
          .value();
  const internal::Pages pages = internal::Pages::Allocate(size_t{3} * 4096).value();
  std::ranges::fill(pages.bytes(), std::byte{7});
  const std::span<std::byte> lent = pages.bytes().first(4096 + 2048);
  Memory memory = engine.Register(lent.data(), lent.size()).value();
  const rpc::Call call{.request = lent, .timeout = kPatience, .memory = &memory};
  ASSERT_EQ(client.Invoke(call).status.message(), "");

  const std::shared_ptr<Tracked> in_flight = Track(client, call);
  const pid_t child = fork();
  if (child == 0) {
    const bool neighbour_is_there = pages.bytes()[lent.size()] == std::byte{7};
    std::ranges::fill(pages.bytes(), std::byte{9});
    const auto is_clear = [](const Status& status) {
      return status.code() == Code::kClosed && status.message().find("fork") != std::string::npos;
    };
    const bool errors_are_clear = is_clear(client.Invoke(call).status) &&
                                  is_clear(server.Listen("127.0.0.1:0").status()) &&
                                  server.Poll() == 0;
    client = {};
    memory = {};
    runner.reset();
    echo.reset();
    engine = {};
    server = {};
    _exit(neighbour_is_there && errors_are_clear && in_flight->answers == 0 ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  ASSERT_TRUE(engine.RunUntil([&] { return in_flight->releases > 0; }, kPatience));
  EXPECT_EQ(in_flight->data, std::string(lent.size(), '\7'));

  // A write after the fork must not part the process from the pages that the NIC has pinned.
  std::ranges::fill(lent, std::byte{8});
  EXPECT_EQ(client.Invoke(call).text(), std::string(lent.size(), '\10'));
  EXPECT_EQ(engine.counters().at("lanes_broken"), 0U);
}

INSTANTIATE_TEST_SUITE_P(Device, Fork, ::testing::ValuesIn(RealDevices()), ParameterName);

}  // namespace
}  // namespace fenceline::test
