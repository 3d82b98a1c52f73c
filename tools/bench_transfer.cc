// The transfer workload: batches of scattered blocks, between two pools with the same layout.
//
// The driver asks for a pool of its own by RPC. With --verify the pools' bytes follow from a seed
// that differs for each batch. The server checks a write when its notification comes. For reads it
// refills the blocks on each notification, for the next read of them.
#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <vector>

#include "tools/bench.h"
#include "tools/bench_memory.h"
#include "transport/base/random.h"
#include "transport/base/text.h"
#include "transport/base/wire.h"

namespace fenceline::tools {
namespace {

using namespace std::chrono_literals;
using transfer::Op;

constexpr size_t kMaxPoolBytes = size_t{64} << 30;
constexpr const char* kPoolService = "bench-transfer";
// The server frees the pool of a driver that has been silent for this long.
constexpr Duration kPoolLease = 30s;

// A pool is divided into groups of one batch each. A group's blocks have a gap after each.
// If the pool is one block, every block of every batch is that one.
struct PoolLayout {
  uint64_t size = 0;
  uint64_t batch = 0;
  uint64_t groups = 0;
  uint8_t on_gpu = 0;

  std::string Request(std::string_view name, uint64_t wanted_groups) const {
    return internal::Encode(name, size, batch, wanted_groups, on_gpu);
  }

  uint64_t stride() const { return batch == 1 ? size : 2 * size; }
  uint64_t bytes() const { return std::max<uint64_t>(groups * batch * stride(), 1); }
  uint64_t Offset(uint64_t group, uint64_t block) const {
    return (group * batch + block) * stride();
  }

  void Fill(BenchMemory& pool, uint64_t group, uint64_t seed) const {
    for (uint64_t i = 0; i < batch; ++i) {
      pool.Fill(Offset(group, i), size, seed + i);
    }
  }
  bool Has(const BenchMemory& pool, uint64_t group, uint64_t seed) const {
    for (uint64_t i = 0; i < batch; ++i) {
      if (!pool.Has(Offset(group, i), size, seed + i)) return false;
    }
    return true;
  }
};

PoolLayout LayoutOf(const Load& load) {
  PoolLayout layout{.size = load.size,
                    .batch = load.pool == load.size ? 1 : load.batch,
                    .on_gpu = static_cast<uint8_t>(load.on_gpu)};
  layout.groups =
      std::max<size_t>(load.pool / std::max<size_t>(layout.batch * layout.stride(), 1), 1);
  return layout;
}

class TransferServing {
 public:
  explicit TransferServing(Engine& engine)
      : engine_(engine),
        agent_(transfer::Agent::Start(
                   engine, {.on_notification = [this](const auto& news) { OnNotification(news); }})
                   .value()),
        server_(rpc::Server::Start(engine, {.service = kPoolService}, [this](rpc::Request request) {
                  Serve(request);
                }).value()) {
    ExpireLater();
  }

  ~TransferServing() { *alive_ = false; }

 private:
  struct Pool {
    PoolLayout layout;
    std::unique_ptr<BenchMemory> pages;
    Memory memory;
    transfer::Exposure exposure;
    uint64_t wrong = 0;
    Duration renewed{};
  };

  // Makes the pool unless it exists, and answers with the number of wrong batches. No groups ends
  // it.
  void Serve(rpc::Request& request) {
    std::string_view name;
    PoolLayout layout;
    if (!internal::Decode(request.data().text(), name, layout.size, layout.batch, layout.groups,
                          layout.on_gpu) ||
        2.0 * static_cast<double>(layout.size + 1) * static_cast<double>(layout.batch) *
                static_cast<double>(layout.groups) >
            4.0 * kMaxPoolBytes) {
      (void)request.Fail("the pool is too large");
      return;
    }
    auto found = pools_.find(name);
    if (found == pools_.end() && layout.groups > 0) {
      try {
        found = pools_.emplace(name, MakePool(name, layout)).first;
      } catch (const Error& error) {
        (void)request.Fail(error.what());
        return;
      }
    }
    (void)request.Reply(internal::Encode(found != pools_.end() ? found->second.wrong : 0));
    if (found == pools_.end()) return;
    found->second.renewed = engine_.now();
    if (layout.groups == 0) pools_.extract(found);
  }

