// The RPC workload: each call sends `size` bytes and gets `size` bytes back, or gets rows of a
// table.
#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "tools/bench.h"
#include "transport/base/pages.h"
#include "transport/base/pattern.h"
#include "transport/base/random.h"
#include "transport/base/text.h"
#include "transport/base/wire.h"

namespace fenceline::tools {
namespace {

using namespace std::chrono_literals;
using Clock = Tally::Clock;
using internal::FillPattern;
using internal::HasPattern;

// A method of zero asks for no checks. Otherwise it has this bit and the low bits of the call's
// seed.
constexpr uint32_t kVerify = uint32_t{1} << 31;
// Shorter requests are copied into the slot, as a user would have them.
constexpr size_t kLendFromBytes = 4096;

// Reading the clock is a fifth of a small call's cost, so from here on one call in eight is timed.
constexpr size_t kSampledFromDepth = 32;

// This method gets rows. Its request is their size and their numbers, as u32.
constexpr uint32_t kGetRows = 1;
// As much as the buffer of a 1 MiB write, to which the gets are compared.
constexpr size_t kTableBytes = size_t{1} << 20;
constexpr size_t kMaxRows = 65536;

std::vector<std::byte> NewTable() {
  std::vector<std::byte> table(kTableBytes);
  FillPattern(table, kGetRows);
  return table;
}

void ParseRpcFlags(const BenchFlags& flags, Load& load) {
  const uint64_t lanes = Flag("--lanes", internal::ParseCount(flags.lanes));
  if (lanes == 0 || lanes > rpc::kMaxLanesPerShard)
    UsageError(fmt::format("--lanes: give 1 to {}", rpc::kMaxLanesPerShard));
  load.lanes = static_cast<uint32_t>(lanes);
  if (flags.rows.empty()) return;
  load.rows = Flag("--rows", internal::ParseCount(flags.rows));
  if (load.rows == 0 || load.rows > kMaxRows || load.size == 0 || load.size > kTableBytes ||
      load.rows * load.size > rpc::ServerOptions().max_response_bytes) {
    UsageError(fmt::format(
        "--rows: give 1 to {}, each of a --size from 1 B to 1 MiB, and at most {} in all", kMaxRows,
        internal::FormatSize(rpc::ServerOptions().max_response_bytes)));
  }
}

class RpcServing {
 public:
  explicit RpcServing(Engine& engine)
      : table_memory_(engine.Register(table_.data(), table_.size()).value()),
        server_(rpc::Server::Start(engine, {}, [this](rpc::Request request) {
                  request.method() == kGetRows ? GetRows(request) : Serve(request);
                }).value()) {}

 private:
  void GetRows(rpc::Request& request) {
    const Bytes data = request.data();
    rows_.clear();
    for (size_t at = 4; at + 4 <= data.size(); at += 4) {
      const size_t size = internal::Load<uint32_t>(data.data());
      const size_t start = std::min(kTableBytes, size * internal::Load<uint32_t>(data.data() + at));
      rows_.emplace_back(table_.data() + start, size);
    }
    (void)request.Gather(table_memory_, rows_);
  }

  void Serve(rpc::Request& request) {
    const Bytes data = request.data();
    const std::span<std::byte> response =
        request.buffer().first(std::min(data.size(), request.buffer().size()));
    if (request.method() != 0) {
      const bool has_seed = data.size() >= sizeof(uint64_t);
      const uint64_t seed = has_seed ? internal::Load<uint64_t>(data.data()) : request.method();
      if ((static_cast<uint32_t>(seed) | kVerify) != request.method() || !HasPattern(data, seed)) {
        problem_ = "the server got wrong bytes";
      } else if (has_seed && std::exchange(recent_[seed % recent_.size()], seed) == seed) {
        problem_ = "the server ran a call twice";
      }
      // It stays, because the call that was wrong may be one that nobody waits for any more.
      if (problem_ != nullptr) {
        (void)request.Fail(problem_);
        return;
      }
      FillPattern(response, ~seed);
    }
    (void)request.Reply(response);
  }

