// Where the device has no public links, a token is a ticket of batch transfer and the address to
// take it to.
#include <fenceline/token.h>

#include "transport/base/errors.h"
#include "transport/runtime/driver.h"
#include "transport/runtime/transfer.h"
#include "transport/token/agent.h"
#include "transport/token/text.h"
#include "transport/transfer/ticket.h"

namespace fenceline {
namespace internal {

class HostedGrant final : public TokenGrant {
 public:
  using TokenGrant::TokenGrant;
  Callback<void()> on_safe;
};

class TokenDriver final : public Hosted<TokenAgent> {
 public:
  using Hosted::Hosted;

  // The callbacks are taken only if it succeeds.
  Status Submit(const token::Request& request, const token::Fields& fields,
                Completion<Status>& completion) {
    Pending& pending = Take(this);
    Status status = Start(pending, request, fields, core().After(request.timeout));
    status.ok() ? void(pending.completion = std::move(completion)) : pending_.Give(pending);
    return status;
  }

  Status Run(const token::Request& request, const token::Fields& fields) {
    const TimePoint deadline = core().After(request.timeout);
    Pending& pending = Take(nullptr);
    Status status = RunBlocking(
        loop(), deadline, [&] { return has_room(); },
        [&] { return Start(pending, request, fields, deadline); },
        [&] { return pending.released(); });
    if (status.ok()) status = pending.answer.status;
    pending_.Give(pending);
    return status;
  }

 private:
  struct Pending : TokenRequest {
    using TokenRequest::TokenRequest;
    Completion<Status> completion;
  };

  Pending& Take(Consumer* consumer) {
    Pending& pending = pending_.Take(*this);
    pending.consumer = consumer;
    return pending;
  }

  void Deliver(Output& output) override {
    if (output.kind == kRevoked) return CallOnce(*this, static_cast<HostedGrant&>(output).on_safe);
    auto& pending = static_cast<Pending&>(output);
    if (pending.completion.Deliver(*this, pending, pending.answer.status)) pending_.Give(pending);
  }

  Pool<Pending> pending_;
};

}  // namespace internal

namespace token {
namespace {

using internal::Enter;
using internal::Failure;
using internal::HostedGrant;
using internal::Loop;
using internal::Region;
using internal::Ticket;
using internal::TokenDriver;

Status CheckPart(uint64_t offset, uint64_t bytes, uint64_t size, std::string_view whole) {
  if (offset <= size && bytes <= size - offset) return {};
  return Failure(Code::kInvalidArgument, "{} bytes from offset {} go past the {}'s {} bytes", bytes,
                 offset, whole, size);
}

Status CheckTokenSize(uint64_t bytes) {
  if (bytes <= kMaxBytes) return {};
  return Failure(Code::kInvalidArgument,
                 "a token covers at most {} bytes (4 GiB - 1), not {}; use one for each part",
                 kMaxBytes, bytes);
}

// Nothing on a device with public links.
Result<std::string> AddressForTokens(TokenDriver& agent) {
  if (agent.core().limits().has_public_links) return std::string();
  if (!agent.options().address.empty()) return agent.options().address;
  const Result<std::string> address = agent.loop().AddressForPeers("AgentOptions::address");
  return address.ok() && address->empty() ? agent.loop().ListenOnLoopback() : address;
}

Result<Fields> CheckRequest(const detail::Handle<TokenDriver>& agent, const Request& request) {
  if (!agent) return internal::HandleClosed();
  Result<Fields> fields = Parse(request.token);
  if (!fields.ok()) return fields;
  if (fields->peer.empty() != agent->core().limits().has_public_links) {
    return Failure(Code::kUnsupported,
                   "the token is for {}, and this engine is on {}; both sides need the same device",
                   fields->peer.empty() ? "dc" : "another device than dc",
                   agent.loop().device_name());
  }
  const size_t size = request.memory != nullptr ? request.memory->bytes().size() : 0;
  Status status = CheckPart(request.remote, request.bytes, fields->window_size, "token");
  if (status.ok()) status = CheckPart(request.local, request.bytes, size, "memory");
  return status.ok() ? fields : status;
}

// Batch transfer would advise an option that this agent lacks.
Status InOurWords(Status status) {
  return status.code() == Code::kBusy ? internal::TokenAgent::Busy() : std::move(status);
}

bool GoesAsBatch(const Request& request, const Fields& fields) {
  return !fields.peer.empty() && request.bytes > 0;
}

// A request as a batch of one block.
struct BatchRequest {
  static Result<std::unique_ptr<BatchRequest>> Open(transfer::Agent& batches,
                                                    const Request& request, const Fields& fields) {
    const Ticket ticket{.incarnation = internal::Incarnation{fields.incarnation},
                        .exposure = fields.serial,
                        .page_bytes = fields.size,
                        .pages = {0}};
    Result<transfer::Segment> segment = batches.Open(fields.peer, ticket.ToString());
    if (!segment.ok()) return segment.status();
    auto opened = std::make_unique<BatchRequest>();
    opened->segment = std::move(*segment);
    opened->block = {.local = request.local,
                     .remote = fields.window_offset + request.remote,
                     .bytes = request.bytes};
    opened->batch = {.op = request.op,
                     .memory = request.memory,
                     .segment = &opened->segment,
                     .blocks = {&opened->block, 1},
                     .timeout = request.timeout};
    return opened;
  }

