// For the flaws `late-send`, `late-landing` and `late-failure`: requests that have ended, and go on
// touching their buffers until those are deregistered.
#pragma once

#include <vector>

#include "soft/nic/fabric.h"
#include "soft/nic/request.h"

namespace fenceline::nic {

class Machine;

class Stragglers {
 public:
  explicit Stragglers(Machine& machine) : machine_(machine) {}

  // `packet` is the one that would have come next. It is repeated.
  void Add(const Request& request, uint32_t domain, const Packet& packet);
  void Forget(uint32_t local_key);
  // Returns when it must run again.
  TimePoint Run(TimePoint now) { return all_.empty() ? kNever : Repeat(now); }

 private:
  struct Straggler {
    std::vector<ibv_sge> list;
    uint32_t domain = 0;
    uint32_t slot = 0;
    Packet packet;
  };

  TimePoint Repeat(TimePoint now);
  // Returns false if it can do so no longer.
  bool Touch(const Straggler& straggler);

  Machine& machine_;
  std::vector<Straggler> all_;
  TimePoint due_;
};

}  // namespace fenceline::nic