  Pool MakePool(std::string_view name, const PoolLayout& layout) {
    Pool pool{.layout = layout,
              .pages = std::make_unique<BenchMemory>(layout.bytes(), layout.on_gpu != 0)};
    pool.memory = engine_.Register(pool.pages->bytes().data(), layout.bytes()).value();
    pool.exposure = agent_.Expose(name, pool.memory).value();
    return pool;
  }

  void OnNotification(const transfer::Notification& news) {
    const auto found = pools_.find(news.exposure);
    if (found == pools_.end()) return;
    Pool& pool = found->second;
    Op op{};
    uint64_t group = 0;
    uint64_t seed = 0;
    if (!internal::Decode(news.payload.text(), op, group, seed) || group >= pool.layout.groups) {
      ++pool.wrong;
    } else if (op == Op::kRead) {
      pool.layout.Fill(*pool.pages, group, seed);
    } else {
      pool.wrong += pool.layout.Has(*pool.pages, group, seed) ? 0 : 1;
    }
  }

  void ExpireLater() {
    engine_.After(kPoolLease / 3, [this, alive = alive_] {
      if (!*alive) return;
      std::erase_if(pools_,
                    [&](auto& entry) { return engine_.now() - entry.second.renewed > kPoolLease; });
      ExpireLater();
    });
  }

  Engine& engine_;
  transfer::Agent agent_;
  std::map<std::string, Pool, std::less<>> pools_;
  rpc::Server server_;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>(true);
};

class TransferDriver final : public Driver {
 public:
  TransferDriver(Engine& engine, std::string address, const Load& load, Tally& tally)
      : engine_(engine),
        address_(std::move(address)),
        load_(load),
        tally_(tally),
        layout_(LayoutOf(load)),
        pages_(layout_.bytes(), load.on_gpu),
        agent_(transfer::Agent::Start(engine).value()),
        control_(rpc::Client::Connect(engine, {.shards = {address_},
                                               .service = kPoolService,
                                               .lanes = 1,
                                               .slots_per_lane = 4,
                                               .request_bytes = 256,
                                               .response_bytes = 256})
                     .value()),
        callers_(load.depth),
        blocks_(load.batch) {
    groups_.resize(load.verify ? layout_.groups : 0);
    for (size_t group = 0; group < groups_.size(); ++group) layout_.Fill(pages_, group, kPoison);
    memory_ = engine.Register(pages_.bytes().data(), layout_.bytes()).value();
    NewPool();
  }

  ~TransferDriver() override {
    *alive_ = false;
    agent_ = {};
    for (size_t group = 0; group < groups_.size(); ++group) CheckUntouched(group);
    const std::string request = layout_.Request(name_, 0);
    if (has_pool_) NoteWrong(control_.Invoke({.request = request, .timeout = 1s}).text());
  }

  Status WaitUntilReady(Duration timeout) override {
    if (Status status = control_.WaitUntilReady(has_pool_ ? 0s : timeout); !status.ok())
      return status;
    engine_.RunUntil([&] { return has_pool_ || !refusal_.ok(); }, timeout);
    return refusal_.ok() ? segment_.WaitUntilReady(timeout) : refusal_;
  }

  bool idle() const override { return in_flight_ == 0; }

  void CancelAll() override {
    for (const Caller& caller : callers_) agent_.Cancel(caller.id);
  }

  void Start() override {
    for (Caller& caller : callers_) Submit(caller, Tally::Clock::now());
  }

 private:
  static constexpr uint64_t kPoison = 0xdeaddeaddeaddead;

  struct Caller {
    transfer::BatchId id{};
    uint64_t group = 0;
    uint64_t seed = 0;
    uint64_t pool = 0;
    Tally::Clock::time_point started;
    bool awaits_answer = false;
  };
  struct Group {
    bool busy = false;
    std::optional<uint64_t> remote_seed;  // Of the server's bytes, if that is known.
  };

