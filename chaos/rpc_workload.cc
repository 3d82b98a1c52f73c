#include "chaos/rpc_workload.h"

#include <fenceline/rpc.h>

#include <algorithm>

#include "chaos/harness.h"
#include "transport/base/errors.h"
#include "transport/base/pattern.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

// Where a request's method lies, which here is the number of the call.
constexpr size_t kSlotHeaderBytes = 20;
constexpr size_t kMethodOffset = DataHeader::kBytes + 4;

// Memory that is lent to the library once. It is kept to the end, to see that it stays as it was
// left.
struct LentBuffer {
  std::vector<std::byte> bytes;
  Memory memory;
  bool lent = false;
  int releases = 0;
};

struct CallState {
  uint32_t number = 0;
  Node* caller = nullptr;
  Node* server = nullptr;
  size_t size = 0;
  size_t reply = 0;
  std::string_view handler;
  rpc::CallId id{};
  TimePoint deadline;
  LentBuffer request;
  LentBuffer gathered;
  std::optional<DataHeader> sent_to;
  int runs = 0;
  int answers = 0;
  bool succeeded = false;
  bool said_not_run = false;
};

class RpcWorkload final : public Workload {
 public:
  RpcWorkload(Harness& harness, const Line& setup)
      : harness_(harness), setup_(setup), processes_(harness.nodes().size()) {}

  void OnStart(Node& node) override {
    const auto shards = static_cast<uint32_t>(setup_.Get("shards"));
    if (node.number > shards) return;
    Of(node).server =
        rpc::Server::Start(
            node.engine, {.shard = node.number - 1, .shards = shards, .copy_below_bytes = 100},
            [this, &node](rpc::Request request) { Handle(node, std::move(request)); })
            .value();
  }

  void OnStop(Node& node) override {
    Disconnect(node);
    Of(node).server = {};
    Of(node).draining.clear();
    Of(node).held.clear();
  }

  void Disconnect(Node& node) override {
    Of(node).client.reset();
    for (const CallState& call : calls_) {
      if (call.caller == &node && call.request.releases == 0) Violate(call, "outlived its client");
    }
  }

  void Apply(Node& node, const Line& step) override {
    if (step.Is("call")) {
      Call(node,
           {.server = &harness_.nodes()[step.Get("to") - 1],
            .size = step.Get("size"),
            .reply = step.Get("reply"),
            .handler = step.Word("handler")},
           harness_.Scaled(step.Time("timeout")), step.Word("lend") == "yes");
    } else if (step.Is("answer")) {
      AnswerOldest(node);
    } else if (step.Is("replace-server")) {
      ReplaceServer(node, step.Word("by") == "drain");
    } else if (step.Is("cancel")) {
      CancelNewest(node, step.Word("by") == "memory");
    } else {
      harness_.Note(node.number, Trace::Sort::kStep, 0, {},
                    [] { return std::string("destroys its client"); });
      Disconnect(node);
    }
  }

  // A message, or a write with immediate data, starts with the headers. A request is sent again
  // only if its server has said that it never arrived.
  void OnPost(Node& node, const Work& work) override {
    if (work.opcode != Opcode::kSend && !work.has_immediate) return;
    const std::byte* headers = work.local.front().data;
    if (node.recorder->ServiceOf(DataHeader::LoadFrom(headers)) != "rpc") return;
    // A message may go on with other calls, each after the payload of the last.
    const size_t end = work.opcode == Opcode::kSend ? work.local.front().bytes : 0;
    size_t skipped = 0;
    do {
      const std::byte* method = headers + skipped + kMethodOffset;
      const bool is_request = Load<uint16_t>(method - sizeof(uint16_t)) == 0;
      if (is_request) calls_.at(Load<uint32_t>(method) - 1).sent_to = DataHeader::LoadFrom(headers);
      skipped += kSlotHeaderBytes + Load<uint32_t>(method + sizeof(uint32_t));
    } while (DataHeader::kBytes + skipped < end);
  }

