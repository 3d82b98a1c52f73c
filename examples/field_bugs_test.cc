// Two bugs that RDMA services have had in production, each rebuilt in a few lines. The search finds
// both, and nothing once they are mended.
#include <fenceline/fenceline.h>
#include <fenceline/sim.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <iostream>
#include <string>

namespace {

using namespace std::chrono_literals;
namespace rpc = fenceline::rpc;
namespace sim = fenceline::sim;
namespace transfer = fenceline::transfer;
using testing::HasSubstr;

// Writes one page of a KV cache, once, and gives up after 1 ms.
struct Prefill {
  Prefill(sim::Process& process, const std::string& ticket)
      : memory(process.engine().Register(page.data(), page.size()).value()),
        agent(transfer::Agent::Start(process.engine()).value()),
        segment(agent.Open("decode:1", ticket).value()) {
    if (process.engine().now() > 1ms) return;
    const std::array blocks{transfer::Block{.bytes = page.size()}};
    (void)agent.Submit({.memory = &memory, .segment = &segment, .blocks = blocks, .timeout = 1ms},
                       [](const transfer::Report& /*report*/) {});
  }

  std::string page = std::string(4096, 'k');
  fenceline::Memory memory;
  transfer::Agent agent;
  transfer::Segment segment;
};

// The decoder aborts a request. The bug: it reuses the page once the writer must have given up.
void AbortARequest(sim::Cluster& cluster, bool is_mended) {
  std::string page(4096, ' ');
  fenceline::Engine decode = cluster.Start("decode").value();
  decode.Listen("decode:1").value();
  const fenceline::Memory pool = decode.Register(page.data(), page.size()).value();
  transfer::Agent agent = transfer::Agent::Start(decode).value();
  transfer::Exposure loan = agent.Lend(pool, page.size(), std::array{0U}).value();
  const auto start = [&](sim::Process& process) { return Prefill(process, loan.name()); };
  const sim::Node<Prefill> prefill = cluster.Spawn("prefill", start).value();

  cluster.RunFor(2ms);
  cluster.Note("aborts the request");
  const auto reuse = [&] {
    cluster.Note("gives the page to another request");
    cluster.Forbid(page);
  };
  if (is_mended) {
    (void)loan.TakeBack(reuse);
  } else {
    decode.After(5ms, reuse);
  }
  cluster.RunFor(50ms);
  loan = {};
}

TEST(FieldBugs, APageIsFreedAfterAGraceTimer) {
  const auto search = [](bool is_mended) {
    return sim::Search({.spare = {"decode"}},
                       [&](sim::Cluster& cluster) { AbortARequest(cluster, is_mended); })
        .value();
  };
  const std::optional<sim::Failure> failure = search(false);
  ASSERT_TRUE(failure.has_value());
  std::cout << *failure;
  EXPECT_THAT(failure->problem, HasSubstr("which the application had been given back"));
  EXPECT_EQ(search(true), std::nullopt);
}

// The bug: after one error the router never tries that worker again.
void RouteRequests(sim::Cluster& cluster, bool is_mended) {
  const auto start = [](sim::Process& process) {
    process.engine().Listen("worker:1").value();
    const auto answer = [](rpc::Request request) { (void)request.Reply(); };
    return rpc::Server::Start(process.engine(), {}, answer).value();
  };
  const sim::Node<rpc::Server> worker = cluster.Spawn("worker", start).value();
  fenceline::Engine router = cluster.Start("router").value();
  rpc::Client client = rpc::Client::Connect(router, {.shards = {"worker:1"}}).value();

  bool is_blacklisted = false;
  const auto route = [&] {
    if (is_blacklisted) return false;
    const fenceline::Status status = client.Invoke({.timeout = 100ms}).status;
    if (!status.ok()) cluster.Note("a request fails: " + status.message());
    is_blacklisted = !status.ok() && !is_mended;
    return status.ok();
  };
  for (int request = 0; request < 10; ++request) route();
  cluster.Eventually("a request succeeds", 10s, route);
}

TEST(FieldBugs, OneErrorBlacklistsAPeerForGood) {
  const auto search = [](bool is_mended) {
    return sim::Search({}, [&](sim::Cluster& cluster) { RouteRequests(cluster, is_mended); })
        .value();
  };
  const std::optional<sim::Failure> failure = search(false);
  ASSERT_TRUE(failure.has_value());
  std::cout << *failure;
  EXPECT_THAT(failure->problem, HasSubstr("'a request succeeds' did not come about"));
  EXPECT_EQ(search(true), std::nullopt);
}

}  // namespace
