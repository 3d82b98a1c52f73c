#include "hw/adapter.h"

#include <algorithm>
#include <utility>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

using Kind = DeviceEvent::Kind;

constexpr Duration kFenceNap = std::chrono::milliseconds(1);
// Each try is a command to the firmware, and a line in the kernel's log if it fails.
constexpr Duration kWithdrawalPause = std::chrono::milliseconds(10);

Status LinkIsDown() { return {Code::kUnavailable, "the link is down"}; }

}  // namespace

Result<RegionId> Adapter::Register(const MemoryRange& memory) {
  const RegionId region = regions_.Insert(memory);
  Status status = OnRegister(region, memory);
  if (status.ok()) return region;
  regions_.Take(region);
  return status;
}

void Adapter::Deregister(RegionId region) {
  OnDeregister(region);
  regions_.Take(region);
}

Result<Granted> Adapter::Grant(LinkId link, RegionId region, std::span<std::byte> bytes,
                               Rights rights) {
  const std::shared_ptr<Endpoint> endpoint = links_[link].endpoint;
  if (endpoint->closed_ || links_[link].down) return LinkIsDown();
  if (bytes.size() > limits_.max_grant_bytes && !links_[link].is_public) {
    return Failure(Code::kUnavailable,
                   "one key for {} exceeds the device's limit of {}; use smaller slots or buffers",
                   FormatSize(bytes.size()), FormatSize(limits_.max_grant_bytes));
  }
  Result<std::unique_ptr<Key>> key = endpoint->Expose(region, bytes, rights);
  if (!key.ok()) return key.status();
  const RemoteKey remote = (*key)->remote();
  return Granted{.id = grants_.Insert({.endpoint = endpoint, .link = link, .key = std::move(*key)}),
                 .key = remote};
}

void Adapter::Revoke(GrantId id, Quiet quiet) {
  const GrantRecord& grant = grants_[id];
  Endpoint& endpoint = *grant.endpoint;
  if (quiet == Quiet::kYes || endpoint.closed_) {
    finished_grants_.push_back(id);
    return;
  }
  // Withdrawing the key is no fence: most providers check it once, when a write begins.
  endpoint.revoking_.push_back(id);
  Release(endpoint, grant.link);
  LinkDown(grant.link, WorkError::kFlushed);
  Condemn(endpoint);
}

Result<OpenedLink> Adapter::OpenLink(const LinkOptions& options) {
  const Result<std::shared_ptr<Endpoint>> found = EndpointFor(options);
  if (!found.ok()) return found.status();
  Endpoint& endpoint = **found;
  const LinkId id =
      links_.Insert({.endpoint = *found, .is_public = options.public_key.has_value()});
  Result<std::string> address = endpoint.Attach(id, options);
  if (!address.ok()) {
    if (endpoint.links_.empty()) Condemn(endpoint);
    links_.Take(id);
    return address.status();
  }
  endpoint.links_[id] = false;
  ++endpoint.links_at_work_;
  return OpenedLink{
      .id = id, .address = std::move(*address), .comes_up_alone = endpoint.comes_up_alone()};
}

Status Adapter::Connect(LinkId id, std::string_view remote_address) {
  const Link& link = links_[id];
  return link.down ? LinkIsDown() : link.endpoint->Connect(id, remote_address);
}

void Adapter::CloseLink(LinkId id, Quiet quiet) {
  Link& link = links_[id];
  Endpoint& endpoint = *link.endpoint;
  FL_CHECK(!link.closing);
  link.closing = link.down = true;
  Release(endpoint, id);
  // Removing an address with work in flight is undefined, and stops nothing.
  if (endpoint.closed_ || (quiet == Quiet::kYes && link.outstanding == 0)) {
    endpoint.links_.erase(id);
    finished_links_.push_back(id);
    if (endpoint.links_.empty()) Condemn(endpoint);
  } else {
    Condemn(endpoint);
  }
}

void Adapter::Release(Endpoint& endpoint, LinkId link) {
  const auto found = endpoint.links_.find(link);
  if (found != endpoint.links_.end() && !std::exchange(found->second, true)) {
    --endpoint.links_at_work_;
  }
}

void Adapter::Condemn(Endpoint& endpoint) {
  if (std::exchange(endpoint.condemned_, true)) return;
  condemned_.push_back(endpoint.shared_from_this());
  for (const auto& [link, released] : endpoint.links_) {
    if (!released) events_.push_back({.kind = Kind::kLinkExpiring, .link = link});
  }
}

void Adapter::Fail(Endpoint& endpoint, WorkError error) {
  for (const auto& entry : endpoint.links_) {
    Release(endpoint, entry.first);
    LinkDown(entry.first, error);
  }
  Condemn(endpoint);
}

size_t Adapter::Post(std::span<const Work> batch) {
  size_t accepted = 0;
  while (accepted < batch.size()) {
    size_t end = accepted + 1;
    while (end < batch.size() && batch[end].link == batch[accepted].link) ++end;
    accepted += PostToLink(batch.subspan(accepted, end - accepted));
    if (accepted < end) break;
  }
  return accepted;
}

size_t Adapter::PostToLink(std::span<const Work> batch) {
  Link& link = links_[batch.front().link];
  FL_CHECK(!link.closing && (link.up || link.down));
  batch_ops_.clear();
  for (const Work& work : batch) {
    batch_ops_.push_back(ops_.Insert({.link = work.link, .id = work.id}));
  }
  link.outstanding += batch.size();
  if (link.down) {
    for (const OpId op : batch_ops_) Complete(op, WorkError::kFlushed);
    return batch.size();
  }
  const size_t accepted = link.endpoint->Post(batch, batch_ops_);
  for (const OpId refused : std::span(batch_ops_).subspan(accepted)) ops_.Take(refused);
  link.outstanding -= batch.size() - accepted;
  return accepted;
}

