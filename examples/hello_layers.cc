#include <fenceline/fenceline.h>

#include <array>
#include <iostream>
#include <string>
#include <vector>

namespace transfer = fenceline::transfer;

int main() try {
  constexpr size_t kPageBytes = 3;

  // Decode, usually a process of its own, lends pages 3 and 1 of both layers.
  std::string keys(4 * kPageBytes, '.');
  std::string values(4 * kPageBytes, '.');
  fenceline::Engine decode = fenceline::Open("tcp").value();
  const std::string address = decode.Listen("127.0.0.1:0").value();
  transfer::Agent lender = transfer::Agent::Start(decode).value();
  const fenceline::Runner runner(decode);
  const std::vector<fenceline::MemoryRegion> layers = {{keys.data(), keys.size()},
                                                       {values.data(), values.size()}};
  const fenceline::Memory cache = decode.Register(layers).value();
  transfer::Exposure loan = lender.Lend(cache, kPageBytes, std::vector<uint32_t>{3, 1}).value();

  // Prefill has two pages in each layer.
  std::string text = "hello, world";
  fenceline::Engine prefill = fenceline::Open("tcp").value();
  const std::vector<fenceline::MemoryRegion> halves = {{text.data(), 6}, {&text[6], 6}};
  const fenceline::Memory source = prefill.Register(halves).value();
  transfer::Agent agent = transfer::Agent::Start(prefill).value();
  const transfer::Segment segment = agent.Open(address, loan.name()).value();
  const std::array<uint32_t, 2> pages = {0, 1};

  // The blocks are said once, and move in every layer.
  const std::vector<transfer::Block> blocks = transfer::Pages(kPageBytes, pages, pages).value();
  const transfer::Report report =
      agent.Run({.memory = &source, .segment = &segment, .blocks = blocks, .notify = "done"});
  if (!report.status.ok()) throw fenceline::Error(report.status);

  loan = {};
  std::cout << keys.substr(9) << keys.substr(3, 3) << values.substr(9) << values.substr(3, 3)
            << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
