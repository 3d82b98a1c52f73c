// A receiver's answers to its fetchers. It is for the desk's thread.
#pragma once

#include <map>

#include "checkpoint/round.h"
#include "checkpoint/served.h"

namespace fenceline::internal::checkpoint {

class FetchDesk {
 public:
  explicit FetchDesk(const Site& site) : site_(site) {}

  void Admit(const std::shared_ptr<Visitor>& visitor) { fetches_[visitor->name()] = {visitor}; }
  // For the call that a fetcher has under way.
  void OnCall(const Visitor& visitor);
  // For one that has no effect.
  void Read(const Visitor& visitor, rpc::Request request, std::string_view blocks);
  void Review();

 private:
  struct Fetch {
    std::shared_ptr<Visitor> visitor;
    std::shared_ptr<Served> served = {};
  };

  void Open(Fetch& fetch);
  void DoAside(Fetch& fetch, std::function<std::string()> work);

  const Site& site_;
  std::map<uint64_t, Fetch> fetches_;
};

}  // namespace fenceline::internal::checkpoint
