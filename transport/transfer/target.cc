#include "transport/transfer/target.h"

#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/transfer/agent.h"
#include "transport/transfer/ticket.h"

namespace fenceline::internal {
namespace {

// Their table must fit in a record.
constexpr size_t kMaxKeys = 16384;

}  // namespace

Exposed::Exposed(std::shared_ptr<TransferAgent> agent, Registration& memory, Terms terms)
    : Task(agent->tasks()),
      agent_(std::move(agent)),
      memory_(&memory),
      terms_(std::move(terms)),
      timer_(agent_->core().timers(), [this] { FenceUsers(); }) {
  memory.Lend(*this);
}

// The kStop must precede the answers to those notifications.
void Exposed::Recall() {
  const std::shared_ptr<Exposed> self = shared_from_this();
  End();
  agent_->target().notifications().Drop(terms_.id);
}

void Exposed::End() {
  if (std::exchange(ending_, true)) return;
  agent_->target().named_.erase(terms_.name);
  for (const auto& [key, session] : users_) session->Tell(TransferRecord::kStop, key.second);
  timer_.Set(Later(agent_->core().now(), agent_->core().settings().drain_timeout));
  MaybeBecomeSafe();
}

Status Exposed::TakeBack(Callback<void()>& on_safe) {
  if (agent_->closed()) return AgentClosed();
  if (!on_safe) return EmptyCallback("on_safe");
  if (std::exchange(was_taken_back_, true)) {
    return {Code::kInvalidArgument, "it is being taken back already; wait for that callback"};
  }
  on_safe_ = std::move(on_safe);
  ending_ ? MaybeBecomeSafe() : End();
  return {};
}

// Time does not end the wait. It only ends the asking.
void Exposed::FenceUsers() {
  ++agent_->core().counters().transfer_take_backs_fenced;
  for (const auto& [key, session] : users_) {
    session->Break({Code::kInterrupted, "the lane was fenced to take memory back"});
  }
}

void Exposed::AddUser(InboundSession& session, uint64_t binding) {
  users_[{session.token(), binding}] = &session;
}

void Exposed::RemoveUser(const InboundSession& session, uint64_t binding) {
  users_.erase({session.token(), binding});
  MaybeBecomeSafe();
}

void Exposed::MaybeBecomeSafe() {
  if (!ending_ || !users_.empty()) return;
  timer_.Cancel();
  if (on_safe_) {
    self_ = shared_from_this();
    agent_->core().tasks().Push(*this);
  }
  if (safe()) return;
  std::exchange(memory_, nullptr)->Return(*this);
  // The last reference may be the target's.
  const auto last = agent_->target().exposed_.extract(terms_.id);
}

void Exposed::Run(Loop& loop) {
  const std::shared_ptr<Exposed> self = std::move(self_);
  Callback<void()> on_safe = std::move(on_safe_);
  // Some still wait only if this runs inside another's callback.
  agent_->target().notifications().Drop(terms_.id);
  loop.CallUser(agent_->tasks(), [&] { std::exchange(on_safe, {})(); });
}

Target::Target(TransferAgent& agent)
    : agent_(agent), name_(agent.NewName()), notifications_(agent) {}

Result<Registration*> Target::Check(const Memory& memory, transfer::Access access) const {
  if (agent_.closed()) return AgentClosed();
  Result<Registration*> found = Registration::Of(memory, agent_.loop());
  if (!found.ok()) return found;
  if ((*found)->range().read_only && access != transfer::Access::kRead) {
    return Status(Code::kInvalidArgument, "the memory is read_only; expose it with Access::kRead");
  }
  if ((*found)->bytes().size() / kMaxKeys >= agent_.core().limits().max_grant_bytes) {
    return Failure(Code::kUnsupported,
                   "the memory would need more than {} keys on this device; register it in parts",
                   kMaxKeys);
  }
  return found;
}

Result<std::shared_ptr<Exposed>> Target::Expose(std::string_view name, const Memory& memory,
                                                transfer::Access access, Bytes part) {
  const Result<Registration*> found = Check(memory, access);
  if (!found.ok()) return found.status();
  if (name.empty() || name.size() > transfer::kMaxNameBytes || Ticket::IsOne(name)) {
    return Failure(
        Code::kInvalidArgument,
        "'{}' cannot name a segment; give 1 to {} bytes that do not start as a ticket does",
        Printable(name, 64), transfer::kMaxNameBytes);
  }
  if (named_.contains(name)) {
    return Failure(Code::kInvalidArgument, "'{}' is exposed already; take that back first",
                   Printable(name));
  }
  if (part.empty()) {
    return Status(Code::kInvalidArgument,
                  "`part` is empty; give at least one byte, or leave it out for all of the memory");
  }
  if (!(*found)->Contains(part)) {
    return Status(Code::kInvalidArgument, "`part` lies outside the memory; register all of it");
  }
  const std::span<std::byte> all = (*found)->bytes();
  const std::span<std::byte> bytes = all.subspan(part.data() - all.data(), part.size());
  const std::shared_ptr<Exposed> exposed = Add(**found, {.id = agent_.NewName(),
                                                         .name = std::string(name),
                                                         .bytes = bytes,
                                                         .rights = static_cast<Rights>(access)});
  named_.emplace(name, exposed.get());
  for (const auto& entry : sessions_) entry.second->OnExposed(*exposed);
  return exposed;
}

Result<std::shared_ptr<Exposed>> Target::Lend(const Memory& memory, size_t page_bytes,
                                              std::span<const uint32_t> pages,
                                              transfer::Access access,
                                              std::optional<std::span<std::byte>> part) {
  const Result<Registration*> found = Check(memory, access);
  if (!found.ok()) return found.status();
  const std::span<std::byte> bytes = part.value_or((*found)->bytes());
  if (page_bytes == 0 || pages.empty() || pages.size() > transfer::kMaxBlocks) {
    return Failure(Code::kInvalidArgument,
                   "cannot lend {} pages of {} bytes; lend 1 to {}, not empty", pages.size(),
                   page_bytes, transfer::kMaxBlocks);
  }
  const size_t count = bytes.size() / page_bytes;
  if (const uint32_t last = std::ranges::max(pages); last >= count) {
    return Failure(Code::kInvalidArgument, "there is no page {}; the memory has {} pages of {}",
                   last, count, FormatSize(page_bytes));
  }
  const Ticket ticket{.incarnation = agent_.core().incarnation(),
                      .exposure = agent_.NewName(),
                      .page_bytes = page_bytes,
                      .pages = {pages.begin(), pages.end()}};
  return Add(**found, {.id = ticket.exposure,
                       .name = ticket.ToString(),
                       .digest = ticket.Digest(),
                       .bytes = bytes,
                       .rights = static_cast<Rights>(access)});
}

std::shared_ptr<Exposed> Target::Add(Registration& memory, Exposed::Terms terms) {
  const uint64_t id = terms.id;
  return exposed_[id] =
             std::make_shared<Exposed>(agent_.shared_from_this(), memory, std::move(terms));
}

void Target::Shutdown() {
  for (const auto& entry : sessions_) {
    entry.second->Close(notifications_.HandledSerials(entry.second->sender()));
  }
  for (const auto& entry : std::map(exposed_)) entry.second->End();
}

void Target::TellNotified(uint64_t session, uint64_t serial, Seen seen) {
  const auto found = sessions_.find(session);
  if (found != sessions_.end()) found->second->Tell(TransferRecord::kNotified, serial, seen);
}

std::shared_ptr<LaneUser> Target::NewLaneUser() {
  return std::make_shared<InboundSession>(agent_.shared_from_this(), *this);
}

InboundSession::InboundSession(std::shared_ptr<TransferAgent> agent, Target& target)
    : Channel(agent->core()), agent_(std::move(agent)), target_(target) {}

Result<std::string> InboundSession::Open(Lane& lane, std::string_view peer_terms) {
  std::string_view protocol;
  uint64_t token = 0;
  if (!Decode(peer_terms, protocol, token, sender_) || protocol != kTransferTerms || token == 0) {
    return Status(Code::kRefused, "that service is batch transfer; check the service name");
  }
  if (!target_.sessions_.emplace(token, this).second) {
    return Status(Code::kUnavailable, "that lane's token is in use");
  }
  token_ = token;
  target_.notifications().OnSessionOpened(sender_);
  if (Status status = OpenChannel(lane, kTransferMessageBytes); !status.ok()) return status;
  return Encode(kTransferTerms, target_.name_);
}

bool InboundSession::OnRecord(uint8_t kind, std::string_view body) {
  uint64_t number = 0;
  switch (static_cast<TransferRecord>(kind)) {
    case TransferRecord::kBind: return OnBind(body);
    case TransferRecord::kNotify: return OnNotify(body);
    // Its arrival is all that it is for: that makes this lane's earlier writes visible.
    case TransferRecord::kFlush: Tell(TransferRecord::kFlushed); return body.empty();
    case TransferRecord::kFence:
      if (!Decode(body, number) || number == token_) return false;
      OnFence(number);
      return true;
    case TransferRecord::kRelease:
      if (!Decode(body, number)) return false;
      awaited_names_.erase(number);
      if (auto entry = bindings_.extract(number)) entry.mapped()->RemoveUser(*this, number);
      return true;
    default: return false;
  }
}

bool InboundSession::OnBind(std::string_view body) {
  uint64_t binding = 0;
  Incarnation incarnation{};
  uint64_t id = 0;
  uint64_t digest = 0;
  std::string_view name;
  if (!Decode(body, binding, incarnation, id, digest, name) || bindings_.contains(binding) ||
      awaited_names_.contains(binding) || name.size() > transfer::kMaxNameBytes) {
    return false;
  }
  const auto refuse = [&](Code code, std::string_view why) {
    if (code == Code::kStale) ++core().counters().transfer_stale_refused;
    Tell(TransferRecord::kNotBound, binding, code, why);
  };
  const auto found = target_.exposed_.find(id);
  if (id == 0) {
    if (const auto named = target_.named_.find(name); named != target_.named_.end()) {
      Bind(binding, *named->second);
      return true;
    }
    awaited_names_[binding] = name;
    refuse(Code::kUnavailable,
           fmt::format("the peer has not exposed '{}'; check the name", Printable(name)));
  } else if (incarnation != core().incarnation()) {
    refuse(Code::kStale, "the peer has restarted; open the segment again");
  } else if (found == target_.exposed_.end() || found->second->ending()) {
    refuse(Code::kStale, TakenBack().message());
  } else if (found->second->terms().digest != digest) {
    refuse(Code::kInvalidArgument, "the ticket is damaged; pass on the whole of Exposure::name()");
  } else {
    Bind(binding, *found->second);
  }
  return true;
}

void InboundSession::OnExposed(Exposed& exposed) {
  std::erase_if(awaited_names_, [&](const auto& entry) {
    const bool matches = entry.second == exposed.terms().name;
    if (matches && live()) Bind(entry.first, exposed);
    return matches;
  });
}

void InboundSession::Bind(uint64_t binding, Exposed& exposed) {
  const Exposed::Terms& terms = exposed.terms();
  const Registration& memory = exposed.memory();
  const size_t piece = core().limits().max_grant_bytes;
  std::string keys;
  for (std::span<std::byte> rest = terms.bytes; !rest.empty();) {
    const size_t bytes =
        std::min(rest.size(), piece - (rest.data() - memory.bytes().data()) % piece);
    const Result<RemoteKey> key =
        lane().KeyTo({.data = rest.data(), .bytes = bytes, .region = memory.region()},
                     memory.range().read_only ? Rights::kRead : Rights::kReadWrite);
    if (!key.ok()) {
      Break(key.status());
      return;
    }
    Writer{keys}(uint64_t{bytes}, key->address, key->key);
    rest = rest.subspan(bytes);
  }
  bindings_[binding] = &exposed;
  exposed.AddUser(*this, binding);
  Tell(TransferRecord::kBound, binding, terms.id, terms.rights, keys);
}

void InboundSession::OnFence(uint64_t token) {
  const auto found = target_.sessions_.find(token);
  if (found == target_.sessions_.end()) {
    Tell(TransferRecord::kFenced, token);
    return;
  }
  found->second->watchers_.insert(token_);
  found->second->Break({Code::kInterrupted, "its initiator has given it up"});
}

bool InboundSession::OnNotify(std::string_view body) {
  uint64_t binding = 0;
  Notifications::Arrival arrival{.session = token_, .sender = sender_, .payload = {}};
  if (!Decode(body, binding, arrival.serial, arrival.floor, arrival.payload) ||
      !bindings_.contains(binding) || arrival.payload.size() > transfer::kMaxNotificationBytes) {
    return false;
  }
  target_.notifications().Receive(arrival, *bindings_[binding]);
  return true;
}

void InboundSession::OnSafe() {
  target_.sessions_.erase(token_);
  for (const auto& [binding, exposed] : bindings_) exposed->RemoveUser(*this, binding);
  for (const uint64_t watcher : watchers_) {
    const auto found = target_.sessions_.find(watcher);
    if (found != target_.sessions_.end()) found->second->Tell(TransferRecord::kFenced, token_);
  }
  target_.notifications().OnSessionFenced(sender_);
}

}  // namespace fenceline::internal
