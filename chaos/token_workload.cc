// Token access as an object store uses it. Each node has a buffer, whose parts it reuses for the
// next request as soon as the last token is said to be revoked, whatever the server is doing. It
// checks that each request is answered once, by its deadline and truthfully, that it stays within
// its token, and that nothing touches the memory of either side after it was handed back.
#include <fenceline/token.h>

#include <algorithm>
#include <deque>

#include "chaos/harness.h"
#include "transport/base/errors.h"
#include "transport/base/pattern.h"

namespace fenceline::internal {
namespace {

// A client's buffer has this many parts, and a token covers one.
constexpr size_t kTokenParts = 3;

struct TokenRequestState;

struct TokenProcess {
  std::vector<std::byte> bytes;
  std::array<TokenRequestState*, kTokenParts> users{};
  Memory memory;
  token::Agent agent;
};

struct TokenRequestState {
  uint32_t number = 0;
  Node* server = nullptr;
  bool puts = false;
  TokenProcess* client = nullptr;
  size_t part = 0;
  token::Token token;
  std::string text;    // Outlives the token.
  uint32_t owner = 0;  // The number of the client's node.
  bool late = false;   // It uses the token of an earlier request, which was revoked.
  bool revoking = false;
  std::vector<std::byte> object;
  Memory memory;
  int failures = 0;
  int answers = 0;
  bool succeeded = false;
};

class TokenWorkload final : public Workload {
 public:
  TokenWorkload(Harness& harness, const Line& setup)
      : harness_(harness), size_(setup.Get("size")), current_(harness.nodes().size()) {}

  void OnStart(Node& /*node*/) override {}
  void OnStop(Node& node) override { Disconnect(node); }

  void Disconnect(Node& node) override {
    TokenProcess* process = std::exchange(current_[node.number - 1], nullptr);
    if (process == nullptr) return;
    process->agent = {};
    for (TokenRequestState& request : requests_) {
      if (request.client == process) OnSafe(request);
      if (request.server == &node && request.answers == 0) Violate(request, "outlived its agent");
    }
    process->memory = {};
  }

  void Apply(Node& node, const Line& step) override {
    if (step.Is("object")) {
      Begin(node, harness_.nodes()[step.Get("to") - 1], step.Word("method") == "put",
            harness_.Scaled(step.Time("timeout")));
    } else if (step.Is("late-object")) {
      BeginLate(node, step.Get("which"));
    } else if (step.Is("close-tokens")) {
      harness_.Note(node.number, Trace::Sort::kStep, 0, {},
                    [] { return std::string("destroys its token agent"); });
      Disconnect(node);
    } else if (const TokenProcess* process = current_[node.number - 1]) {
      for (TokenRequestState* request : std::array(process->users)) {
        if (request != nullptr) Revoke(*request, step.Word("by") == "destructor");
      }
    }
  }

  bool FinishWork(Duration limit) override {
    if (!harness_.cluster().RunUntil([&] { return unanswered_ == 0; }, limit)) return false;
    for (TokenRequestState& request : requests_) Revoke(request, false);
    return harness_.cluster().RunUntil([&] { return tokens_out_ == 0; }, limit);
  }

  bool UseEverything(Duration limit) override { return EveryoneReachesTheFirstNode(limit); }

  void CheckAtEnd() override {
    for (const TokenRequestState& request : requests_) {
      if (!HasPattern(request.object, kPoisonSeed))
        Violate(request, "changed the server's memory after it was done");
    }
    for (TokenProcess& process : processes_) {
      for (size_t part = 0; part < kTokenParts; ++part) CheckFree(process, part);
    }
  }

 private:
  void Violate(const TokenRequestState& request, std::string_view what) {
    harness_.Violate(fmt::format("request {} {}", request.number, what));
  }

  std::span<std::byte> Part(TokenProcess& process, size_t part) const {
    return std::span(process.bytes).subspan(part * size_, size_);
  }

  void Poison(std::span<std::byte> bytes) {
    FillPattern(bytes, kPoisonSeed);
    harness_.driver().oracle().Forbid(bytes);
  }

  void CheckFree(TokenProcess& process, size_t part) {
    if (!HasPattern(Part(process, part), kPoisonSeed))
      harness_.Violate("a buffer changed after its token was revoked");
  }

  // Null if it is dead, or its registration meets an injected fault.
  TokenProcess* ProcessOf(Node& node) {
    TokenProcess*& current = current_[node.number - 1];
    if (current != nullptr || !node.alive) return current;
    TokenProcess& process = processes_.emplace_back();
    process.bytes.resize(kTokenParts * size_);
    for (size_t part = 0; part < kTokenParts; ++part) Poison(Part(process, part));
    Result<Memory> memory = node.engine.Register(process.bytes.data(), process.bytes.size());
    if (!memory.ok()) return nullptr;
    process.memory = std::move(*memory);
    process.agent = token::Agent::Start(node.engine, {.address = node.address}).value();
    return current = &process;
  }

