// What the rules of a fault plan mean to a virtual NIC. docs/nic.md has the table.
#pragma once

#include <map>
#include <vector>

#include "fault/injector.h"
#include "soft/nic/request.h"

namespace fenceline::nic {

class Machine;
class QueuePair;

class Faults {
 public:
  Faults(Machine& machine, const internal::Plan& plan);

  // Returns an error number if the post is to be refused.
  int OnPost(QueuePair& pair, Request& request);
  // Whether a call that creates something fails, by a rule of this kind or of resource-error.
  bool RefusesCreation(internal::Fault kind);
  // Whether a call that frees a key fails, and leaves it valid.
  bool RefusesDeregistration();
  // What strikes an rdma_connect.
  std::optional<internal::Strike> OnConnect(int nic);
  // Numbers the peers in the order of first contact.
  internal::LinkPlace PlaceOf(const QueuePair& pair, uint32_t target);

  // Fires the rules that wait for no operation, and returns when it must be called again.
  TimePoint Run(TimePoint now) { return has_rules_ ? RunRules(now) : kNever; }
  // The NICs do nothing until then.
  TimePoint paused_until() const { return paused_until_; }
  internal::Random& random() { return injector_.random(); }

 private:
  TimePoint RunRules(TimePoint now);
  void StrikeRequest(const internal::Strike& strike, QueuePair& pair, Request& request);
  void FailRequest(const internal::Strike& strike, QueuePair& pair, Request::State& state);
  void StrikeLink(const internal::Strike& strike, QueuePair& pair);
  void TakePortsDown(const internal::Strike& strike);
  void StrikeNic(const internal::Strike& strike, int nic, TimePoint now);
  std::vector<QueuePair*> LinksAt(internal::LinkPlace place);

  Machine& machine_;
  internal::Injector injector_;
  const bool has_rules_;
  std::vector<internal::Strike> strikes_;
  // Those of a whole NIC wait for the post to end, because they may take its queue pair away.
  std::vector<internal::Strike> nic_strikes_;
  std::map<uint32_t, uint64_t> peers_;  // By slot.
  TimePoint paused_until_;
  TimePoint keeps_keys_until_;
  std::map<int, TimePoint> ports_up_at_;
  std::map<int, TimePoint> nics_return_at_;
  std::map<std::pair<int, AddressKind>, TimePoint> addresses_return_at_;
  std::map<uint32_t, TimePoint> pairs_fail_at_;
};

}  // namespace fenceline::nic
