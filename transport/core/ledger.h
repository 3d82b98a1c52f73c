// What has happened with each peer and on each rail. Peers come and go without end, so only so many
// have an account of their own.
#pragma once

#include <fenceline/metrics.h>

#include <map>
#include <string>
#include <vector>

#include "transport/core/identity.h"

namespace fenceline::internal {

TrafficMetrics& operator+=(TrafficMetrics& sum, const TrafficMetrics& more);

class Ledger {
 public:
  struct Account {
    std::string name;
    TrafficMetrics settled = {};  // Without what open lanes have yet to bring.
    Incarnation incarnation = {};
    size_t users = 0;
    uint64_t released_at = 0;  // By Ledger::releases_.
  };
  // It keeps an account from being closed.
  class Hold {
   public:
    Hold() = default;
    Hold(Ledger& ledger, Account& account) : ledger_(&ledger), account_(&account) {
      ++account.users;
    }
    Hold(const Hold& other) : ledger_(other.ledger_), account_(other.account_) {
      if (account_ != nullptr) ++account_->users;
    }
    Hold& operator=(Hold other) noexcept {
      std::swap(ledger_, other.ledger_);
      std::swap(account_, other.account_);
      return *this;
    }
    ~Hold() {
      if (account_ != nullptr && --account_->users == 0)
        account_->released_at = ++ledger_->releases_;
    }

    Account* operator->() const { return account_; }

   private:
    Ledger* ledger_ = nullptr;
    Account* account_ = nullptr;
  };

  Ledger(size_t most_peers, size_t rails) : most_peers_(most_peers), rails_(rails) {}

  // One that dials us has a new port each time, so its `incarnation` finds its account again. The
  // account that has been idle for longest makes room. If none is idle it gets the common one.
  Hold Open(const std::string& name, Incarnation incarnation = {});
  TrafficMetrics& rail(size_t index) { return rails_[index]; }

  // Sets the peers and the rails.
  void CopyTo(Metrics& metrics) const;

 private:
  const size_t most_peers_;
  std::map<std::string, Account> accounts_;
  Account common_{.name = "other"};
  std::vector<TrafficMetrics> rails_;
  uint64_t releases_ = 0;
};

}  // namespace fenceline::internal
