#pragma once

#include "tests/support/rig.h"

namespace fenceline::test {

// An agent with one registered pool, which it exposes as "pool".
struct PoolAgent {
  PoolAgent(Engine& engine, std::string contents, transfer::AgentOptions options = {},
            const std::string& at = "127.0.0.1:0");

  Engine& engine;
  std::string address;
  std::string bytes;
  std::vector<std::string> notifications;
  std::function<void()> on_notification;
  Memory memory;
  transfer::Agent agent;
  transfer::Exposure exposure;
};

// What became of one batch.
struct Moved {
  transfer::BatchId id{};
  int failures = 0;
  int answers = 0;
  transfer::Report report;
};

// Starts a batch from the agent's pool, which must be accepted.
std::shared_ptr<Moved> Move(PoolAgent& from, const transfer::Segment& to,
                            const std::vector<transfer::Block>& blocks, transfer::Batch batch = {});
transfer::Report Finish(Rig& rig, const std::shared_ptr<Moved>& batch);

}  // namespace fenceline::test
