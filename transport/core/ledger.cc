#include "transport/core/ledger.h"

namespace fenceline::internal {

TrafficMetrics& operator+=(TrafficMetrics& sum, const TrafficMetrics& more) {
  sum.sent_bytes += more.sent_bytes;
  sum.received_bytes += more.received_bytes;
  sum.errors += more.errors;
  sum.rebuilds += more.rebuilds;
  sum.quarantine += more.quarantine;
  sum.lanes_ready += more.lanes_ready;
  return sum;
}

Ledger::Hold Ledger::Open(const std::string& name, Incarnation incarnation) {
  Account* idlest = nullptr;
  for (auto& [key, account] : accounts_) {
    if (incarnation != Incarnation{} && account.incarnation == incarnation) return {*this, account};
    if (account.users == 0 && (idlest == nullptr || account.released_at < idlest->released_at))
      idlest = &account;
  }
  if (!accounts_.contains(name) && accounts_.size() >= most_peers_) {
    if (idlest == nullptr) return {*this, common_};
    accounts_.erase(std::string(idlest->name));
  }
  Account& account = accounts_.try_emplace(name, Account{.name = name}).first->second;
  account.incarnation = incarnation;
  return {*this, account};
}

void Ledger::CopyTo(Metrics& metrics) const {
  for (const auto& [name, account] : accounts_) metrics.peers[name] = account.settled;
  if (common_.users > 0 || common_.released_at > 0) metrics.peers[common_.name] += common_.settled;
  metrics.rails = rails_;
}

}  // namespace fenceline::internal
