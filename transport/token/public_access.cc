#include "transport/token/public_access.h"

#include <algorithm>

#include "transport/base/errors.h"

namespace fenceline::internal {
namespace {

constexpr size_t kMaxIdleLinks = 256;
// So that a large request lets others have a turn.
constexpr size_t kPieceBytes = size_t{4} << 20;
constexpr size_t kPiecesInFlight = 2;
// The device gives no sign when it can take work again.
constexpr Duration kPostingNap = std::chrono::microseconds(50);

Status FailureOf(const DeviceEvent& event) {
  if (event.error == WorkError::kRemoteAccess) {
    return {Code::kStale,
            "the client's NIC refused the token: it was revoked, or does not allow this",
            event.vendor_code};
  }
  return {Code::kUnavailable,
          fmt::format("the client's buffer was not reached ({}); check that it is still there, and "
                      "has the same DC key",
                      ToString(event.error)),
          event.vendor_code};
}

}  // namespace

Status TokenAgentClosed() {
  return {Code::kClosed,
          "the token agent is empty, closed, or inherited through fork; start a new one"};
}

PublicGrant::PublicGrant(std::shared_ptr<PublicAccess> access)
    : Task(access->tasks_), access_(std::move(access)) {}

void PublicGrant::Recall() {
  if (!safe() && !std::exchange(recalled_, true)) access_->core().device().Revoke(id_, Quiet::kYes);
}

Status PublicGrant::Revoke(Callback<void()>& on_safe) {
  if (access_->closed()) return TokenAgentClosed();
  if (std::exchange(revoked_by_user_, true)) {
    return {Code::kInvalidArgument, "it is being revoked already; wait for that callback"};
  }
  on_safe_ = std::move(on_safe);
  safe() ? OnSafe() : Recall();
  return {};
}

void PublicGrant::OnSafe() {
  if (!safe()) std::exchange(memory_, nullptr)->Return(*this);
  if (!on_safe_) return;
  self_ = shared_from_this();
  access_->core().tasks().Push(*this);
}

void PublicGrant::Run(Loop& loop) {
  const std::shared_ptr<PublicGrant> self = std::move(self_);
  Callback<void()> on_safe = std::move(on_safe_);
  loop.CallUser(access_->tasks_, [&] { std::exchange(on_safe, {})(); });
}

PublicRequest::PublicRequest(PublicAccess& access)
    : Task(access.tasks_),
      access_(access),
      deadline_(access.core().timers(),
                [this] { Fail({Code::kTimeout, "the request's deadline has passed"}); }),
      retry_(access.core().timers(), [this] { Advance(); }) {}

void PublicRequest::OnEvent(const DeviceEvent& event) {
  using Kind = DeviceEvent::Kind;
  if (event.kind == Kind::kLinkClosed) return Finish();
  if (event.kind == Kind::kCompleted) --in_flight_;
  if (event.kind == Kind::kLinkDown || event.error != WorkError::kNone) Fail(FailureOf(event));
  if (status_.ok() && event.kind != Kind::kLinkExpiring) Advance();
}

void PublicRequest::Advance() {
  Core& core = access_.core();
  while (unposted_.bytes > 0 && in_flight_ < kPiecesInFlight) {
    Segment piece = unposted_;
    piece.bytes = std::min({piece.bytes, core.limits().max_transfer_bytes, kPieceBytes});
    const Work work{.opcode = opcode_,
                    .link = link_,
                    .id = core.NewPublicWorkId(),
                    .local = {&piece, 1},
                    .remote = remote_};
    if (core.device().Post({&work, 1}) == 0) return retry_.Set(core.now() + kPostingNap);
    ++in_flight_;
    has_posted_ = true;
    unposted_.data += piece.bytes;
    unposted_.bytes -= piece.bytes;
    remote_.address += piece.bytes;
  }
  if (in_flight_ > 0) return;
  access_.KeepLink(target_, link_);
  Finish();
}

// The memory stays lent until the link has closed.
void PublicRequest::Fail(Status status) {
  if (done_ || !status_.ok()) return;
  status_ = std::move(status);
  retry_.Cancel();
  Report();
  link_ ? access_.CloseLink(link_, has_posted_ ? Quiet::kNo : Quiet::kYes) : Finish();
}

void PublicRequest::Finish() {
  done_ = true;
  deadline_.Cancel();
  retry_.Cancel();
  Report();
  if (memory_ != nullptr) std::exchange(memory_, nullptr)->Return(*this);
  access_.requests_.erase(link_);
}

void PublicRequest::Report() {
  self_ = shared_from_this();
  access_.core().tasks().Push(*this);
}

void PublicRequest::Run(Loop& loop) {
  // A callback may destroy the agent.
  const std::shared_ptr<PublicAccess> access = access_.shared_from_this();
  const std::shared_ptr<PublicRequest> self = std::move(self_);
  Callback<void(const Status&)> failure = std::move(on_failure);
  // Apart, so that an exception from the first does not lose the second.
  if (failure && !status_.ok()) {
    if (done_) Report();
    loop.CallUser(access->tasks_, [&] { std::exchange(failure, {})(status_); });
  } else if (done_ && on_done) {
    Callback<void(const Status&)> last = std::move(on_done);
    loop.CallUser(access->tasks_, [&] {
      failure = {};
      std::exchange(last, {})(status_);
    });
  }
}

PublicAccess::PublicAccess(std::shared_ptr<Loop> loop, token::AgentOptions options)
    : loop_(std::move(loop)), options_(std::move(options)) {
  loop_->tenants().PushBack(*this);
}

void PublicAccess::Shutdown() {
  if (std::exchange(closed_, true)) return;
  loop_->tenants().Remove(*this);
  for (const auto& entry : requests_) entry.second->Recall();
  for (const auto& entry : grants_) entry.second->Recall();
  for (const auto& entry : std::exchange(idle_links_, {})) CloseLink(entry.second, Quiet::kYes);
  if (door_) CloseLink(std::exchange(door_, {}), Quiet::kYes);
}

void PublicAccess::End() {
  loop_->Tick();
  Shutdown();
  loop_->Finish(tasks_, kNever, [&] { return open_links_ == 0 && grants_.empty(); });
}

void PublicAccess::CloseLink(LinkId link, Quiet quiet) { core().device().CloseLink(link, quiet); }

Result<std::shared_ptr<PublicGrant>> PublicAccess::Grant(Registration& memory,
                                                         std::span<std::byte> bytes, Rights rights,
                                                         token::Fields& fields) {
  const auto grant = std::make_shared<PublicGrant>(shared_from_this());
  if (!core().limits().has_public_links) return grant;
  if (!door_) {
    const Result<OpenedLink> link = core().OpenPublicLink(
        {.dials = false, .local_host = {}, .public_key = options_.dc_key}, *this);
    if (!link.ok()) return link.status();
    ++open_links_;
    door_ = link->id;
    door_address_ = PublicTarget::FromAddress(link->address).value();
  }
  fields.lid = door_address_.lid;
  fields.dct_number = door_address_.number;
  if (door_address_.has_gid) fields.gid = door_address_.gid;
  fields.address = reinterpret_cast<uintptr_t>(bytes.data());
  if (bytes.empty()) return grant;
  const Result<Granted> granted =
      core().GrantPublicly(door_, {bytes.data(), bytes.size(), memory.region()}, rights);
  if (!granted.ok()) return granted.status();
  fields.address = granted->key.address;
  fields.rkey = static_cast<uint32_t>(granted->key.key);
  grant->id_ = granted->id;
  grant->memory_ = &memory;
  memory.Lend(*grant);
  return grants_[granted->id] = grant;
}

Result<std::shared_ptr<PublicRequest>> PublicAccess::Start(const token::Request& request,
                                                           const token::Fields& fields) {
  if (closed()) return TokenAgentClosed();
  if (requests_.size() >= token::kMaxRequests) {
    return Failure(Code::kBusy, "{} requests are unfinished; wait for one", requests_.size());
  }
  const auto started = std::make_shared<PublicRequest>(*this);
  if (request.bytes == 0) {
    started->Finish();
    return started;
  }
  const Result<Registration*> memory = Registration::Of(*request.memory, *loop_);
  if (!memory.ok()) return memory.status();
  if (request.op == token::Op::kRead && (*memory)->range().read_only) {
    return Status(Code::kInvalidArgument, "the memory is read_only, and a read would write to it");
  }
  started->memory_ = *memory;
  started->memory_->Lend(*started);
  started->opcode_ = request.op == token::Op::kRead ? Opcode::kRead : Opcode::kWrite;
  started->unposted_ = {(*memory)->bytes().data() + request.local, request.bytes,
                        (*memory)->region()};
  started->remote_ = {.address = fields.address + fields.window_offset + request.remote,
                      .key = fields.rkey};
  started->target_ = PublicTarget{.lid = fields.lid,
                                  .number = fields.dct_number,
                                  .has_gid = fields.gid.has_value(),
                                  .gid = fields.gid.value_or(decltype(PublicTarget::gid){})}
                         .ToAddress();
  started->deadline_.Set(Later(loop_->Tick(), request.timeout));
  Dial(*started);
  return started;
}

void PublicAccess::Dial(PublicRequest& request) {
  const auto idle =
      std::ranges::find(idle_links_, request.target_, &decltype(idle_links_)::value_type::first);
  if (idle != idle_links_.end()) {
    request.link_ = idle->second;
    idle_links_.erase(idle);
    requests_[request.link_] = request.shared_from_this();
    return request.Advance();
  }
  const Result<OpenedLink> link =
      core().OpenPublicLink({.dials = true,
                             .local_host = {},
                             .peer = std::hash<std::string>()(request.target_),
                             .public_key = options_.dc_key},
                            *this);
  if (!link.ok()) return request.Fail(link.status());
  ++open_links_;
  request.link_ = link->id;
  requests_[link->id] = request.shared_from_this();
  if (Status status = core().device().Connect(link->id, request.target_); !status.ok())
    request.Fail(std::move(status));
}

void PublicAccess::KeepLink(const std::string& target, LinkId link) {
  idle_links_.emplace_front(target, link);
  if (idle_links_.size() <= kMaxIdleLinks) return;
  CloseLink(idle_links_.back().second, Quiet::kYes);
  idle_links_.pop_back();
}

void PublicAccess::OnEvent(const DeviceEvent& event) {
  using Kind = DeviceEvent::Kind;
  if (event.kind == Kind::kRevoked) return grants_.extract(event.grant).mapped()->OnSafe();
  if (event.kind == Kind::kLinkClosed) --open_links_;
  if (const auto request = requests_.find(event.link); request != requests_.end()) {
    return request->second->OnEvent(event);
  }
  if (event.kind != Kind::kLinkDown && event.kind != Kind::kLinkExpiring) return;
  // The tokens that are out then reach nothing. The next one gets a new link.
  const bool is_door = event.link == door_;
  if (is_door) {
    door_ = {};
    for (const auto& entry : grants_) entry.second->Recall();
  }
  if (is_door ||
      idle_links_.remove_if([&](const auto& idle) { return idle.second == event.link; }) > 0) {
    CloseLink(event.link, Quiet::kYes);
  }
}

}  // namespace fenceline::internal