  void Begin(Node& client_node, Node& server_node, bool puts, Duration timeout) {
    TokenProcess* client = ProcessOf(client_node);
    TokenProcess* server = server_node.paused ? nullptr : ProcessOf(server_node);
    if (client == nullptr || server == nullptr) return;
    const size_t part = std::ranges::find(client->users, nullptr) - client->users.begin();
    if (part == kTokenParts) return;
    std::vector<std::byte> object(size_);
    Result<Memory> memory = server_node.engine.Register(object.data(), size_);
    Result<token::Token> token = client->agent.Issue(
        client->memory, puts ? token::Access::kRead : token::Access::kWrite, part * size_, size_);
    if (!memory.ok() || !token.ok()) return;
    std::string text(token->text());
    TokenRequestState& request = requests_.emplace_back(
        TokenRequestState{.number = static_cast<uint32_t>(requests_.size() + 1),
                          .server = &server_node,
                          .puts = puts,
                          .client = client,
                          .part = part,
                          .token = std::move(*token),
                          .text = std::move(text),
                          .owner = client_node.number,
                          .object = std::move(object),
                          .memory = std::move(*memory)});
    client->users[part] = &request;
    ++tokens_out_;
    CheckFree(*client, part);
    harness_.driver().oracle().Allow(Part(*client, part));
    FillPattern(puts ? Part(*client, part) : request.object, request.number);
    harness_.Note(server_node.number, Trace::Sort::kBegin, request.number, {puts}, [&] {
      return fmt::format("starts request {}, a {} with the token of node {}", request.number,
                         puts ? "PUT" : "GET", client_node.number);
    });
    Submit(server->agent, request, timeout);
  }

  void BeginLate(const Node& client_node, uint64_t which) {
    std::vector<const TokenRequestState*> revoked;
    for (const TokenRequestState& request : requests_) {
      if (request.owner == client_node.number && !IsOut(request)) revoked.push_back(&request);
    }
    if (revoked.empty()) return;
    const TokenRequestState& old = *revoked[which % revoked.size()];
    TokenProcess* server = old.server->paused ? nullptr : ProcessOf(*old.server);
    if (server == nullptr) return;
    std::vector<std::byte> object(size_);
    Result<Memory> memory = old.server->engine.Register(object.data(), size_);
    if (!memory.ok()) return;
    TokenRequestState& request = requests_.emplace_back(
        TokenRequestState{.number = static_cast<uint32_t>(requests_.size() + 1),
                          .server = old.server,
                          .puts = old.puts,
                          .client = old.client,
                          .text = old.text,
                          .late = true,
                          .object = std::move(object),
                          .memory = std::move(*memory)});
    harness_.Note(old.server->number, Trace::Sort::kBegin, request.number, {old.number}, [&] {
      return fmt::format("starts request {}, with the revoked token of request {}", request.number,
                         old.number);
    });
    Submit(server->agent, request, harness_.Scaled(std::chrono::milliseconds(3)));
  }

  void Submit(token::Agent& agent, TokenRequestState& request, Duration timeout) {
    ++unanswered_;
    const Status status = agent.Submit(
        {.op = request.puts ? token::Op::kRead : token::Op::kWrite,
         .token = request.text,
         .memory = &request.memory,
         .bytes = size_,
         .timeout = timeout},
        [this, &request](const Status& result) { OnDone(request, result); },
        [&request](const Status& /*result*/) { ++request.failures; });
    if (!status.ok()) Violate(request, "was refused: " + status.message());
    request.server->engine.After(timeout, [this, &request] {
      if (request.answers + request.failures == 0)
        Violate(request, "had no answer at its deadline");
    });
  }

  void OnDone(TokenRequestState& request, const Status& status) {
    harness_.Note(request.server->number, Trace::Sort::kEnd, request.number,
                  {static_cast<uint64_t>(status.code())}, [&] {
                    return fmt::format("request {} {}{}", request.number,
                                       status.ok() ? "succeeds" : "fails: ", status.message());
                  });
    if (++request.answers > 1 || request.failures != (status.ok() ? 0 : 1))
      return Violate(request, "was not answered exactly once");
    --unanswered_;
    request.succeeded = status.ok();
    if (status.ok()) harness_.driver().ShowWrites(Part(*request.client, request.part));
    if (status.ok() && request.late) {
      Violate(request, "succeeded with a revoked token");
    } else if (status.ok() && (request.puts || IsOut(request)) &&
               !HasPattern(request.puts ? request.object : Part(*request.client, request.part),
                           request.number)) {
      Violate(request, "succeeded with the wrong bytes");
    }
    if (status.outcome() == Status::Outcome::kNotStarted && !request.late && IsOut(request)) {
      const std::span<std::byte> destination =
          request.puts ? request.object : Part(*request.client, request.part);
      harness_.driver().ShowWrites(destination);
      if (HasPattern(destination, request.number))
        Violate(request, "was said not to have started, and had");
    }
    Poison(request.object);
    request.memory = {};
  }

