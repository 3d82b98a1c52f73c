// Our own cost, for ci/bench to count under callgrind: all that happens inside Measured().
//
//   probe rpc|transfer|idle [depth=N] [peers=N] [lanes=N] [batch=N] [regions=N] [slots=N]
//                           [layers=N] [busy=PEERS] [count=N] [device=D]
//
// It prints the operations that it measured, the seconds that they took, the allocations that they
// made, and the bytes that setting up added to the heap, for all engines.
#include <fenceline/fenceline.h>
#include <fmt/core.h>
#include <malloc.h>

#include <cstdlib>
#include <deque>
#include <map>

#include "benchmarks/instant_device.h"

namespace {

size_t allocations = 0;  // NOLINT(*-non-const-global-variables)

}  // namespace

void* operator new(size_t bytes) {
  ++allocations;
  return std::malloc(bytes);  // NOLINT(*-no-malloc)
}
void operator delete(void* memory) noexcept { std::free(memory); }  // NOLINT(*-no-malloc)
void operator delete(void* memory, size_t /*bytes*/) noexcept { operator delete(memory); }

namespace fenceline::benchmarks {
namespace {

constexpr size_t kBlockBytes = 4096;

// The first engine drives all the others. Each loop is driven in turn, by this thread.
class Probe {
 public:
  explicit Probe(std::map<std::string, std::string> settings) : settings_(std::move(settings)) {
    for (size_t i = 0; i <= Setting("peers", 1); ++i) {
      engines_.push_back(settings_.contains("device") ? Open(settings_["device"]).value()
                                                      : OpenInstantEngine());
      addresses_.push_back(engines_.back().Listen("127.0.0.1:0").value());
    }
    addresses_.erase(addresses_.begin());
    heap_before_ = mallinfo2().uordblks;
  }

  void SetUpCalls() {
    for (uint32_t shard = 0; shard < addresses_.size(); ++shard) {
      const rpc::ServerOptions options{.shard = shard,
                                       .shards = static_cast<uint32_t>(addresses_.size())};
      servers_.push_back(rpc::Server::Start(engines_[shard + 1], options, [](rpc::Request request) {
                           (void)request.Reply(request.data());
                         }).value());
    }
    client_ = rpc::Client::Connect(engines_[0],
                                   {.shards = addresses_,
                                    .lanes = static_cast<uint32_t>(Setting("lanes", 1)),
                                    .slots_per_lane = static_cast<uint32_t>(Setting("slots", 128)),
                                    .request_bytes = 64,
                                    .response_bytes = 64})
                  .value();
    while (!client_.WaitUntilReady({}).ok()) PollAll();
  }

  void Call(uint32_t shard) {
    static constexpr std::array<char, 64> kRequest{};
    client_
        .Start({.shard = shard,
                .request = Bytes(kRequest.data(), kRequest.size()),
                .timeout = std::chrono::minutes(5)},
               [this, shard](const rpc::Response& response) {
                 if (!response.status.ok()) throw Error(response.status);
                 ++done_;
                 Call(shard);
               })
        .value();
  }

  void SetUpTransfers() {
    const size_t batch = Setting("batch", 64);
    const size_t layers = Setting("layers", 1);
    for (size_t i = 0; i < batch / layers; ++i)
      blocks_.push_back(
          {.local = 2 * i * kBlockBytes, .remote = 2 * i * kBlockBytes, .bytes = kBlockBytes});
    pool_.resize(2 * batch * kBlockBytes);
    std::vector<MemoryRegion> parts;
    for (size_t at = 0; at < pool_.size(); at += pool_.size() / layers) {
      parts.push_back({&pool_[at], pool_.size() / layers});
    }
    for (Engine& engine : engines_) agents_.push_back(transfer::Agent::Start(engine).value());
    for (size_t region = 0; region < Setting("regions", 1); ++region) {
      for (size_t peer = 1; peer < engines_.size(); ++peer) {
        const std::string name = std::to_string(region);
        const Memory& theirs = memories_.emplace_back(engines_[peer].Register(parts).value());
        exposures_.push_back(agents_[peer].Expose(name, theirs).value());
        routes_.emplace_back(engines_[0].Register(parts).value(),
                             agents_[0].Open(addresses_[peer - 1], name).value());
      }
    }
  }

  void Transfer() {
    const auto& [memory, segment] = routes_[next_route_++ % routes_.size()];
    agents_[0]
        .Submit({.memory = &memory,
                 .segment = &segment,
                 .blocks = blocks_,
                 .timeout = std::chrono::minutes(5)},
                [this](const transfer::Report& report) {
                  if (!report.status.ok()) throw Error(report.status);
                  done_ += report.blocks.size();
                  Transfer();
                })
        .value();
  }

  void Run(std::string_view work) {
    work == "transfer" ? SetUpTransfers() : SetUpCalls();
    const size_t heap = mallinfo2().uordblks - heap_before_;
    idle_ = work == "idle";
    for (size_t i = 0; i < Setting("depth", 1) * Setting("busy", addresses_.size()) && !idle_;
         ++i) {
      work == "rpc" ? Call(i % Setting("busy", addresses_.size())) : Transfer();
    }
    polled_ = idle_ ? 1 : 1 + Setting("busy", addresses_.size());
    const size_t count = Setting("count", 100'000);
    Repeat(count / 2);
    PaceInstantClock();
    Repeat(count / 2);
    const size_t allocations_before = allocations;
    const auto start = std::chrono::steady_clock::now();
    const size_t operations = Measured(count);
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    fmt::print("{} {} {} {}\n", operations, took.count(), allocations - allocations_before, heap);
  }

 private:
  size_t Setting(const std::string& name, size_t fallback) const {
    return settings_.contains(name) ? std::stoul(settings_.at(name)) : fallback;
  }

  void PollAll() {
    for (Engine& engine : engines_) engine.Poll();
  }

  size_t Repeat(size_t count) {
    for (done_ = 0; done_ < count; done_ += idle_ ? 1 : 0) {
      for (size_t i = 0; i < polled_; ++i) engines_[i].Poll();
    }
    return done_;
  }

  [[gnu::noinline]] size_t Measured(size_t count) { return Repeat(count); }

  std::map<std::string, std::string> settings_;
  std::vector<Engine> engines_;
  std::vector<std::string> addresses_;
  size_t heap_before_ = 0;
  size_t polled_ = 0;
  bool idle_ = false;
  size_t done_ = 0;
  std::vector<rpc::Server> servers_;
  rpc::Client client_;
  std::vector<std::byte> pool_;
  std::vector<transfer::Block> blocks_;
  std::vector<transfer::Agent> agents_;
  std::deque<Memory> memories_;
  std::vector<transfer::Exposure> exposures_;
  std::vector<std::pair<Memory, transfer::Segment>> routes_;
  size_t next_route_ = 0;
};

}  // namespace
}  // namespace fenceline::benchmarks

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  std::map<std::string, std::string> settings;
  for (const std::string& word : words)
    settings[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  // Its work never ends, so it is not taken down.
  (new fenceline::benchmarks::Probe(settings))->Run(words.at(0));
} catch (const std::exception& error) {
  fmt::print(stderr, "error: {}\n", error.what());
  return 1;
}
