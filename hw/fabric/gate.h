#pragma once

#include <fenceline/status.h>

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "transport/base/clock.h"
#include "transport/base/waits.h"

namespace fenceline::internal {

// For a provider whose peers reach into each other's endpoints, as shm's do. Every call into the
// provider passes a gate, which may turn it back but never blocks. One gate guards one endpoint.
class Gate {
 public:
  class Peer {
   public:
    virtual ~Peer() = default;
    // Operations to this peer whose buffers the provider holds. The endpoint keeps the count.
    size_t lent = 0;
    // What to insert into the address vector.
    std::string address;
  };

  enum class Entry : uint8_t {
    kEntered,  // Leave afterwards.
    kNotNow,
    kNever,
  };

  // What Add() keeps open.
  static constexpr size_t kDescriptorsPerPeer = 2;

  virtual ~Gate() = default;

  // The name to give the endpoint.
  virtual const std::string& name() const = 0;
  // Once it is enabled. `endpoint` must outlive those peers that are in this process.
  virtual Status Publish(const std::shared_ptr<void>& endpoint) = 0;

  // The peer lives until Remove() or the end of the gate.
  virtual Result<Peer*> Add(std::string_view name) = 0;
  virtual void Remove(Peer& peer) = 0;
  virtual bool IsOpen(const Peer& peer) const = 0;

  // Around posts to a peer.
  virtual Entry EnterPeer(Peer& peer) = 0;
  virtual void LeavePeer(Peer& peer, size_t newly_lent) = 0;

  // Around progress and posting receives. Unless `insist` is set, it is kNotNow if there is no
  // news. `emptied` says that the provider has executed all that peers had queued.
  virtual Entry Enter(TimePoint now, bool insist) = 0;
  virtual void Leave(bool emptied) = 0;
  // Once entered: how often to drain the queue, to be sure that all one-sided work is executed and
  // reported. Zero if there is none, and so no error entry that could cut a batch short.
  virtual size_t looks_needed() const = 0;

  // As Device::Arm() and Endpoint::Close().
  virtual Duration Arm(Waits& descriptors) = 0;
  virtual bool Close(TimePoint now) = 0;
};

}  // namespace fenceline::internal
