// `fenceline demo`: two shards and two clients, each a process. One shard is killed under load and
// started again. The clients contain no code to reconnect; they only repeat a call that failed.
#include "examples/embedding/demo.h"

#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <list>
#include <memory>
#include <optional>
#include <stdexcept>

#include "examples/embedding/table.h"
#include "examples/embedding/worker.h"

namespace embedding {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using fenceline::Event;

constexpr uint32_t kClients = 2;
constexpr uint32_t kBatch = 64;

// Shared by all processes. The rows outlive a shard, as they would in a mapped file.
struct Board {
  Clock::time_point start = Clock::now();
  std::array<ShardRows, kShards> rows{};
  std::array<std::array<char, 64>, kShards> addresses{};
  std::atomic<uint32_t> shards_started = 0;
  std::array<std::atomic<uint64_t>, kClients> rounds{};
  std::atomic<uint64_t> repeated_calls = 0;
  std::atomic<uint64_t> wrong_rows = 0;
  std::atomic<bool> failed = false;

  void Say(std::string_view who, std::string_view what) const {
    fmt::print("{:5.2f}s  {:<9} {}\n", std::chrono::duration<double>(Clock::now() - start).count(),
               who, what);
    std::fflush(stdout);
  }
};

void RunShard(Board& board, const std::string& device, uint32_t index,
              const std::atomic<bool>& stop) {
  fenceline::Engine engine =
      fenceline::Open(device, {.log_level = fenceline::LogLevel::kError}).value();
  const Shard shard(engine, index, board.rows[index]);
  char* published = board.addresses[index].data();
  const std::string address = engine.Listen(*published != '\0' ? published : "127.0.0.1:0").value();
  if (*published == '\0') address.copy(published, board.addresses[index].size() - 1);
  board.Say(fmt::format("shard {}", index),
            fmt::format("serves {} rows at {} over {}", kRowsPerShard, address, engine.device()));
  ++board.shards_started;
  while (!stop) engine.RunFor(20ms);
}

std::string Describe(const Event& event) {
  switch (event.kind) {
    case Event::Kind::kPeerLost: return fmt::format("lost {}: {}", event.peer, event.detail);
    case Event::Kind::kLaneBroken:
      return fmt::format("lane generation {} broke; its slots are in quarantine", event.generation);
    case Event::Kind::kLaneFenced:
      return fmt::format("lane generation {} is fenced: nothing can land in them now",
                         event.generation);
    case Event::Kind::kPeerBack: return fmt::format("{} is back {}", event.peer, event.detail);
    case Event::Kind::kLaneRebuilt:
      return fmt::format("lane rebuilt as generation {}, with fresh keys", event.generation);
    default: return {};
  }
}

// Client `index` owns its own rows, so it knows what each must hold.
void RunClient(Board& board, const std::string& device, uint32_t index,
               const std::atomic<bool>& stop) {
  const auto say = [&](const std::string& what) {
    if (index == 0 && !what.empty() && !stop) board.Say("client 0", what);
  };
  fenceline::Engine engine =
      fenceline::Open(device, {.log_level = fenceline::LogLevel::kError,
                               .on_event = [&](const Event& e) { say(Describe(e)); }})
          .value();
  Table table(engine, {board.addresses[0].data(), board.addresses[1].data()});

  // Both calls can be repeated whatever the outcome was. One that adds to a row could be repeated
  // only after "not run".
  const auto until_it_succeeds = [&](const auto& call) {
    fenceline::rpc::Answer answer = call();
    for (; !answer.status.ok() && !stop; answer = call()) {
      if (answer.outcome == fenceline::rpc::Outcome::kRan) throw fenceline::Error(answer.status);
      say(fmt::format("a call was answered \"{}\", and is repeated", ToString(answer.outcome)));
      ++board.repeated_calls;
    }
    return answer;
  };

  std::vector<Update> updates(kBatch);
  std::vector<uint32_t> keys(kBatch);
  for (uint32_t round = 0; !stop; ++round) {
    for (uint32_t i = 0; i < kBatch; ++i) {
      const uint32_t row = (round * 31 + i) * kClients % kRowsPerShard + index;
      keys[i] = updates[i].key = row * kShards + round % kShards;
      updates[i].row.fill(static_cast<float>(round % 10007) + static_cast<float>(i) / kBatch);
    }
    until_it_succeeds([&] { return table.Put(updates); });
    const fenceline::rpc::Answer rows = until_it_succeeds([&] { return table.Get(keys); });
    if (stop) break;
    for (uint32_t i = 0; i < kBatch; ++i) {
      const fenceline::Bytes expected(updates[i].row);
      if (rows.data.size() != kBatch * sizeof(Row) ||
          !std::ranges::equal(expected,
                              std::span(rows.data).subspan(i * sizeof(Row), sizeof(Row)))) {
        ++board.wrong_rows;
      }
    }
    ++board.rounds[index];
  }
}

template <typename Condition>
void Await(const Board& board, const Condition& condition) {
  const std::atomic<bool>& interrupted = Interrupted();
  for (const auto give_up = Clock::now() + 30s; !condition(); std::this_thread::sleep_for(2ms)) {
    if (interrupted) throw std::runtime_error("the demo was interrupted");
    if (board.failed) throw std::runtime_error("a process of the demo failed");
    if (Clock::now() > give_up) throw std::runtime_error("the demo made no progress for 30 s");
  }
}

void AwaitMoreRounds(const Board& board) {
  for (const std::atomic<uint64_t>& rounds : board.rounds) {
    Await(board, [&, target = rounds + 200] { return rounds >= target; });
  }
}

}  // namespace

bool RunDemo(const std::string& device) {
  void* shared =
      mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) throw std::bad_alloc();
  Board& board = *new (shared) Board;
  const bool threads = device.starts_with("sim");
  if (threads) {
    board.Say("demo", "the simulator lives in one process, so threads stand in for processes");
  }
  const auto checked = [&] { return (board.rounds[0] + board.rounds[1]) * kBatch; };

  std::array<std::optional<Worker>, kShards> shards;
  const auto start_shard = [&](uint32_t index) {
    shards[index].emplace(threads, board.failed,
                          [&, index](const auto& stop) { RunShard(board, device, index, stop); });
  };
  for (uint32_t index = 0; index < kShards; ++index) start_shard(index);
  Await(board, [&] { return board.shards_started == kShards; });
  std::list<Worker> clients;
  for (uint32_t index = 0; index < kClients; ++index) {
    clients.emplace_back(threads, board.failed,
                         [&, index](const auto& stop) { RunClient(board, device, index, stop); });
  }
  AwaitMoreRounds(board);
  board.Say("demo", fmt::format("{} clients have updated, read back and checked {} rows", kClients,
                                checked()));

  board.Say("demo", threads ? "stopping shard 1, under load" : "kill -9 shard 1, under load");
  shards[1]->Kill();
  std::this_thread::sleep_for(300ms);
  board.Say("demo", "starting shard 1 again, at the same address");
  start_shard(1);
  AwaitMoreRounds(board);

  clients.clear();
  board.Say("demo", fmt::format("{} rows checked, {} wrong; {} calls were repeated", checked(),
                                board.wrong_rows.load(), board.repeated_calls.load()));
  return board.wrong_rows == 0 && !board.failed;
}

}  // namespace embedding