void Adapter::Complete(OpId id, WorkError error, int vendor_code) {
  if (ops_.Find(id) == nullptr) return;
  const Op op = ops_.Take(id);
  --links_[op.link].outstanding;
  events_.push_back({.kind = Kind::kCompleted,
                     .error = error,
                     .vendor_code = vendor_code,
                     .link = op.link,
                     .id = op.id});
}

void Adapter::Received(std::span<const std::byte> message) {
  events_.push_back({.kind = Kind::kReceived, .message = message});
}

void Adapter::Written(uint32_t notice) {
  events_.push_back({.kind = Kind::kWritten, .notice = notice});
}

void Adapter::LinkUp(LinkId id) {
  Link* link = links_.Find(id);
  if (link == nullptr || link->down || std::exchange(link->up, true)) return;
  events_.push_back({.kind = Kind::kLinkUp, .link = id});
}

void Adapter::LinkDown(LinkId id, WorkError error, int vendor_code) {
  Link* link = links_.Find(id);
  if (link == nullptr || std::exchange(link->down, true)) return;
  events_.push_back(
      {.kind = Kind::kLinkDown, .error = error, .vendor_code = vendor_code, .link = id});
}

std::span<const DeviceEvent> Adapter::Poll(TimePoint now, bool sweep) {
  TakeBackBuffers();
  if (!refused_grants_.empty() && now >= withdraw_again_at_) {
    std::ranges::copy(std::exchange(refused_grants_, {}), std::back_inserter(finished_grants_));
    withdraw_again_at_ = kNever;
  }
  if (condemned_.empty() && finished_links_.empty() && finished_grants_.empty()) {
    Reap(now, sweep ? Effort::kSweep : Effort::kQuick);
  } else {
    TearDown(now, sweep);
  }
  delivered_.clear();
  delivered_.swap(events_);
  return delivered_;
}

// Endpoints close first, then the queues are drained, and only then is memory handed back.
void Adapter::TearDown(TimePoint now, bool sweep) {
  DetachQuietLinks();
  fence_is_waiting_ = false;
  std::vector<std::shared_ptr<Endpoint>> closed;
  std::erase_if(condemned_, [&](const std::shared_ptr<Endpoint>& endpoint) {
    if (endpoint->links_at_work_ > 0) return false;
    endpoint->close_was_tried_ = true;
    endpoint->closed_ = endpoint->Close(now);
    fence_is_waiting_ = fence_is_waiting_ || !endpoint->closed_;
    if (endpoint->closed_) closed.push_back(endpoint);
    return endpoint->closed_;
  });
  bool work_is_left = false;
  for (const std::shared_ptr<Endpoint>& endpoint : closed) {
    std::ranges::copy(std::exchange(endpoint->revoking_, {}), std::back_inserter(finished_grants_));
    for (const auto& entry : std::exchange(endpoint->links_, {})) {
      if (links_[entry.first].closing) finished_links_.push_back(entry.first);
      work_is_left = work_is_left || links_[entry.first].outstanding > 0;
    }
  }
  if (closed.empty() && finished_links_.empty() && finished_grants_.empty()) {
    Reap(now, sweep ? Effort::kSweep : Effort::kQuick);
    return;
  }

  WithdrawKeys(now);
  Reap(now, Effort::kDrain);
  if (work_is_left) FlushClosedEndpoints();
  for (const GrantId grant : finished_grants_) {
    events_.push_back({.kind = Kind::kRevoked, .grant = grant});
  }
  for (const LinkId link : finished_links_) {
    links_.Take(link);
    events_.push_back({.kind = Kind::kLinkClosed, .link = link});
  }
  finished_grants_.clear();
  finished_links_.clear();
}

void Adapter::DetachQuietLinks() {
  for (const LinkId id : finished_links_) {
    Endpoint& endpoint = *links_[id].endpoint;
    if (!endpoint.closed_) endpoint.Detach(id);
  }
}

// Leaves those grants as finished whose keys are gone.
void Adapter::WithdrawKeys(TimePoint now) {
  std::erase_if(finished_grants_, [&](GrantId grant) {
    if (grants_[grant].key->Withdraw()) {
      grants_.Take(grant);
      return false;
    }
    refused_grants_.push_back(grant);
    withdraw_again_at_ = std::min(withdraw_again_at_, Later(now, kWithdrawalPause));
    return true;
  });
}

// Makes up the completions that the provider dropped.
void Adapter::FlushClosedEndpoints() {
  for (const OpId op : ops_.Keys()) {
    if (links_[ops_[op].link].endpoint->closed_) Complete(op, WorkError::kFlushed);
  }
}

Duration Adapter::Arm(TimePoint now, Waits& descriptors) {
  const size_t closable =
      std::ranges::count_if(condemned_, [](const std::shared_ptr<Endpoint>& endpoint) {
        return endpoint->links_at_work_ == 0 && !endpoint->close_was_tried_;
      });
  if (closable > 0 || !events_.empty() || !finished_links_.empty() || !finished_grants_.empty()) {
    return {};
  }
  return std::min({ArmBackEnd(now, descriptors), fence_is_waiting_ ? kFenceNap : Duration::max(),
                   refused_grants_.empty() ? Duration::max() : Until(now, withdraw_again_at_)});
}

void Adapter::CloseEverything() {
  for (const LinkId link : links_.Keys()) Condemn(*links_[link].endpoint);
  for (const std::shared_ptr<Endpoint>& endpoint : condemned_) endpoint->Close(kNever);
  grants_ = {};
  links_ = {};
  condemned_.clear();
}

}  // namespace fenceline::internal