  std::vector<uint64_t> recent_ = std::vector<uint64_t>(65536);
  const char* problem_ = nullptr;
  std::vector<std::byte> table_ = NewTable();
  Memory table_memory_;
  std::vector<Bytes> rows_;
  rpc::Server server_;
};

class RpcDriver final : public Driver {
 public:
  RpcDriver(Engine& engine, const std::string& address, const Load& load, Tally& tally)
      : engine_(engine), load_(load), tally_(tally), callers_(load.depth) {
    const size_t request_bytes = load.rows > 0 ? 4 * (load.rows + 1) : load.size;
    const size_t stride = internal::RoundUp(request_bytes + 1, internal::kCacheLineBytes);
    buffers_ = internal::Pages::Allocate(stride * load.depth).value();
    memory_ = engine.Register(buffers_.bytes().data(), buffers_.bytes().size()).value();
    for (size_t i = 0; i < load.depth; ++i) {
      callers_[i].buffer = buffers_.bytes().subspan(i * stride, request_bytes);
      callers_[i].is_timed = load.depth < kSampledFromDepth || load.verify || i % 8 == 0;
      FillPattern(callers_[i].buffer, kPoison);
    }
    rpc::ClientOptions options{
        .shards = {address}, .request_bytes = request_bytes, .response_bytes = response_bytes()};
    // A slot is taken until its callback returns, and that callback starts the next call.
    const auto wanted = static_cast<uint32_t>(load.depth + 1);
    options.lanes = std::max(load.lanes, (wanted - 1) / rpc::kMaxSlotsPerLane + 1);
    options.slots_per_lane = (wanted - 1) / options.lanes + 1;
    options.max_queued_calls = wanted;
    options.max_queued_bytes = SIZE_MAX;
    client_ = rpc::Client::Connect(engine, options).value();
  }

  ~RpcDriver() override {
    *alive_ = false;
    client_ = {};
    for (const Caller& caller : callers_) CheckUntouched(caller);
  }

  Status WaitUntilReady(Duration timeout) override { return client_.WaitUntilReady(timeout); }
  bool idle() const override { return in_flight_ == 0; }

  void CancelAll() override {
    for (const Caller& caller : callers_) client_.Cancel(caller.id);
  }

  void Start() override {
    for (Caller& caller : callers_) Call(caller, Clock::now());
  }

 private:
  static constexpr uint64_t kPoison = 0xdeaddeaddeaddead;

  struct Caller {
    std::span<std::byte> buffer;
    rpc::CallId id{};
    uint64_t seed = 0;
    Clock::time_point started;
    bool awaits_answer = false;
    bool is_timed = true;
  };

  bool lends() const { return load_.rows == 0 && (load_.verify || load_.size >= kLendFromBytes); }
  size_t response_bytes() const { return load_.size * std::max<size_t>(load_.rows, 1); }

  void ChooseRows(const Caller& caller) {
    internal::Store(caller.buffer.data(), static_cast<uint32_t>(load_.size));
    const uint64_t rows = kTableBytes / load_.size;
    for (size_t row = 1; row <= load_.rows; ++row) {
      internal::Store(&caller.buffer[4 * row],
                      static_cast<uint32_t>((random_.Next() >> 32) * rows >> 32));
    }
  }

  bool IsRight(const Caller& caller, Bytes response) const {
    if (load_.rows == 0) return HasPattern(response, ~caller.seed);
    for (size_t row = 0; row < load_.rows; ++row) {
      const size_t number = internal::Load<uint32_t>(&caller.buffer[4 * (row + 1)]);
      if (std::memcmp(response.data() + row * load_.size, &table_[number * load_.size],
                      load_.size) != 0)
        return false;
    }
    return true;
  }