  transfer::Segment segment;
  transfer::Block block;
  transfer::Batch batch;
};

}  // namespace

Status Token::Revoke(Callback<void()> on_safe) {
  if (text_.empty()) return {Code::kClosed, "this Token is empty; use Issue()"};
  if (!on_safe) return internal::EmptyCallback("on_safe");
  if (!handle_) return exposure_.TakeBack(std::move(on_safe));
  return Enter(handle_, [&](HostedGrant& grant) {
    Status status = grant.Revoke();
    if (status.ok()) grant.on_safe = std::move(on_safe);
    return status;
  });
}

Result<Agent> Agent::Start(Engine& engine, AgentOptions options) {
  Result<transfer::Agent> batches =
      transfer::Agent::Start(engine, {.service = "token", .max_batches = kMaxRequests});
  if (batches.status().code() == Code::kInvalidArgument) {
    return Status(Code::kInvalidArgument, "this engine has a token agent already; share that one");
  }
  if (!batches.ok()) return batches.status();
  return Enter(engine, [&](Loop& loop) -> Result<Agent> {
    const Status status =
        options.address.empty() ? Status() : loop.core().control().CheckAddress(options.address);
    if (!status.ok()) return status;
    auto& driver = internal::New<TokenDriver>(loop, std::move(options));
    auto agent = internal::Access::Wrap<Agent>(loop, driver, internal::kShutDown);
    agent.batches_ = std::move(*batches);
    return agent;
  });
}

Result<Buffer> Agent::Allocate(size_t bytes) {
  return Enter(handle_, [&](TokenDriver& agent, Loop& loop) -> Result<Buffer> {
    if (Status status = CheckTokenSize(bytes); !status.ok()) return status;
    if (bytes == 0) {
      return Status(
          Code::kInvalidArgument,
          "a buffer needs at least one byte; for an empty object, issue a token for none of them");
    }
    const Result<Region*> region = Region::Allocate(agent.core(), bytes, {.is_pool = true});
    Result<Memory> memory = region.ok() ? ToMemory(loop, **region) : region.status();
    if (!memory.ok()) return memory.status();
    Buffer buffer;
    buffer.memory_ = std::move(*memory);
    return buffer;
  });
}

Result<Token> Agent::Issue(const Memory& memory, Access access, uint64_t offset,
                           std::optional<uint64_t> bytes) {
  if (!handle_) return internal::HandleClosed();
  const size_t size = memory.bytes().size();
  const uint64_t length = bytes.value_or(size - std::min<uint64_t>(offset, size));
  Status status = CheckPart(offset, length, size, "memory");
  if (status.ok()) status = CheckTokenSize(length);
  if (!status.ok()) return status;
  const std::span<std::byte> part = memory.bytes().subspan(offset, length);
  Fields fields{.size = static_cast<uint32_t>(length)};
  Token token;
  status = Enter(handle_, [&](TokenDriver& agent, Loop& loop) -> Status {
    const Result<Region*> region = Region::Of(memory, loop.core());
    if (!region.ok()) return region.status();
    if ((*region)->range().read_only && access != Access::kRead)
      return {Code::kInvalidArgument, "the memory is read_only; issue it with Access::kRead"};
    const Result<std::string> peer = AddressForTokens(agent);
    if (!peer.ok()) return peer.status();
    fields.peer = *peer;
    if (!peer->empty() && !part.empty()) return {};
    auto& grant = internal::New<HostedGrant>(agent);
    internal::Access::Bind(token.handle_, loop, grant, [](Loop& its_loop, HostedGrant& ending) {
      ending.Fence();
      its_loop.Await(internal::kNever, [&] { return !ending.lent(); });
    });
    Status issued = grant.Issue(**region, part, static_cast<internal::Rights>(access));
    if (!issued.ok()) return issued;
    loop.Await(internal::kNever, [&] { return !grant.issuing(); });
    return agent.closed() ? internal::HandleClosed() : grant.Describe(fields);
  });
  if (!status.ok()) return status;
  if (!token.handle_) {
    constexpr std::array<uint32_t, 1> kOnlyPage = {0};
    Result<transfer::Exposure> exposure =
        internal::LendPagesOf(batches_, memory, part, part.size(), kOnlyPage, access);
    if (!exposure.ok()) return exposure.status();
    const Ticket ticket = Ticket::Parse(exposure->name()).value();
    fields.incarnation = Number(ticket.incarnation);
    fields.serial = ticket.exposure;
    token.exposure_ = std::move(*exposure);
  }
  token.text_ = internal::FormatToken(fields);
  return token;
}

Status Agent::Submit(const Request& request, Callback<void(const Status&)> on_done,
                     Callback<void(const Status&)> on_failure) {
  const Result<Fields> fields = CheckRequest(handle_, request);
  if (!fields.ok()) return fields.status();
  if (!on_done) return internal::EmptyCallback("on_done");
  if (!GoesAsBatch(request, *fields)) {
    internal::Completion<Status> completion{std::move(on_done), std::move(on_failure)};
    return Enter(handle_,
                 [&](TokenDriver& agent) { return agent.Submit(request, *fields, completion); });
  }
  Result<std::unique_ptr<BatchRequest>> opened = BatchRequest::Open(batches_, request, *fields);
  if (!opened.ok()) return opened.status();
  const transfer::Batch& batch = (*opened)->batch;
  auto on_report = [kept = std::move(*opened), on_done = std::move(on_done)](
                       const transfer::Report& report) mutable { on_done(report.status); };
  return InOurWords(batches_.Submit(batch, std::move(on_report), std::move(on_failure)).status());
}

Status Agent::Run(const Request& request) {
  const Result<Fields> fields = CheckRequest(handle_, request);
  if (!fields.ok()) return fields.status();
  if (!GoesAsBatch(request, *fields))
    return Enter(handle_, [&](TokenDriver& agent) { return agent.Run(request, *fields); });
  const Result<std::unique_ptr<BatchRequest>> opened =
      BatchRequest::Open(batches_, request, *fields);
  return opened.ok() ? InOurWords(batches_.Run((*opened)->batch).status) : opened.status();
}

}  // namespace token
}  // namespace fenceline
