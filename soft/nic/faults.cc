#include "soft/nic/faults.h"

#include <algorithm>

#include "soft/nic/log.h"
#include "soft/nic/machine.h"
#include "soft/nic/queue_pair.h"

namespace fenceline::nic {
namespace {

using internal::Fault;
using internal::Later;
using internal::LinkPlace;
using internal::Strike;
using internal::WorkError;

constexpr std::string_view kInjected = "the fault plan says so";

ibv_wc_status InjectedStatus(WorkError error, bool is_efa) {
  switch (error) {
    case WorkError::kFlushed: return IBV_WC_WR_FLUSH_ERR;
    case WorkError::kRetryExceeded: return is_efa ? IBV_WC_RESP_TIMEOUT_ERR : IBV_WC_RETRY_EXC_ERR;
    case WorkError::kReceiverNotReady: return IBV_WC_RNR_RETRY_EXC_ERR;
    case WorkError::kRemoteAccess: return IBV_WC_REM_ACCESS_ERR;
    case WorkError::kLocalProtection: return IBV_WC_LOC_PROT_ERR;
    case WorkError::kLength: return IBV_WC_LOC_LEN_ERR;
    case WorkError::kUnreachable: return IBV_WC_RESP_TIMEOUT_ERR;
    default: return IBV_WC_GENERAL_ERR;
  }
}

}  // namespace

Faults::Faults(Machine& machine, const internal::Plan& plan)
    : machine_(machine), injector_(plan.seed, Machine::Now), has_rules_(!plan.rules.empty()) {
  for (const internal::Line& rule : plan.rules) injector_.Add(rule);
  injector_.KeepJournal(internal::Layer::kNic);
  injector_.set_listener(
      [](const internal::Line& rule) { Explain("injected: {}", rule.ToString()); });
}

LinkPlace Faults::PlaceOf(const QueuePair& pair, uint32_t target) {
  const uint64_t peer =
      peers_.try_emplace(machine_.SlotOf(target), peers_.size() + 1).first->second;
  return {.peer = peer, .rail = static_cast<uint64_t>(pair.nic()) + 1};
}

bool Faults::RefusesCreation(Fault kind) {
  strikes_.clear();
  injector_.Draw(kind, Fault::kResourceError, {}, strikes_);
  return !strikes_.empty();
}

bool Faults::RefusesDeregistration() {
  const TimePoint now = Machine::Now();
  if (now < keeps_keys_until_) return true;
  strikes_.clear();
  injector_.Draw(Fault::kDeregistrationError, Fault::kDeregistrationError, {}, strikes_);
  for (const Strike& strike : strikes_) {
    keeps_keys_until_ = std::max(keeps_keys_until_, Later(now, strike.duration));
  }
  return !strikes_.empty();
}

std::optional<Strike> Faults::OnConnect(int nic) {
  strikes_.clear();
  injector_.Draw(Fault::kConnectReject, Fault::kConnectLost,
                 {.rail = static_cast<uint64_t>(nic) + 1}, strikes_);
  return strikes_.empty() ? std::nullopt : std::optional(strikes_.front());
}

int Faults::OnPost(QueuePair& pair, Request& request) {
  if (!has_rules_) return 0;
  const TimePoint now = Machine::Now();
  bool refused = now < pair.sender().refuses_until;
  strikes_.clear();
  const uint32_t target = pair.is_connected() ? pair.attributes.dest_qp_num : request.work.target;
  if (!refused) {
    injector_.Draw(Fault::kCompletionError, Fault::kPortDown, PlaceOf(pair, target), strikes_);
    injector_.Draw(Fault::kDisconnect, Fault::kDisconnect, PlaceOf(pair, target), strikes_);
    injector_.Draw(Fault::kGidAdd, Fault::kDeviceFatal, PlaceOf(pair, target), nic_strikes_);
  }
  for (const Strike& strike : strikes_) {
    if (strike.fault == Fault::kTryAgain) pair.sender().refuses_until = Later(now, strike.duration);
    refused = refused || strike.fault == Fault::kTryAgain || strike.fault == Fault::kPartialPost;
    StrikeRequest(strike, pair, request);
  }
  return refused ? Refuse(ENOMEM, "a post is refused: {}", kInjected) : 0;
}

void Faults::StrikeRequest(const Strike& strike, QueuePair& pair, Request& request) {
  Request::State& state = request.state;
  const TimePoint end = Later(Machine::Now(), strike.duration);
  const bool is_efa = machine_.profile().is_efa();
  switch (strike.fault) {
    case Fault::kCompletionError: return FailRequest(strike, pair, state);
    case Fault::kLostAck:
      if (!pair.is_reliable()) return;
      state.doom = {InjectedStatus(WorkError::kRetryExceeded, is_efa), std::string(kInjected)};
      state.linger = strike.duration;
      return;
    case Fault::kDelay: paused_until_ = std::max(paused_until_, end); return;
    case Fault::kReorder: state.not_before = end; return;
    case Fault::kDuplicate:
      state.duplicate = pair.service() == Service::kUd;
      if (state.duplicate) state.linger = strike.duration;
      return;
    case Fault::kCorrupt: state.corrupt = request.work.opcode == IBV_WR_RDMA_READ; return;
    case Fault::kPortDown: return TakePortsDown(strike);
    case Fault::kDisconnect:
      if (pair.is_connected()) StrikeLink(strike, pair);
      return;
    case Fault::kAvRemove:
    case Fault::kPeerRebuild:
    case Fault::kLinkDown: break;
    default: return;
  }
  if (pair.is_connected()) return StrikeLink(strike, pair);
  // There is no link, so this request finds its peer gone.
  request.work.path.nic = kNowhere;
  if (!pair.is_reliable()) return;
  state.doom = {is_efa ? IBV_WC_REM_ABORT_ERR : IBV_WC_RETRY_EXC_ERR, std::string(kInjected)};
  state.spent = true;
}

void Faults::FailRequest(const Strike& strike, QueuePair& pair, Request::State& state) {
  using Moment = Strike::Moment;
  const Moment moment =
      strike.moment == Moment::kAny ? static_cast<Moment>(1 + random().Below(3)) : strike.moment;
  if (moment == Moment::kFlush && pair.service() != Service::kSrd) {
    return pair.Break(IBV_EVENT_QP_FATAL);
  }
  state.doom = {InjectedStatus(strike.status, machine_.profile().is_efa()), std::string(kInjected)};
  state.spent = moment == Moment::kBefore || moment == Moment::kFlush;
  state.unacknowledged = state.as_packets = moment == Moment::kDuring;
}

void Faults::StrikeLink(const Strike& strike, QueuePair& pair) {
  if (strike.fault == Fault::kLinkDown) return pair.Break(IBV_EVENT_QP_FATAL);
  if (strike.fault == Fault::kDisconnect) {
    if (machine_.connections() != nullptr)
      machine_.connections()->Sever(pair.attributes.dest_qp_num);
    return;
  }
  if (strike.fault == Fault::kAvRemove) {
    pair.sender().path_removed = true;
    pairs_fail_at_.try_emplace(pair.number(), Later(Machine::Now(), strike.duration));
    return;
  }
  for (QueuePair* each : LinksAt({.peer = PlaceOf(pair, pair.attributes.dest_qp_num).peer})) {
    each->Break(IBV_EVENT_QP_FATAL);
  }
}

void Faults::TakePortsDown(const Strike& strike) {
  for (int nic = 0; nic < machine_.settings().nics; ++nic) {
    if (!strike.place.Includes({.rail = static_cast<uint64_t>(nic) + 1})) continue;
    ports_up_at_[nic] = std::max(ports_up_at_[nic], Later(Machine::Now(), strike.duration));
    machine_.SetPort(nic, false);
  }
}

void Faults::StrikeNic(const Strike& strike, int nic, TimePoint now) {
  if (!strike.place.Includes({.rail = static_cast<uint64_t>(nic) + 1})) return;
  const TimePoint end = Later(now, strike.duration);
  if (strike.fault == Fault::kGidAdd) {
    machine_.AddAddress(nic, strike.is_ipv4 ? AddressKind::kIpv4 : AddressKind::kIpv6);
  } else if (strike.fault == Fault::kGidMove) {
    for (const AddressKind kind : {AddressKind::kIpv4, AddressKind::kIpv6}) {
      if ((machine_.gids(nic).kinds() & BitOf(kind)) != 0) addresses_return_at_[{nic, kind}] = end;
    }
    machine_.RemoveRoutableAddresses(nic);
  } else {
    nics_return_at_[nic] = std::max(nics_return_at_[nic], end);
    machine_.RemoveNic(nic);
  }
}

std::vector<QueuePair*> Faults::LinksAt(LinkPlace place) {
  std::vector<QueuePair*> links;
  for (QueuePair* pair : machine_.Pairs()) {
    if (pair->is_connected() && pair->record().number != 0 &&
        place.Includes(PlaceOf(*pair, pair->attributes.dest_qp_num))) {
      links.push_back(pair);
    }
  }
  return links;
}

TimePoint Faults::RunRules(TimePoint now) {
  strikes_.clear();
  injector_.DrawDue(now, [&](LinkPlace place) { return !LinksAt(place).empty(); }, strikes_);
  for (const Strike& strike : strikes_) {
    const std::vector<QueuePair*> links = LinksAt(strike.place);
    if (strike.fault >= Fault::kGidAdd) {
      nic_strikes_.push_back(strike);
    } else if (strike.fault == Fault::kPortDown) {
      TakePortsDown(strike);
    } else if (!links.empty()) {
      StrikeLink(strike, *links[random().Below(links.size())]);
    }
  }
  for (const Strike& strike : std::exchange(nic_strikes_, {})) {
    for (int nic = 0; nic < machine_.settings().nics; ++nic) StrikeNic(strike, nic, now);
  }
  TimePoint due = injector_.NextDue(now);
  const auto is_over = [&](TimePoint end) {
    if (end > now) due = std::min(due, end);
    return end <= now;
  };
  std::erase_if(ports_up_at_, [&](const auto& entry) {
    if (is_over(entry.second)) machine_.SetPort(entry.first, true);
    return entry.second <= now;
  });
  std::erase_if(nics_return_at_, [&](const auto& entry) {
    if (is_over(entry.second)) machine_.RestoreNic(entry.first);
    return entry.second <= now;
  });
  std::erase_if(addresses_return_at_, [&](const auto& entry) {
    if (is_over(entry.second)) machine_.AddAddress(entry.first.first, entry.first.second);
    return entry.second <= now;
  });
  std::erase_if(pairs_fail_at_, [&](const auto& entry) {
    QueuePair* pair = is_over(entry.second) ? machine_.FindPair(entry.first) : nullptr;
    if (pair != nullptr && pair->sender().path_removed) pair->Break(IBV_EVENT_QP_FATAL);
    return entry.second <= now;
  });
  return due;
}

}  // namespace fenceline::nic