  void Call(Caller& caller, Clock::time_point now) {
    if (!tally_.running(now)) return;
    uint32_t method = 0;
    if (load_.rows > 0) {
      method = kGetRows;
      ChooseRows(caller);
    } else if (load_.verify) {
      CheckUntouched(caller);
      method = static_cast<uint32_t>(++last_seed_) | kVerify;
      caller.seed = load_.size >= sizeof(uint64_t) ? last_seed_ : method;
      FillPattern(caller.buffer, caller.seed);
      now = Clock::now();
    }
    caller.started = now;
    caller.awaits_answer = true;
    ++tally_.started;
    Callback<void()> on_released;
    if (lends()) on_released = [this, &caller] { OnReleased(caller); };
    const Result<rpc::CallId> started = client_.Start(
        {.method = method,
         .request = caller.buffer,
         .timeout = load_.deadline,
         .memory = lends() ? &memory_ : nullptr},
        [this, &caller, id = caller.seed](const rpc::Response& response) {
          OnResponse(caller, id, response);
        },
        std::move(on_released));
    if (started.ok()) {
      caller.id = *started;
      ++in_flight_;
      return;
    }
    tally_.Failed(started.status());
    if (load_.verify) FillPattern(caller.buffer, kPoison);
    engine_.After(10ms, [this, &caller, alive = alive_] {
      if (*alive) Call(caller, Clock::now());
    });
  }

  void OnResponse(Caller& caller, uint64_t seed, const rpc::Response& response) {
    const Clock::time_point now = caller.is_timed ? last_reading_ = Clock::now() : last_reading_;
    if (!std::exchange(caller.awaits_answer, false) || seed != caller.seed) {
      tally_.Wrong("a call was answered twice");
      return;
    }
    if (!response.status.ok()) {
      if (response.status.code() == Code::kHandlerFailed) tally_.Wrong(response.status.message());
      tally_.Failed(response.status);
    } else {
      if (response.data.size() != response_bytes() ||
          (load_.verify && !IsRight(caller, response.data))) {
        tally_.Wrong("a response had wrong bytes");
      }
      const size_t bytes = caller.buffer.size() + response_bytes();
      caller.is_timed ? tally_.Succeeded(caller.started, now, bytes)
                      : tally_.SucceededUntimed(bytes);
    }
    if (lends()) return;
    --in_flight_;
    Call(caller, now);
  }

  // A late read of the poison shows on the server, and a late write shows here.
  void OnReleased(Caller& caller) {
    if (caller.awaits_answer) tally_.Wrong("a request was released before its answer");
    if (load_.verify) FillPattern(caller.buffer, kPoison);
    --in_flight_;
    Call(caller, Clock::now());
  }

  void CheckUntouched(const Caller& caller) {
    if (load_.verify && lends() && !HasPattern(caller.buffer, kPoison)) {
      tally_.Wrong("a released buffer changed");
    }
  }

  Engine& engine_;
  const Load load_;
  Tally& tally_;
  std::vector<Caller> callers_;
  internal::Pages buffers_;
  Memory memory_;
  rpc::Client client_;
  const std::vector<std::byte> table_ = load_.rows > 0 ? NewTable() : std::vector<std::byte>();
  internal::Random random_{1};
  size_t in_flight_ = 0;
  Clock::time_point last_reading_;
  uint64_t last_seed_ = internal::SystemRandom();
  std::shared_ptr<bool> alive_ = std::make_shared<bool>(true);
};

}  // namespace

Workload RpcWorkload() {
  return {.name = "rpc",
          .parse = ParseRpcFlags,
          .serve = [](Engine& engine) { return std::make_shared<RpcServing>(engine); },
          .drive =
              [](Engine& engine, const std::string& address, const Load& load, Tally& tally) {
                return std::make_unique<RpcDriver>(engine, address, load, tally);
              }};
}

}  // namespace fenceline::tools
