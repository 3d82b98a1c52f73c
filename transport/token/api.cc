// The public classes of token access. Where the device has no public links, a token is a ticket of
// batch transfer and the address to take it to.
#include <fenceline/token.h>

#include "transport/base/errors.h"
#include "transport/base/pages.h"
#include "transport/token/public_access.h"
#include "transport/token/text.h"
#include "transport/transfer/agent.h"
#include "transport/transfer/ticket.h"

namespace fenceline::token {
namespace {

using internal::Failure;
using internal::Loop;
using internal::PublicAccess;
using internal::PublicRequest;
using internal::Registration;
using internal::Ticket;
using internal::TokenAgentClosed;

bool Within(uint64_t offset, uint64_t bytes, uint64_t size) {
  return offset <= size && bytes <= size - offset;
}

Status CheckTokenSize(uint64_t bytes) {
  if (bytes <= kMaxBytes) return {};
  return Failure(Code::kInvalidArgument,
                 "a token covers at most {} bytes (4 GiB - 1), not {}; use one for each part",
                 kMaxBytes, bytes);
}

Result<std::string> AddressForTokens(PublicAccess& access) {
  if (!access.options().address.empty()) return access.options().address;
  Loop& loop = *access.loop();
  const Result<std::string> address = loop.AddressForPeers("AgentOptions::address");
  return address.ok() && address->empty() ? loop.ListenOnLoopback() : address;
}

Result<Fields> CheckRequest(const PublicAccess* access, const Request& request) {
  if (access == nullptr) return TokenAgentClosed();
  Result<Fields> fields = Parse(request.token);
  if (!fields.ok()) return fields;
  if (fields->peer.empty() != access->core().limits().has_public_links) {
    return Failure(Code::kUnsupported,
                   "the token is for {}, and this engine is on {}; both sides need the same device",
                   fields->peer.empty() ? "dc" : "another device than dc",
                   access->loop()->device_name());
  }
  if (!Within(request.remote, request.bytes, fields->window_size)) {
    return Failure(Code::kInvalidArgument, "{} bytes from offset {} go past the token's {} bytes",
                   request.bytes, request.remote, fields->window_size);
  }
  const size_t size = request.memory != nullptr ? request.memory->bytes().size() : 0;
  if (Within(request.local, request.bytes, size)) return fields;
  return Failure(Code::kInvalidArgument, "{} bytes from offset {} go past the memory's {} bytes",
                 request.bytes, request.local, size);
}

bool GoesByLanes(const Request& request, const Fields& fields) {
  return !fields.peer.empty() && request.bytes > 0;
}

// A request as a batch of one block.
struct LaneRequest {
  static Result<std::unique_ptr<LaneRequest>> Open(transfer::Agent& lanes, const Request& request,
                                                   const Fields& fields) {
    const Ticket ticket{.incarnation = internal::Incarnation{fields.incarnation},
                        .exposure = fields.serial,
                        .page_bytes = fields.size,
                        .pages = {0}};
    Result<transfer::Segment> segment = lanes.Open(fields.peer, ticket.ToString());
    if (!segment.ok()) return segment.status();
    auto opened = std::make_unique<LaneRequest>();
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

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  Buffer old(std::move(other));
  std::swap(pages_, old.pages_);
  std::swap(memory_, old.memory_);
  return *this;
}

Token& Token::operator=(Token&& other) noexcept {
  Token old(std::move(other));
  std::swap(text_, old.text_);
  std::swap(exposure_, old.exposure_);
  std::swap(grant_, old.grant_);
  return *this;
}

Token::~Token() {
  if (grant_ == nullptr) return;
  Loop& loop = *grant_->access().loop();
  if (loop.LeakIfInherited(grant_)) return;
  const Loop::Lock lock(loop);
  grant_->Recall();
  internal::TaskGroup no_callbacks;
  loop.Finish(no_callbacks, internal::kNever, [&] { return grant_->safe(); });
}

Status Token::Revoke(Callback<void()> on_safe) {
  if (text_.empty()) return {Code::kClosed, "this Token is empty; use Issue()"};
  if (!on_safe) return {Code::kInvalidArgument, "on_safe is empty; give a callback"};
  if (grant_ == nullptr) return exposure_.TakeBack(std::move(on_safe));
  const Loop::Lock lock(*grant_->access().loop());
  return grant_->Revoke(on_safe);
}

Result<Agent> Agent::Start(Engine& engine, AgentOptions options) {
  Result<transfer::Agent> lanes =
      transfer::Agent::Start(engine, {.service = "token", .max_batches = kMaxRequests});
  if (lanes.status().code() == Code::kInvalidArgument) {
    return Status(Code::kInvalidArgument, "this engine has a token agent already; share that one");
  }
  if (!lanes.ok()) return lanes.status();
  Agent agent;
  agent.lanes_ = std::move(*lanes);
  const std::shared_ptr<Loop>& loop = internal::Access::loop(engine);
  const Loop::Lock lock(*loop);
  if (loop->closed()) return internal::EngineClosed();
  if (!options.address.empty()) {
    if (Status status = loop->core().control().CheckAddress(options.address); !status.ok())
      return status;
  }
  agent.access_ = std::make_shared<PublicAccess>(loop, std::move(options));
  return agent;
}

Agent& Agent::operator=(Agent&& other) noexcept {
  Agent old(std::move(other));
  std::swap(access_, old.access_);
  std::swap(lanes_, old.lanes_);
  return *this;
}

Agent::~Agent() {
  if (access_ == nullptr || access_->loop()->LeakIfInherited(access_)) return;
  const Loop::Lock lock(*access_->loop());
  access_->End();
}

Result<Buffer> Agent::Allocate(size_t bytes) {
  if (access_ == nullptr) return TokenAgentClosed();
  if (Status status = CheckTokenSize(bytes); !status.ok()) return status;
  if (bytes == 0) {
    return Status(
        Code::kInvalidArgument,
        "a buffer needs at least one byte; for an empty object, issue a token for none of them");
  }
  Result<internal::Pages> pages = internal::Pages::Allocate(bytes);
  if (!pages.ok()) return pages.status();
  Buffer buffer;
  buffer.pages_ = std::make_shared<internal::Pages>(std::move(*pages));
  Result<Memory> memory =
      internal::Register(access_->loop(), buffer.pages_->bytes().data(), bytes, {});
  if (!memory.ok()) return memory.status();
  buffer.memory_ = std::move(*memory);
  return buffer;
}

Result<Token> Agent::Issue(const Memory& memory, Access access, uint64_t offset,
                           std::optional<uint64_t> bytes) {
  if (access_ == nullptr) return TokenAgentClosed();
  const size_t size = memory.bytes().size();
  const uint64_t length = bytes.value_or(size - std::min<uint64_t>(offset, size));
  if (!Within(offset, length, size)) {
    return Failure(Code::kInvalidArgument, "{} bytes from offset {} go past the memory's {} bytes",
                   length, offset, size);
  }
  if (Status status = CheckTokenSize(length); !status.ok()) return status;
  const std::span<std::byte> part = memory.bytes().subspan(offset, length);
  Fields fields{.size = static_cast<uint32_t>(length)};
  Token token;
  {
    const Loop::Lock lock(*access_->loop());
    if (access_->closed()) return TokenAgentClosed();
    const Result<Registration*> found = Registration::Of(memory, *access_->loop());
    if (!found.ok()) return found.status();
    if ((*found)->range().read_only && access != Access::kRead) {
      return Status(Code::kInvalidArgument, "the memory is read_only; issue it with Access::kRead");
    }
    const Result<std::string> peer =
        access_->core().limits().has_public_links ? std::string() : AddressForTokens(*access_);
    if (!peer.ok()) return peer.status();
    fields.peer = *peer;
    if (peer->empty() || part.empty()) {
      auto grant = access_->Grant(**found, part, static_cast<internal::Rights>(access), fields);
      if (!grant.ok()) return grant.status();
      token.grant_ = std::move(*grant);
    }
  }
  if (token.grant_ == nullptr) {
    Result<transfer::Exposure> exposure =
        internal::TransferAccess::LendPart(lanes_, memory, part, access);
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
  const Result<Fields> fields = CheckRequest(access_.get(), request);
  if (!fields.ok()) return fields.status();
  if (!on_done) return {Code::kInvalidArgument, "on_done is empty; give a callback"};
  if (GoesByLanes(request, *fields)) {
    Result<std::unique_ptr<LaneRequest>> opened = LaneRequest::Open(lanes_, request, *fields);
    if (!opened.ok()) return opened.status();
    const transfer::Batch& batch = (*opened)->batch;
    auto on_report = [kept = std::move(*opened), on_done = std::move(on_done)](
                         const transfer::Report& report) mutable { on_done(report.status); };
    return lanes_.Submit(batch, std::move(on_report), std::move(on_failure)).status();
  }
  const Loop::Lock lock(*access_->loop());
  const Result<std::shared_ptr<PublicRequest>> started = access_->Start(request, *fields);
  if (!started.ok()) return started.status();
  (*started)->on_done = std::move(on_done);
  (*started)->on_failure = std::move(on_failure);
  return {};
}

Status Agent::Run(const Request& request) {
  // Our own reference: a callback that runs meanwhile may destroy this Agent.
  const std::shared_ptr<PublicAccess> access = access_;
  const Result<Fields> fields = CheckRequest(access.get(), request);
  if (!fields.ok()) return fields.status();
  if (GoesByLanes(request, *fields)) {
    const Result<std::unique_ptr<LaneRequest>> opened = LaneRequest::Open(lanes_, request, *fields);
    return opened.ok() ? lanes_.Run((*opened)->batch).status : opened.status();
  }
  const Loop::Lock lock(*access->loop());
  const Result<std::shared_ptr<PublicRequest>> started = access->Start(request, *fields);
  if (!started.ok()) return started.status();
  // Closing the engine fails the request and waits for its memory, so this cannot end early.
  FL_CHECK(access->loop()->Drive(internal::kNever, [&] { return (*started)->done(); }));
  return (*started)->status();
}

}  // namespace fenceline::token