  bool FinishWork(Duration limit) override {
    return harness_.cluster().RunUntil(
        [&] {
          for (Node& node : harness_.nodes()) {
            while (!Of(node).held.empty()) AnswerOldest(node);
          }
          return unfinished_ == 0;
        },
        limit);
  }

  bool UseEverything(Duration limit) override { return FillEverySlot(limit); }

  void CheckAtEnd() override {
    for (const CallState& call : calls_) {
      for (const LentBuffer* buffer : {&call.request, &call.gathered}) {
        if (buffer->lent && buffer->releases == 0) Violate(call, "never released its memory");
        if (buffer->lent && !HasPattern(buffer->bytes, kPoisonSeed)) {
          Violate(call, "changed a buffer after releasing it");
        }
      }
    }
  }

 private:
  struct ProcessState {
    std::optional<rpc::Client> client;
    rpc::Server server;
    std::vector<rpc::Server> draining;
    std::deque<rpc::Request> held;
  };

  ProcessState& Of(const Node& node) { return processes_[node.number - 1]; }

  void Violate(const CallState& call, std::string_view what) {
    harness_.Violate(fmt::format("call {} {}", call.number, what));
  }

  rpc::Client& ClientOf(Node& node) {
    std::optional<rpc::Client>& client = Of(node).client;
    if (client) return *client;
    rpc::ClientOptions options{.lanes = static_cast<uint32_t>(setup_.Get("lanes")),
                               .slots_per_lane = static_cast<uint32_t>(setup_.Get("slots")),
                               .request_bytes = setup_.Get("slot-size"),
                               .response_bytes = setup_.Get("slot-size")};
    options.max_queued_calls = options.lanes * options.slots_per_lane + 4;
    for (size_t shard = 0; shard < setup_.Get("shards"); ++shard) {
      options.shards.push_back(harness_.nodes()[shard].address);
    }
    return client.emplace(rpc::Client::Connect(node.engine, options).value());
  }

  // Registration may fail, by an injected fault. The bytes are then copied.
  static void Fill(LentBuffer& buffer, Node& node, size_t size, uint64_t seed, bool lend) {
    buffer.bytes.resize(size);
    FillPattern(buffer.bytes, seed);
    if (!lend) return;
    Result<Memory> memory = node.engine.Register(buffer.bytes.data(), size);
    buffer.lent = memory.ok();
    if (buffer.lent) buffer.memory = std::move(*memory);
  }

  void TakeBack(const CallState& call, LentBuffer& buffer) {
    if (++buffer.releases > 1) Violate(call, "was released twice");
    if (!buffer.lent) return;
    FillPattern(buffer.bytes, kPoisonSeed);
    harness_.driver().oracle().Forbid(buffer.bytes);
    buffer.memory = {};
  }

  void Call(Node& node, CallState wanted, Duration timeout, bool lend) {
    CallState& call = calls_.emplace_back(std::move(wanted));
    call.number = static_cast<uint32_t>(calls_.size());
    call.caller = &node;
    Fill(call.request, node, call.size, call.number, lend);
    harness_.Note(node.number, Trace::Sort::kBegin, call.number, {call.size, call.reply}, [&] {
      return fmt::format("starts call {} to node {}, with {} {} bytes and a timeout of {}",
                         call.number, call.server->number, call.size,
                         call.request.lent ? "lent" : "copied", FormatDuration(timeout));
    });
    const auto on_released = [this, &call] {
      if (call.answers != 1) Violate(call, "was released before its answer");
      TakeBack(call, call.request);
      --unfinished_;
    };
    ++unfinished_;
    call.deadline = Later(harness_.driver().now(), timeout);
    const Result<rpc::CallId> started = ClientOf(node).Start(
        {.shard = call.server->number - 1,
         .method = call.number,
         .request = call.request.bytes,
         .timeout = timeout,
         .memory = call.request.lent ? &call.request.memory : nullptr},
        [this, &call](const rpc::Response& response) { OnResponse(call, response); }, on_released);
    if (!started.ok()) {
      OnResponse(call, {.status = started.status(), .data = {}});
      on_released();
      return;
    }
    call.id = *started;
    if (!call.request.lent) FillPattern(call.request.bytes, kPoisonSeed);
    // Timers fire in order, so this holds on a paused node and on a slow machine too.
    node.engine.After(timeout, [this, &call] {
      if (call.answers == 0) Violate(call, "had no answer at its deadline");
    });
  }

