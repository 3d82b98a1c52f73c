// The C++ half of drop_in.py, which runs it: the same calls, written against transfer.h.
//
//   drop_in DEVICE REGIONS BLOCKS BYTES THREADS                   prints its address, and serves
//   drop_in DEVICE REGIONS BLOCKS BYTES THREADS ADDRESS SECONDS   prints calls a second
//
// A call writes BLOCKS blocks to each region, with a gap after each. A server ends with its input.
#include <fenceline/fenceline.h>
#include <sys/mman.h>

#include <chrono>
#include <condition_variable>
#include <future>
#include <iostream>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace {

namespace transfer = fenceline::transfer;
using Clock = std::chrono::steady_clock;

struct Shape {
  size_t region_bytes() const { return 2 * bytes * blocks * threads; }

  size_t regions;
  size_t blocks;
  size_t bytes;
  size_t threads;
};

std::vector<fenceline::Memory> Register(fenceline::Engine& engine, const Shape& shape) {
  std::vector<fenceline::Memory> memories;
  while (memories.size() < shape.regions) {
    void* data = mmap(nullptr, shape.region_bytes(), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
    memories.push_back(engine.Register(data, shape.region_bytes()).value());
  }
  return memories;
}

// Each way to wait is the fastest that suits its shape. One thread drives the loop itself.
void Call(fenceline::Engine& engine, transfer::Agent& agent,
          const std::vector<transfer::Batch>& batches, bool has_runner) {
  fenceline::Status status;
  if (batches.size() == 1) {
    status = agent.Run(batches.front()).status;
  } else {
    std::mutex mutex;
    std::condition_variable finished;
    size_t left = batches.size();
    for (const transfer::Batch& batch : batches) {
      const auto on_done = [&](const transfer::Report& report) {
        const std::scoped_lock lock(mutex);
        if (!report.status.ok()) status = report.status;
        if (--left == 0) finished.notify_one();
      };
      agent.Submit(batch, on_done).value();
    }
    if (!has_runner) engine.RunUntil([&] { return left == 0; });
    std::unique_lock lock(mutex);
    finished.wait(lock, [&] { return left == 0; });
  }
  if (!status.ok()) throw fenceline::Error(status);
}

double Drive(fenceline::Engine& engine, transfer::Agent& agent, const Shape& shape,
             const std::string& address, std::chrono::duration<double> length) {
  const std::vector<fenceline::Memory> memories = Register(engine, shape);
  std::vector<transfer::Segment> segments;
  while (segments.size() < shape.regions) {
    segments.push_back(agent.Open(address, std::to_string(segments.size())).value());
  }
  std::optional<fenceline::Runner> runner;
  if (shape.threads > 1) runner.emplace(engine);

  const auto work = [&](size_t thread, Clock::time_point end) {
    std::vector<transfer::Block> blocks;
    while (blocks.size() < shape.blocks) {
      const uint64_t offset = 2 * shape.bytes * (thread * shape.blocks + blocks.size());
      blocks.push_back({.local = offset, .remote = offset, .bytes = shape.bytes});
    }
    std::vector<transfer::Batch> batches(shape.regions);
    for (size_t i = 0; i < shape.regions; ++i) {
      batches[i] = {.memory = &memories[i], .segment = &segments[i], .blocks = blocks};
    }
    size_t calls = 0;
    do {
      Call(engine, agent, batches, runner.has_value());
      ++calls;
    } while (Clock::now() < end);
    return calls;
  };
  work(0, {});
  const Clock::time_point start = Clock::now();
  const Clock::time_point end = start + std::chrono::duration_cast<Clock::duration>(length);
  std::vector<std::future<size_t>> threads;
  while (threads.size() < shape.threads) {
    threads.push_back(std::async(std::launch::async, work, threads.size(), end));
  }
  size_t calls = 0;
  for (std::future<size_t>& thread : threads) calls += thread.get();
  return static_cast<double>(calls) / std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const Shape shape{.regions = std::stoul(words.at(1)),
                    .blocks = std::stoul(words.at(2)),
                    .bytes = std::stoul(words.at(3)),
                    .threads = std::stoul(words.at(4))};
  fenceline::Engine engine = fenceline::Open(words.at(0)).value();
  transfer::Agent agent = transfer::Agent::Start(engine).value();
  if (words.size() > 5) {
    const std::chrono::duration<double> length(std::stod(words.at(6)));
    std::cout << Drive(engine, agent, shape, words[5], length) << '\n';
    return 0;
  }
  const std::vector<fenceline::Memory> memories = Register(engine, shape);
  std::vector<transfer::Exposure> exposures(shape.regions);
  for (size_t i = 0; i < shape.regions; ++i) {
    exposures[i] = agent.Expose(std::to_string(i), memories[i]).value();
  }
  const fenceline::Runner runner(engine);
  std::cout << engine.Listen("127.0.0.1:0").value() << '\n' << std::flush;
  std::cin.get();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
