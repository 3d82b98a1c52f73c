#include "transport/token/agent.h"

#include "transport/base/errors.h"
#include "transport/core/oldest.h"
#include "transport/public_target.h"

namespace fenceline::internal {
namespace {

constexpr size_t kMaxIdleLanes = 256;

Status Explain(const Status& reason, WorkError error) {
  if (error == WorkError::kNone) return reason;
  if (error == WorkError::kRemoteAccess) {
    return {Code::kStale,
            "the client's NIC refused the token: it was revoked, or does not allow this",
            reason.vendor_code()};
  }
  return {Code::kUnavailable,
          fmt::format("the client's buffer was not reached ({}); check that it is still there, and "
                      "has the same DC key",
                      ToString(error)),
          reason.vendor_code()};
}

}  // namespace

TokenGrant::TokenGrant(TokenAgent& agent)
    : Counted(agent.core()),
      Output(agent.consumer(), *this, TokenAgent::kRevoked),
      Lease(agent.core()),
      agent_(agent) {}

Status TokenGrant::Issue(Region& memory, std::span<std::byte> bytes, Rights rights) {
  if (!core().limits().has_public_links) return {};
  if (!agent_->target_ || !agent_->target_->live()) {
    agent_->target_ = New<TokenTarget>(core());
    Status status = core().OpenPublicLane(*agent_->target_, agent_->options_.dc_key, {});
    if (!status.ok()) return status;
  }
  target_ = agent_->target_;
  if (bytes.empty()) {
    key_ = RemoteKey{.address = reinterpret_cast<uintptr_t>(bytes.data())};
    return {};
  }
  Ref();
  Lend(memory, agent_.get());
  agent_->grants_.PushBack(*this);
  target_->lane().GrantAlone(*this, bytes, rights, key_);
  return {};
}

bool TokenGrant::issuing() const {
  return target_ && target_->failure.ok() && (target_->address.empty() || (!key_ && lent()));
}

Status TokenGrant::Describe(token::Fields& fields) const {
  if (!target_) return {};
  if (!target_->failure.ok()) return target_->failure;
  if (!key_) return {Code::kCancelled, "the memory was destroyed"};
  if (!key_->ok()) return key_->status();
  const PublicTarget address = PublicTarget::FromAddress(target_->address).value();
  fields.lid = address.lid;
  fields.dct_number = address.number;
  if (address.has_gid) fields.gid = address.gid;
  fields.address = (*key_)->address;
  fields.rkey = static_cast<uint32_t>((*key_)->key);
  return {};
}

Status TokenGrant::Revoke() {
  if (agent_->closed()) return {Code::kClosed, "its agent has closed, and so has revoked it"};
  if (std::exchange(was_revoked_, true)) {
    return {Code::kInvalidArgument, "it is being revoked already; wait for that callback"};
  }
  lent() ? Fence() : Emit();
  return {};
}

void TokenGrant::OnReturned() {
  agent_->grants_.Remove(*this);
  if (was_revoked_) Emit();
  Unref();
}

TokenRequest::TokenRequest(TokenAgent& agent)
    : Operation(agent, agent.core().timers(), TokenAgent::kRequest), agent_(agent) {}

// Only the end of its lane stops what was posted.
void TokenRequest::Abandon(const Status& reason) {
  if (answered()) return;
  session_->Break(reason);
  End(reason);
}

void TokenRequest::End(const Status& status) {
  std::exchange(session_, nullptr)->request_ = nullptr;
  agent_.requests_.Remove(*this);
  status.ok() ? Succeed() : Fail(status, op_.posted ? Outcome::kUnknown : Outcome::kNotStarted);
}

RequestSession::RequestSession(TokenAgent& agent, std::string target)
    : Session(agent.core()), agent_(agent), target_(std::move(target)) {}

void RequestSession::Post(TokenRequest& request) {
  request_ = &request;
  request.session_ = this;
  lane().Enqueue(request.op_, &request);
  lane().Push();
}

void RequestSession::OnCompleted(LaneOp& op) {
  (op.work.opcode == Opcode::kRead ? received_bytes : sent_bytes) += request_->segment_.bytes;
  request_->End({});
  retiring_ ? Close() : agent_->Keep(*this);
}

void RequestSession::OnRetiring() {
  retiring_ = true;
  if (request_ == nullptr) Close();
}

void RequestSession::OnBroken(const Status& reason) {
  if (linked()) agent_->idle_.Remove(*this);
  if (request_ != nullptr) request_->End(Explain(reason, lane().error()));
}

Status TokenAgent::Busy() {
  return Failure(Code::kBusy, "{} requests are unfinished; wait for one", token::kMaxRequests);
}

void TokenAgent::ShowUnfinished(Oldest& oldest) const {
  for (const TokenRequest& request : requests_) {
    oldest.Consider(request.started_, request.purpose(), {}, [&] {
      return request.op_.posted ? "the client's NIC" : "a free initiator of the device";
    });
  }
}

Status TokenAgent::Start(TokenRequest& started, const token::Request& request,
                         const token::Fields& fields, TimePoint deadline) {
  if (closed()) return {Code::kClosed, "the token agent has closed; start a new one"};
  if (!has_room()) return Busy();
  if (request.bytes == 0) {
    started.Begin(deadline);
    started.Succeed();
    return {};
  }
  const Result<Region*> memory = Region::Of(*request.memory, core());
  if (!memory.ok()) return memory.status();
  if (request.op == token::Op::kRead && (*memory)->range().read_only) {
    return {Code::kInvalidArgument, "the memory is read_only, and a read would write to it"};
  }
  const Result<RequestSession*> session = SessionTo(fields);
  if (!session.ok()) return session.status();
  started.Begin(deadline);
  started.started_ = core().now();
  started.Lend(**memory, this);
  started.segment_ = (*memory)->Part((*memory)->bytes().subspan(request.local, request.bytes));
  started.op_.work = {.opcode = request.op == token::Op::kRead ? Opcode::kRead : Opcode::kWrite,
                      .link = {},
                      .local = {&started.segment_, 1},
                      .remote = {.address = fields.address + fields.window_offset + request.remote,
                                 .key = fields.rkey}};
  requests_.PushBack(started);
  (*session)->Post(started);
  return {};
}

Result<RequestSession*> TokenAgent::SessionTo(const token::Fields& fields) {
  std::string target = PublicTarget{.lid = fields.lid,
                                    .number = fields.dct_number,
                                    .has_gid = fields.gid.has_value(),
                                    .gid = fields.gid.value_or(decltype(PublicTarget::gid){})}
                           .ToAddress();
  for (RequestSession& idle : idle_) {
    if (idle.target() != target) continue;
    idle_.Remove(idle);
    return &idle;
  }
  auto& session = New<RequestSession>(*this, std::move(target));
  Status status = core().OpenPublicLane(session, options_.dc_key, session.target());
  if (!status.ok()) return status;
  return &session;
}

void TokenAgent::Keep(RequestSession& session) {
  idle_.PushFront(session);
  if (idle_.size() > kMaxIdleLanes) idle_.back()->Close();
}

void TokenAgent::OnShutdown() {
  for (TokenRequest& request : requests_) request.OnWanted();
  for (TokenGrant& grant : grants_) grant.Fence();
  for (RequestSession& idle : idle_) idle.Close();
  if (target_) target_->Close();
}

}  // namespace fenceline::internal