  void OnResponse(CallState& call, const rpc::Response& response) {
    const Status& status = response.status;
    harness_.Note(call.caller->number, Trace::Sort::kEnd, call.number,
                  {static_cast<uint64_t>(status.code()), static_cast<uint64_t>(response.outcome)},
                  [&] {
                    if (status.ok()) return fmt::format("call {} succeeds", call.number);
                    return fmt::format("call {} fails ({}): {}", call.number,
                                       ToString(response.outcome), status.message());
                  });
    call.succeeded = status.ok();
    call.said_not_run = response.outcome == rpc::Outcome::kNotRun;
    if (++call.answers > 1) Violate(call, "was answered twice");
    if (call.said_not_run && call.runs > 0) Violate(call, "was answered 'not run', but had run");
    if (response.outcome == rpc::Outcome::kRan && call.runs == 0) {
      Violate(call, "got a response, but had not run");
    }
    if (response.outcome == rpc::Outcome::kRan &&
        status.ok() == (call.handler == "fail" || call.handler == "drop")) {
      Violate(call, "got another result than its handler gave");
    }
    if (status.ok() && (response.data.size() != call.reply ||
                        !HasPattern(response.data, ~uint64_t{call.number}))) {
      Violate(call, "succeeded with the wrong bytes");
    }
    // A crashed process has a clock of its own.
    if (status.code() == Code::kTimeout && call.caller->alive &&
        harness_.driver().now() < call.deadline) {
      Violate(call, "timed out before its deadline");
    }
  }

  void Handle(Node& node, rpc::Request request) {
    if (request.method() == 0 || request.method() > calls_.size()) {
      harness_.Violate(fmt::format("{} ran a call that nobody made", node.machine));
      return;
    }
    CallState& call = calls_[request.method() - 1];
    harness_.Note(node.number, Trace::Sort::kWork, 0, {call.number}, [&] {
      return fmt::format("runs call {}{}", call.number,
                         call.handler == "later" ? ", and keeps it to answer later" : "");
    });
    if (++call.runs > 1) Violate(call, "ran twice");
    if (call.said_not_run) Violate(call, "ran after it was answered 'not run'");
    if (call.server != &node || !call.sent_to) {
      Violate(call, "ran on a node that it was not sent to");
    }
    if (const char* stale =
            call.sent_to ? node.recorder->StaleName(*call.sent_to, Epoch{node.epoch}) : nullptr) {
      Violate(call, fmt::format("ran, although it was sent to an old {}", stale));
    }
    if (!IsIntact(call, request)) Violate(call, "ran with the wrong bytes");
    if (call.handler == "later") {
      Of(node).held.push_back(std::move(request));
    } else if (call.handler == "fail") {
      (void)request.Fail("as the scenario says");
    } else if (call.handler != "drop") {
      Respond(node, call, request);
    }
  }

  static bool IsIntact(const CallState& call, const rpc::Request& request) {
    return request.data().size() == call.size && HasPattern(request.data(), call.number);
  }

