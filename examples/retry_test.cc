// Testing your own retry logic against the simulator. The application is a bank that takes
// deposits. Its first client has a planted bug, which the search finds and shrinks to the fault
// rules that matter.
#include <fenceline/fenceline.h>
#include <fenceline/sim.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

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

// Makes ten deposits, and returns what is wrong with the balance.
std::string CheckDeposits(sim::Cluster& cluster, bool with_receipts) {
  fenceline::Engine bank_engine = cluster.Start("bank").value();
  const Bank bank(bank_engine);
  fenceline::Engine engine = cluster.Start("customer").value();
  rpc::Client client =
      rpc::Client::Connect(engine, {.shards = {bank_engine.Listen("bank:1").value()}}).value();

  int confirmed = 0;
  for (int made = 1; made <= 10; ++made) {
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

TEST(Deposits, ReceiptsMakeTheRetrySafe) {
  const std::optional<sim::Failure> failure =
      sim::Search({.seeds = 500}, [](sim::Cluster& cluster) {
        return CheckDeposits(cluster, true);
      }).value();
  EXPECT_FALSE(failure.has_value()) << failure->ToString();
}

}  // namespace