  // At the start, after the server has restarted, and when an old write may still land in the last.
  void NewPool() {
    if (has_pool_) Ask(name_, 0);
    name_ = fmt::format("bench-{:x}", internal::SystemRandom());
    segment_ = agent_.Open(address_, name_).value();
    ++pools_;
    wrong_on_server_ = 0;
    for (Group& group : groups_) group.remote_seed.reset();
    Renew(pools_);
  }

  void Renew(uint64_t pool) {
    if (pool != pools_) return;
    Ask(name_, layout_.groups);
    engine_.After(100ms, [this, pool, alive = alive_] {
      if (*alive) Renew(pool);
    });
  }

  void Ask(const std::string& name, uint64_t groups) {
    const auto on_response = [this, pool = pools_, alive = alive_](const rpc::Response& response) {
      if (!*alive) return;
      if (response.status.code() == Code::kHandlerFailed) refusal_ = response.status;
      has_pool_ = has_pool_ || response.status.ok();
      if (pool == pools_) NoteWrong(response.data.text());
    };
    const std::string request = layout_.Request(name, groups);
    static_cast<void>(control_.Start({.request = request, .timeout = 2s}, on_response));
  }

  void NoteWrong(std::string_view response) {
    uint64_t total = 0;
    internal::Decode(response, total);
    for (; wrong_on_server_ < total; ++wrong_on_server_) tally_.Wrong("the server got wrong bytes");
  }

  // Returns the notification.
  std::string_view PrepareChecks(Caller& caller) {
    while (groups_[caller.group].busy) caller.group = next_group_++ % layout_.groups;
    groups_[caller.group].busy = true;
    CheckUntouched(caller.group);
    caller.seed = last_seed_ += layout_.batch;
    if (load_.op == Op::kWrite) layout_.Fill(pages_, caller.group, caller.seed);
    payload_ = internal::Encode(load_.op, caller.group, caller.seed);
    return payload_;
  }

  void Submit(Caller& caller, Tally::Clock::time_point now) {
    if (!tally_.running(now)) return;
    caller.group = next_group_++ % layout_.groups;
    transfer::Batch batch{.op = load_.op,
                          .memory = &memory_,
                          .segment = &segment_,
                          .blocks = blocks_,
                          .timeout = load_.deadline};
    if (load_.verify) batch.notify = PrepareChecks(caller);
    for (size_t i = 0; i < blocks_.size(); ++i) {
      const uint64_t offset = layout_.Offset(caller.group, layout_.batch == 1 ? 0 : i);
      blocks_[i] = {.local = offset, .remote = offset, .bytes = load_.size};
    }
    caller.started = load_.verify ? Tally::Clock::now() : now;
    caller.awaits_answer = true;
    caller.pool = pools_;
    ++tally_.started;
    ++in_flight_;
    const Result<transfer::BatchId> started =
        agent_.Submit(batch, [this, &caller](const auto& report) { OnDone(caller, report); });
    if (started.ok()) {
      caller.id = *started;
      return;
    }
    engine_.After(1ms, [this, &caller, alive = alive_, status = started.status()] {
      if (*alive) OnDone(caller, {.status = status, .blocks = {}});
    });
  }

  void OnDone(Caller& caller, const transfer::Report& report) {
    const Tally::Clock::time_point now = Tally::Clock::now();
    if (!std::exchange(caller.awaits_answer, false)) {
      tally_.Wrong("a batch was answered twice");
      return;
    }
    --in_flight_;
    if (report.status.ok()) {
      tally_.Succeeded(caller.started, now, load_.size * load_.batch);
    } else {
      tally_.Failed(report.status);
    }
    if (load_.verify) Check(caller, report);
    if (!*alive_) return;
    const bool in_doubt = !report.peer_is_quiet || report.notification == transfer::Fate::kUnknown;
    if (caller.pool == pools_ &&
        (report.status.code() == Code::kStale || (load_.verify && in_doubt))) {
      NewPool();
    }
    Submit(caller, now);
  }

