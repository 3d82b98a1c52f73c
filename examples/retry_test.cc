// Testing your own retry logic against the simulator. The application is a bank that takes
// deposits. Its first client has a planted bug, which the search finds and shrinks to the fault
// rules that matter.
#include <fenceline/fenceline.h>
#include <fenceline/sim.h>
#include <gmock/gmock.h>
#include <gtest/gtest-spi.h>
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <iostream>
#include <set>
#include <string>

namespace {

using namespace std::chrono_literals;
namespace rpc = fenceline::rpc;
namespace sim = fenceline::sim;

// Adds one to the balance for each deposit. One that has a receipt number is taken only once.
struct Bank {
  explicit Bank(fenceline::Engine& engine) {
    const auto handler = [this](rpc::Request request) {
      const std::string receipt(request.data().text());
      if (receipt.empty() || receipts.insert(receipt).second) ++balance;
      (void)request.Reply();
    };
    server = rpc::Server::Start(engine, {}, handler).value();
  }

  int balance = 0;
  std::set<std::string> receipts;
  rpc::Server server;
};

// The bug: with no receipt, this also repeats a deposit whose outcome is unknown.
bool Deposit(rpc::Client& client, const std::string& receipt) {
  for (int tries = 0; tries < 5; ++tries) {
    if (client.Invoke({.request = receipt, .timeout = 50ms}).status.ok()) return true;
  }
  return false;
}

// Returns what is wrong with the balance.
std::string CheckDeposits(sim::Cluster& cluster, bool with_receipts, int deposits = 10) {
  fenceline::Engine bank_engine = cluster.Start("bank").value();
  const Bank bank(bank_engine);
  fenceline::Engine engine = cluster.Start("customer").value();
  rpc::Client client =
      rpc::Client::Connect(engine, {.shards = {bank_engine.Listen("bank:1").value()}}).value();

  int confirmed = 0;
  for (int made = 1; made <= deposits; ++made) {
    confirmed += Deposit(client, with_receipts ? std::to_string(made) : "") ? 1 : 0;
    if (bank.balance < confirmed || bank.balance > made) {
      return std::to_string(made) + " deposits left a balance of " + std::to_string(bank.balance);
    }
  }
  return {};
}

TEST(Deposits, TheSearchFindsTheDoubleDepositAndShrinksIt) {
  const auto test = [](sim::Cluster& cluster) { return CheckDeposits(cluster, false); };
  const std::optional<sim::Failure> failure = sim::Search({}, test).value();
  ASSERT_TRUE(failure.has_value());
  std::cout << failure->ToString();

  // Each rule that is left is needed.
  const std::string& plan = failure->options.faults;
  ASSERT_THAT(plan, testing::EndsWith("\n"));
  for (size_t line = 0; line < plan.size(); line = plan.find('\n', line) + 1) {
    sim::ClusterOptions fewer = failure->options;
    fewer.faults.erase(line, plan.find('\n', line) + 1 - line);
    sim::Cluster cluster = sim::Cluster::Create(fewer).value();
    EXPECT_EQ(test(cluster), "");
  }

  // The same options give the same failure, for a debugger or a regression test.
  sim::Cluster again = sim::Cluster::Create(failure->options).value();
  EXPECT_EQ(test(again), failure->problem);
}

// Makes a failing EXPECT or ASSERT fail the run, so that the search can shrink it.
sim::Test Expecting(std::function<void(sim::Cluster&)> body) {
  return [body = std::move(body)](sim::Cluster& cluster) {
    testing::TestPartResultArray failures;
    const testing::ScopedFakeTestPartResultReporter catcher(&failures);
    body(cluster);
    return failures.size() == 0 ? std::string() : failures.GetTestPartResult(0).message();
  };
}

TEST(Deposits, ReceiptsMakeTheRetrySafe) {
  const auto search = [](bool with_receipts) {
    const auto test = [&](sim::Cluster& cluster) {
      EXPECT_EQ(CheckDeposits(cluster, with_receipts), "");
    };
    return sim::Search({.seeds = 500}, Expecting(test)).value();
  };
  EXPECT_NE(search(false), std::nullopt);
  EXPECT_EQ(search(true), std::nullopt);
}

// rapidcheck draws and shrinks the input, and the search the faults.
TEST(Deposits, AnyNumberOfThemIsSafe) {
  EXPECT_TRUE(rc::check([] {
    const int deposits = *rc::gen::inRange(0, 20);
    const uint64_t seed = *rc::gen::noShrink(rc::gen::arbitrary<uint64_t>());
    const auto test = [&](sim::Cluster& cluster) { return CheckDeposits(cluster, true, deposits); };
    const auto failure = sim::Search({.first_seed = seed, .seeds = 2}, test).value();
    if (failure) RC_FAIL(failure->ToString());
  }));
}

}  // namespace
