#include <fenceline/fenceline.h>

#include <iostream>
#include <string>
#include <vector>

namespace transfer = fenceline::transfer;

int main() try {
  // The target, usually a process of its own. value() throws if a step failed.
  std::string pool(12, '.');
  fenceline::Engine target_engine = fenceline::Open("tcp").value();
  const std::string address = target_engine.Listen("127.0.0.1:0").value();
  const fenceline::Memory pool_memory = target_engine.Register(pool.data(), pool.size()).value();
  transfer::Agent target = transfer::Agent::Start(target_engine).value();
  transfer::Exposure exposure = target.Expose("pool", pool_memory).value();
  const fenceline::Runner runner(target_engine);  // A thread that drives the engine.

  // The initiator writes two blocks, each to its own place in the pool.
  std::string data = "worldhello, ";
  fenceline::Engine engine = fenceline::Open("tcp").value();
  const fenceline::Memory memory = engine.Register(data.data(), data.size()).value();
  transfer::Agent agent = transfer::Agent::Start(engine).value();
  const transfer::Segment segment = agent.Open(address, "pool").value();
  const std::vector<transfer::Block> blocks = {{.local = 0, .remote = 7, .bytes = 5},
                                               {.local = 5, .remote = 0, .bytes = 7}};
  // With a notification, success also means that the target's processor can see the bytes.
  const transfer::Report report =
      agent.Run({.memory = &memory, .segment = &segment, .blocks = blocks, .notify = "done"});
  if (!report.status.ok()) throw fenceline::Error(report.status);

  exposure = {};  // The target takes its memory back. No peer touches it after this.
  std::cout << pool << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