  // A late read of the poison shows on the server, and a late write shows here.
  void Check(const Caller& caller, const transfer::Report& report) {
    Group& group = groups_[caller.group];
    if (load_.op == Op::kRead && caller.pool == pools_) {
      if (report.status.ok() && group.remote_seed &&
          !layout_.Has(pages_, caller.group, *group.remote_seed)) {
        tally_.Wrong("a read had wrong bytes");
      }
      if (report.notification == transfer::Fate::kDone) group.remote_seed = caller.seed;
    }
    layout_.Fill(pages_, caller.group, kPoison);
    group.busy = false;
  }

  void CheckUntouched(uint64_t group) {
    if (!layout_.Has(pages_, group, kPoison)) tally_.Wrong("a released buffer changed");
  }

  Engine& engine_;
  const std::string address_;
  const Load load_;
  Tally& tally_;
  const PoolLayout layout_;
  BenchMemory pages_;
  Memory memory_;
  transfer::Agent agent_;
  transfer::Segment segment_;
  std::string name_;
  uint64_t pools_ = 0;
  bool has_pool_ = false;
  Status refusal_;
  uint64_t wrong_on_server_ = 0;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>(true);
  rpc::Client control_;
  std::vector<Caller> callers_;
  std::vector<Group> groups_;
  std::vector<transfer::Block> blocks_;
  std::string payload_;
  uint64_t next_group_ = 0;
  uint64_t last_seed_ = internal::SystemRandom();
  size_t in_flight_ = 0;
};

void ParseTransferFlags(const BenchFlags& flags, Load& load) {
  const std::string op = internal::Lowercase(internal::Trim(flags.op));
  if (op != "write" && op != "read") {
    UsageError(
        fmt::format("--op: '{}' is neither write nor read", internal::Printable(flags.op, 64)));
  }
  load.op = op == "read" ? Op::kRead : Op::kWrite;
  const std::string memory = internal::Lowercase(internal::Trim(flags.memory));
  if (memory != "host" && memory != "gpu") {
    UsageError(fmt::format("--memory: '{}' is neither host nor gpu",
                           internal::Printable(flags.memory, 64)));
  }
  load.on_gpu = memory == "gpu";
  load.batch = Flag("--batch", internal::ParseCount(flags.batch));
  if (load.batch == 0 || load.batch > transfer::kMaxBlocks) {
    UsageError(fmt::format("--batch: give 1 to {}", transfer::kMaxBlocks));
  }
  const size_t one =
      load.batch * PoolLayout{.size = std::max<size_t>(load.size, 1), .batch = load.batch}.stride();
  // Batches in flight may share blocks, unless their bytes are checked.
  const size_t all = std::min(one, kMaxPoolBytes + 1) * load.depth;
  load.pool = flags.pool.empty() ? all : Flag("--pool", internal::ParseSize(flags.pool));
  if (load.pool > kMaxPoolBytes) {
    UsageError(
        fmt::format("--pool: the limit is {}; give less, or lower --size, --batch or --depth",
                    internal::FormatSize(kMaxPoolBytes)));
  }
  const bool repeats = load.pool == load.size && !load.verify;
  if (const size_t least = load.verify ? all : one; load.pool < least && !repeats) {
    UsageError(fmt::format("--pool: these blocks and their gaps need {}; give at least that",
                           internal::FormatSize(least)));
  }
  if (load.size == 0) load.pool = load.depth;
}

}  // namespace

Workload TransferWorkload() {
  return {.name = "transfer",
          .parse = ParseTransferFlags,
          .serve = [](Engine& engine) { return std::make_shared<TransferServing>(engine); },
          .drive =
              [](Engine& engine, const std::string& address, const Load& load, Tally& tally) {
                return std::make_unique<TransferDriver>(engine, address, load, tally);
              }};
}

}  // namespace fenceline::tools
