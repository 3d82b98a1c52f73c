// What an engine is doing at one moment, for whoever has to find out why it is stuck. The texts are
// for people, and may change; docs/metrics.md has those of each `state`, which do not.
#pragma once

#include <fenceline/engine.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace fenceline {

struct EngineState {
  // It holds the engine's lock for a time that grows with its lanes and leases, and needs no
  // progress of its loop. A closed engine's is empty.
  static EngineState Of(const Engine& engine);

  // One control connection.
  struct Peer {
    std::string address;
    bool is_dialled = false;  // By this engine. Otherwise it has dialled us.
    PeerStatus status;
    Duration silent_for{};  // Zero unless it is connected.
  };

  // One generation, until it is fenced and its peer knows that.
  struct Lane {
    uint64_t id = 0;          // No other of this engine ever has it.
    uint64_t generation = 0;  // As in events, and as its peer knows it.
    std::string peer;
    std::string service;
    uint32_t rail = 0;
    std::string state;
    std::string detail;  // Why it has ended.
    Duration age{};
    Duration in_quarantine{};
    uint64_t operations_in_flight = 0;
    uint64_t operations_queued = 0;  // The device has not taken them yet.
    uint64_t granted_bytes = 0;
    uint64_t sent_bytes = 0;
    uint64_t received_bytes = 0;
  };

  // Memory that the network may touch.
  struct Lease {
    std::string kind;  // Such as "batch", or "buffer" for one of our own.
    std::string state;
    Duration age{};
    uint64_t address = 0;         // Of the registered region, or the first of several.
    std::vector<uint64_t> lanes;  // Those that hold it, by id.
  };

  // One that is not yet answered, or whose memory is not yet safe.
  struct Operation {
    std::string kind;  // Such as "call".
    std::string peer;
    Duration age{};
    std::string waiting_for;
  };

  std::string device;
  uint64_t epoch = 0;
  uint64_t incarnation = 0;
  std::vector<Peer> peers;
  std::vector<Lane> lanes;
  std::vector<Lease> leases;
  std::optional<Operation> oldest;
};

// One object, with the fields' names. Times are in seconds, and incarnations are text, as JSON's
// numbers are too short for them.
std::string ToJson(const EngineState& state);

}  // namespace fenceline