  void Respond(Node& node, CallState& call, rpc::Request& request) {
    LentBuffer& buffer = call.gathered;
    if (call.runs > 1) return;
    Fill(buffer, node, call.reply, ~uint64_t{call.number}, call.handler == "gather");
    Status status;
    if (buffer.lent) {
      // A long piece, a short one that is copied, and a long one.
      const std::span<const std::byte> all(buffer.bytes);
      const size_t short_piece = std::min<size_t>(50, all.size() / 2);
      const std::array<Bytes, 3> pieces{all.first(all.size() / 2),
                                        all.subspan(all.size() / 2, short_piece),
                                        all.subspan(all.size() / 2 + short_piece)};
      status = request.Gather(buffer.memory, pieces, [this, &call] {
        TakeBack(call, call.gathered);
        --unfinished_;
      });
      status.ok() ? void(++unfinished_) : TakeBack(call, buffer);
    } else {
      status = request.Reply(buffer.bytes);
      FillPattern(buffer.bytes, kPoisonSeed);
    }
    if (call.handler != "later") return;
    harness_.Note(node.number, Trace::Sort::kWork, 0,
                  {call.number, static_cast<uint64_t>(status.code())}, [&] {
                    return fmt::format("answers call {}{}", call.number,
                                       status.ok() ? "" : ", but " + status.message());
                  });
  }

  void AnswerOldest(Node& node) {
    std::deque<rpc::Request>& held = Of(node).held;
    if (held.empty()) return;
    rpc::Request request = std::move(held.front());
    held.pop_front();
    CallState& call = calls_[request.method() - 1];
    if (!IsIntact(call, request)) Violate(call, "changed while its handler held it");
    Respond(node, call, request);
  }

  // The engine stays, and so do the requests that are held.
  void ReplaceServer(Node& node, bool drains) {
    harness_.Note(node.number, Trace::Sort::kStep, 0, {drains}, [&] {
      return fmt::format("{} its server, and starts another", drains ? "drains" : "destroys");
    });
    if (drains) {
      (void)Of(node).server.Drain({});  // The loop goes on with it.
      Of(node).draining.push_back(std::move(Of(node).server));
    }
    Of(node).server = {};
    OnStart(node);
  }

  void CancelNewest(Node& node, bool by_memory) {
    const auto call = std::find_if(calls_.rbegin(), calls_.rend(), [&](const CallState& candidate) {
      return candidate.caller == &node && candidate.answers == 0 &&
             (!by_memory || candidate.request.lent);
    });
    if (call == calls_.rend()) return;
    harness_.Note(node.number, Trace::Sort::kStep, 0, {call->number}, [&] {
      return fmt::format("{} call {}", by_memory ? "takes back the memory of" : "cancels",
                         call->number);
    });
    if (by_memory) {
      call->request.memory = {};
      harness_.driver().oracle().Forbid(call->request.bytes);
    } else {
      ClientOf(node).Cancel(call->id);
    }
  }

  // The servers hold every request until they have one for each slot.
  bool FillEverySlot(Duration limit) {
    const size_t first = calls_.size();
    for (Node& node : harness_.nodes()) {
      for (size_t shard = 0; shard < setup_.Get("shards") && Of(node).client; ++shard) {
        Node& server = harness_.nodes()[shard];
        for (size_t slot = 0; server.alive && slot < setup_.Get("lanes") * setup_.Get("slots");
             ++slot) {
          Call(node,
               {.server = &server,
                .size = slot == 0 ? setup_.Get("slot-size") : 8,
                .reply = 8,
                .handler = "later"},
               harness_.AmpleTimeout(), false);
        }
      }
    }
    const auto all = [&](const auto& holds) {
      return std::all_of(calls_.begin() + static_cast<ptrdiff_t>(first), calls_.end(), holds);
    };
    const size_t started = calls_.size() - first;
    harness_.cluster().RunUntil(
        [&] {
          return unfinished_ < started || all([](const CallState& call) { return call.runs > 0; });
        },
        limit);
    const bool all_at_once = unfinished_ >= started;
    return FinishWork(limit) && all_at_once &&
           all([](const CallState& call) { return call.succeeded; });
  }

  Harness& harness_;
  const Line setup_;
  std::deque<CallState> calls_;
  std::vector<ProcessState> processes_;
  size_t unfinished_ = 0;  // Calls and gathered responses that are not released yet.
};

}  // namespace

std::unique_ptr<Workload> MakeRpcWorkload(Harness& harness, const Line& setup) {
  return std::make_unique<RpcWorkload>(harness, setup);
}

}  // namespace fenceline::internal