  static bool IsOut(const TokenRequestState& request) {
    return request.client->users[request.part] == &request;
  }

  void Revoke(TokenRequestState& request, bool by_destructor) {
    if (!IsOut(request) || std::exchange(request.revoking, true)) return;
    const auto owner = std::ranges::find(current_, request.client) - current_.begin();
    harness_.Note(static_cast<uint32_t>(owner + 1), Trace::Sort::kStep, 0, {request.number},
                  [&] { return fmt::format("revokes the token of request {}", request.number); });
    if (!by_destructor) {
      (void)request.token.Revoke([this, &request] { OnSafe(request); });
      return;
    }
    request.token = {};
    OnSafe(request);
  }

  void OnSafe(TokenRequestState& request) {
    if (!IsOut(request)) return;
    request.client->users[request.part] = nullptr;
    --tokens_out_;
    Poison(Part(*request.client, request.part));
  }

  bool EveryoneReachesTheFirstNode(Duration limit) {
    const size_t first = requests_.size();
    const auto server = std::ranges::find_if(harness_.nodes(), &Node::alive);
    if (server == harness_.nodes().end()) return true;
    for (Node& node : harness_.nodes()) {
      for (const bool puts : {false, true}) Begin(node, *server, puts, harness_.AmpleTimeout());
    }
    const size_t wanted = 2 * std::ranges::count_if(harness_.nodes(), &Node::alive);
    return FinishWork(limit) && requests_.size() == first + wanted &&
           std::all_of(requests_.begin() + static_cast<ptrdiff_t>(first), requests_.end(),
                       std::mem_fn(&TokenRequestState::succeeded));
  }

  Harness& harness_;
  const size_t size_;
  std::deque<TokenProcess> processes_;
  std::vector<TokenProcess*> current_;  // For each node.
  std::deque<TokenRequestState> requests_;
  size_t unanswered_ = 0;
  size_t tokens_out_ = 0;
};

constexpr auto kMethods = std::to_array<std::string_view>({"get", "put"});
constexpr auto kRevokeBy = std::to_array<std::string_view>({"call", "destructor"});

Line DrawTokenStep(Random& random, uint32_t nodes, const Line& /*setup*/) {
  const std::vector<KindSpec>& kinds = TokenTransport().steps;
  const uint64_t client = random.Chance(0.05) ? 1 : 2 + random.Below(nodes - 1);
  const uint64_t pick = random.Below(100);
  if (pick < 35) return Line(kinds[1]).Set("node", client).Set("by", random.Chance(0.15) ? 1 : 0);
  if (pick < 36) return Line(kinds[2]).Set("node", 1 + random.Below(nodes));
  if (pick < 44) return Line(kinds[3]).Set("node", client).Set("which", random.Below(4));
  Line object(kinds[0]);
  object.Set("node", client).Set("to", random.Chance(0.8) ? 1 : 1 + random.Below(nodes));
  if (random.Chance(0.35)) object.SetWord("method", "put");
  if (random.Chance(0.4))
    object.Set("timeout", kMicrosecond * random.Below(random.Chance(0.3) ? 30 : 1500));
  return object;
}

TransportSpec MakeTokenTransport() {
  using enum KeySpec::Type;
  return {.name = "token",
          .setup = {"token",
                    {{.name = "size", .type = kSize, .fallback = 2400, .min = 8, .max = 1 << 20}}},
          .steps = {{"object",
                     {kNodeKey,
                      kToKey,
                      {.name = "method", .type = kWord, .words = kMethods},
                      {.name = "timeout",
                       .type = kTime,
                       .fallback = 3000 * kMicrosecond,
                       .max = 30'000'000 * kMicrosecond}}},
                    {"revoke", {kNodeKey, {.name = "by", .type = kWord, .words = kRevokeBy}}},
                    {"close-tokens", {kNodeKey}},
                    {"late-object", {kNodeKey, {.name = "which"}}}},
          .draw_setup = [](Random& /*random*/,
                           uint32_t /*nodes*/) { return Line(TokenTransport().setup); },
          .draw_step = DrawTokenStep,
          .make = [](Harness& harness, const Line& setup) -> std::unique_ptr<Workload> {
            return std::make_unique<TokenWorkload>(harness, setup);
          }};
}

}  // namespace

const TransportSpec& TokenTransport() {
  static const TransportSpec transport = MakeTokenTransport();
  return transport;
}

}  // namespace fenceline::internal
