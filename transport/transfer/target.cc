#include "transport/transfer/target.h"

#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/transfer/agent.h"

namespace fenceline::internal {

Target::Target(TransferAgent& agent)
    : agent_(agent), name_(agent.NewName()), notifications_(agent) {}

void Target::Add(Exposure& exposure) {
  exposures_[exposure.id()] = &exposure;
  ++agent_.core().counters().transfer_exposures;
  if (Ticket::IsOne(exposure.name())) return;
  named_[exposure.name()] = &exposure;
  for (const auto& entry : sessions_) entry.second->OnExposed(exposure);
}

void Target::Remove(const Exposure& exposure) {
  agent_.core().counters().transfer_exposures -= exposures_.erase(exposure.id());
  named_.erase(exposure.name());
}

Exposure* Target::Named(std::string_view name) const {
  const auto found = named_.find(name);
  return found != named_.end() ? found->second : nullptr;
}

void Target::TellNotified(uint64_t session, uint64_t serial, Seen seen) {
  const auto found = sessions_.find(session);
  if (found != sessions_.end()) found->second->Tell(TransferRecord::kNotified, serial, seen);
}

void Target::Shutdown() {
  for (const auto& entry : sessions_) {
    entry.second->Close(notifications_.HandledSerials(entry.second->sender()));
  }
  notifications_.Shutdown();
  while (!exposures_.empty()) exposures_.begin()->second->End();
}

Session& Target::NewSession() { return New<InboundSession>(agent_); }

InboundSession::InboundSession(TransferAgent& agent)
    : Channel(agent.core()),
      agent_(agent),
      target_(agent.target()),
      keys_timer_(core().timers(), [this] { TellNewKeys(); }) {}

Status InboundSession::Open(std::string_view peer_terms) {
  std::string_view protocol;
  if (!Decode(peer_terms, protocol, token_, sender_) || protocol != kTransferTerms || token_ == 0) {
    return {Code::kRefused, "that service is batch transfer; check the service name"};
  }
  if (target_.sessions_.contains(token_))
    return {Code::kUnavailable, "that lane's token is in use"};
  if (Status status = OpenChannel(kTransferMessageBytes); !status.ok()) return status;
  target_.sessions_[token_] = this;
  target_.notifications_.OnSessionOpened(sender_);
  return {};
}

bool InboundSession::OnRecord(uint8_t kind, std::string_view body) {
  uint64_t number = 0;
  switch (static_cast<TransferRecord>(kind)) {
    case TransferRecord::kBind: return OnBind(body);
    case TransferRecord::kNotify: return OnNotify(body);
    case TransferRecord::kMoved: return OnMoved(body);
    // Its arrival is all that it is for: that makes this lane's earlier writes visible.
    case TransferRecord::kFlush: Tell(TransferRecord::kFlushed); return body.empty();
    case TransferRecord::kFence:
      if (!Decode(body, number) || number == token_) return false;
      OnFence(number);
      return true;
    case TransferRecord::kRelease:
      if (!Decode(body, number)) return false;
      OnRelease(number);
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
  const auto found = target_.exposures_.find(id);
  if (id == 0) {
    if (Exposure* named = target_.Named(name)) {
      Bind(binding, *named);
      return true;
    }
    awaited_names_[binding] = name;
    refuse(Code::kUnavailable,
           fmt::format("the peer has not exposed '{}'; check the name", Printable(name)));
  } else if (incarnation != core().incarnation()) {
    refuse(Code::kStale,
           "the peer has restarted, or is not the one that lent this; get a new ticket, or open "
           "the name again");
  } else if (found == target_.exposures_.end()) {
    refuse(Code::kStale, TakenBack().message());
  } else if (found->second->digest() != digest) {
    refuse(Code::kInvalidArgument, "the ticket is damaged; pass on the whole of Exposure::name()");
  } else {
    Bind(binding, *found->second);
  }
  return true;
}

void InboundSession::OnExposed(Exposure& exposure) {
  std::erase_if(awaited_names_, [&](const auto& entry) {
    const bool matches = entry.second == exposure.name();
    if (matches && live()) Bind(entry.first, exposure);
    return matches;
  });
}

void InboundSession::Bind(uint64_t binding, Exposure& exposure) {
  // Its slices would break each lane in turn, and use up the tries of others.
  for (const Exposure::Part& part : exposure.parts()) {
    if (const Status status = part.region->CheckAllocated(); !status.ok()) {
      return Tell(TransferRecord::kNotBound, binding, status.code(),
                  "at the peer, " + status.message());
    }
  }
  ++core().counters().transfer_target_bindings;
  exposure.HoldOn(lane());
  exposure.users[{token_, binding}] = this;
  bindings_[binding] = exposure;
  Keyless found;
  if (TellKeys(binding, found)) return;
  // The device makes them side by side.
  std::string unused;
  for (const auto& part : exposure.parts().subspan(found.parts + 1)) FindKeys(part, unused);
  keyless_[binding] = std::move(found);
}

void InboundSession::TellNewKeys() {
  for (auto entry = keyless_.begin(); entry != keyless_.end();) {
    entry = TellKeys(entry->first, entry->second) ? keyless_.erase(entry) : std::next(entry);
  }
}

bool InboundSession::FindKeys(const Exposure::Part& part, std::string& keys) {
  Region& region = *part.region;
  const Rights rights = region.range().all_rights();
  const size_t reach = core().limits().max_grant_bytes;
  const size_t before = keys.size();
  bool has_all = true;
  for (std::span<std::byte> rest = part.bytes; !rest.empty();) {
    const size_t bytes =
        std::min(rest.size(), reach - (rest.data() - region.bytes().data()) % reach);
    const std::optional<RemoteKey> key = lane().KeyTo(region, rest.first(bytes), rights);
    const uint8_t starts_region = rest.size() == part.bytes.size() ? 1 : 0;
    key ? Writer{keys}(starts_region, uint64_t{bytes}, key->address, key->key)
        : void(has_all = false);
    rest = rest.subspan(bytes);
  }
  if (!has_all) keys.resize(before);
  return has_all;
}

bool InboundSession::TellKeys(uint64_t binding, Keyless& found) {
  const Exposure& exposure = *bindings_.at(binding);
  for (; found.parts < exposure.parts().size(); ++found.parts) {
    if (!FindKeys(exposure.parts()[found.parts], found.keys)) return false;
  }
  Tell(TransferRecord::kBound, binding, exposure.id(), exposure.rights(), found.keys);
  return true;
}

void InboundSession::OnRelease(uint64_t binding) {
  awaited_names_.erase(binding);
  keyless_.erase(binding);
  if (const auto entry = bindings_.extract(binding)) {
    entry.mapped()->users.erase({token_, binding});
    entry.mapped()->Release(lane());
  }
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
      (binding != 0 && !bindings_.contains(binding)) ||
      arrival.payload.size() > transfer::kMaxNotificationBytes) {
    return false;
  }
  target_.notifications_.Receive(arrival, binding != 0 ? bindings_[binding].get() : nullptr);
  return true;
}

bool InboundSession::OnMoved(std::string_view totals) {
  uint64_t written = 0;
  uint64_t read = 0;
  if (!Decode(totals, written, read) || written < received_bytes || read < sent_bytes) return false;
  Counters& counters = core().counters();
  counters.transfer_target_written_bytes += written - std::exchange(received_bytes, written);
  counters.transfer_target_read_bytes += read - std::exchange(sent_bytes, read);
  return true;
}

void InboundSession::OnEnded(const Status& /*reason*/) { OnMoved(lane().peers_close_reason()); }

void InboundSession::OnFenced() {
  keys_timer_.Cancel();
  target_.sessions_.erase(token_);
  for (const auto& [binding, exposure] : bindings_) exposure->users.erase({token_, binding});
  for (const uint64_t watcher : watchers_) {
    const auto found = target_.sessions_.find(watcher);
    if (found != target_.sessions_.end()) found->second->Tell(TransferRecord::kFenced, token_);
  }
  target_.notifications_.OnSessionFenced(sender_);
}

}  // namespace fenceline::internal
