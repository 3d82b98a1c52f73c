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

// Options that own their text, so that they outlast the call.
struct KeptOptions : LinkOptions {
  explicit KeptOptions(const LinkOptions& options)
      : LinkOptions(options), host(options.local_host), address(options.remote_address) {
    local_host = host;
    remote_address = address;
  }

  const std::string host;
  const std::string address;
};

}  // namespace

void Adapter::StartJob(Job job) {
  if (executor_ != nullptr) {
    executor_->Start(std::move(job));
    return;
  }
  job.work();
  job.then();
}

void Adapter::Report(DeviceEvent event, CommandResult result) {
  event.result = &results_.emplace_front(std::move(result));
  events_.push_back(event);
}

RegionId Adapter::Register(const MemoryRange& memory) {
  const RegionId id = regions_.Insert({.memory = memory});
  Pin(id, memory, [this, id](const Status& status) {
    regions_[id].registered = true;
    if (!status.ok()) regions_.Take(id);
    Report({.kind = Kind::kRegistered, .region = id}, {.status = status});
  });
  return id;
}

void Adapter::Deregister(RegionId region) {
  FL_CHECK(std::exchange(regions_[region].registered, false));
  Unpin(region, [this, region] {
    regions_.Take(region);
    events_.push_back({.kind = Kind::kDeregistered, .region = region});
  });
}

GrantId Adapter::Grant(LinkId link, RegionId region, std::span<std::byte> bytes, Rights rights) {
  const std::shared_ptr<Endpoint> endpoint = links_[link].endpoint;
  FL_CHECK(endpoint != nullptr && IsRegistered(region));
  const GrantId id = grants_.Insert({.endpoint = endpoint, .link = link, .key = nullptr});
  if (endpoint->closed_ || links_[link].down) {
    EndGrant(id, LinkIsDown());
  } else if (bytes.size() > limits_.max_grant_bytes && !links_[link].is_public) {
    EndGrant(
        id, Failure(Code::kUnavailable,
                    "one key for {} exceeds the device's limit of {}; use smaller slots or buffers",
                    FormatSize(bytes.size()), FormatSize(limits_.max_grant_bytes)));
  } else {
    endpoint->Expose(region, bytes, rights, [this, id](Result<std::unique_ptr<Key>> key) {
      EndGrant(id, std::move(key));
    });
  }
  return id;
}

void Adapter::EndGrant(GrantId id, Result<std::unique_ptr<Key>> key) {
  Report({.kind = Kind::kGranted, .grant = id},
         {.status = key.status(), .key = key.ok() ? (*key)->remote() : RemoteKey()});
  if (key.ok()) {
    grants_[id].key = std::move(*key);
  } else {
    grants_.Take(id);
  }
}

void Adapter::Revoke(GrantId id, Quiet quiet) {
  const GrantRecord& grant = grants_[id];
  Endpoint& endpoint = *grant.endpoint;
  FL_CHECK(grant.key != nullptr);
  if (quiet == Quiet::kYes || endpoint.closed_) {
    fenced_grants_.push_back(id);
    return;
  }
  // Withdrawing the key is no fence: most providers check it once, when a write begins.
  endpoint.revoking_.push_back(id);
  Release(endpoint, grant.link);
  LinkDown(grant.link, WorkError::kFlushed);
  RetireEndpoint(endpoint);
}

LinkId Adapter::OpenLink(const LinkOptions& options) {
  const LinkId id = links_.Insert({.endpoint = {}, .is_public = options.public_key.has_value()});
  const auto kept = std::make_shared<const KeptOptions>(options);
  FindEndpoint(*kept, [this, id, kept](const Result<std::shared_ptr<Endpoint>>& found) {
    const DeviceEvent event{.kind = Kind::kLinkOpened, .link = id};
    Result<std::string> address = found.ok() ? Attach(id, *found, *kept) : found.status();
    if (address.ok()) {
      Report(event, {.status = {},
                     .address = std::move(*address),
                     .comes_up_alone = (*found)->comes_up_alone()});
    } else {
      links_.Take(id);
      Report(event, {.status = address.status()});
    }
  });
  return id;
}

Result<std::string> Adapter::Attach(LinkId id, const std::shared_ptr<Endpoint>& endpoint,
                                    const LinkOptions& options) {
  Result<std::string> address = endpoint->Attach(id, options);
  if (address.ok()) {
    links_[id].endpoint = endpoint;
    endpoint->links_[id] = false;
    ++endpoint->links_at_work_;
  } else if (endpoint->links_.empty()) {
    RetireEndpoint(*endpoint);
  }
  return address;
}

Status Adapter::Connect(LinkId id, std::string_view remote_address) {
  const Link& link = links_[id];
  FL_CHECK(link.endpoint != nullptr);
  return link.down ? LinkIsDown() : link.endpoint->Connect(id, remote_address);
}

void Adapter::CloseLink(LinkId id, Quiet quiet) {
  Link& link = links_[id];
  FL_CHECK(link.endpoint != nullptr && !link.closing);
  Endpoint& endpoint = *link.endpoint;
  link.closing = link.down = true;
  Release(endpoint, id);
  // Removing an address with work in flight is undefined, and stops nothing.
  const bool can_leave = !limits_.fences_alone && quiet == Quiet::kYes && link.outstanding == 0;
  if (endpoint.closed_ || can_leave) {
    endpoint.links_.erase(id);
    if (endpoint.links_.empty()) RetireEndpoint(endpoint);
    // The job is empty, but lets the simulator charge for this command too.
    RunAside(kFenceJob, [] {}, [this, id] { finished_links_.push_back(id); });
  } else {
    RetireEndpoint(endpoint);
  }
}

void Adapter::Release(Endpoint& endpoint, LinkId link) {
  const auto found = endpoint.links_.find(link);
  if (found != endpoint.links_.end() && !std::exchange(found->second, true)) {
    --endpoint.links_at_work_;
  }
}

void Adapter::RetireEndpoint(Endpoint& endpoint) {
  if (std::exchange(endpoint.retired_, true)) return;
  retired_.push_back(endpoint.shared_from_this());
  for (const auto& [link, released] : endpoint.links_) {
    if (!released) events_.push_back({.kind = Kind::kLinkExpiring, .link = link});
  }
}

void Adapter::Fail(Endpoint& endpoint, WorkError error) {
  for (const auto& entry : endpoint.links_) {
    Release(endpoint, entry.first);
    Displace(entry.first, error);
  }
  RetireEndpoint(endpoint);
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

void Adapter::Written(uint32_t immediate) {
  events_.push_back({.kind = Kind::kWritten, .immediate = immediate});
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

void Adapter::Displace(LinkId id, WorkError error) {
  const size_t before = events_.size();
  LinkDown(id, error);
  if (events_.size() == before) return;
  events_.back().displaced = true;
  const auto first_error = std::ranges::find_if(events_, [&](const DeviceEvent& event) {
    return event.link == id && (event.error != WorkError::kNone || event.displaced);
  });
  std::rotate(first_error, events_.end() - 1, events_.end());
}

Duration Adapter::IdleTime(LinkId id) {
  const Link& link = links_[id];
  return link.down ? Duration::max() : link.endpoint->IdleTime(id);
}

std::span<const DeviceEvent> Adapter::Poll(TimePoint now, bool sweep) {
  TakeBackBuffers();
  if (executor_ != nullptr) executor_->Poll(now);
  if (!refused_grants_.empty() && now >= withdraw_again_at_) {
    std::ranges::copy(std::exchange(refused_grants_, {}), std::back_inserter(fenced_grants_));
    withdraw_again_at_ = kNever;
  }
  if (retired_.empty() && !has_teardown_to_finish()) {
    Reap(now, sweep ? Effort::kSweep : Effort::kQuick);
  } else {
    TearDown(now, sweep);
  }
  if (std::exchange(has_moved_, false) && events_.empty())
    events_.push_back({.kind = Kind::kMoved});
  delivered_.clear();
  delivered_.swap(events_);
  if (!results_.empty() || !delivered_results_.empty()) [[unlikely]] {
    delivered_results_.clear();
    delivered_results_.swap(results_);
  }
  return delivered_;
}

// Endpoints close first, then keys are withdrawn, then the queues are drained, and only then is
// memory handed back.
void Adapter::TearDown(TimePoint now, bool sweep) {
  DetachQuietLinks();
  const bool any_closed = CloseRetiredEndpoints(now);
  WithdrawKeys(now);
  if (!any_closed && !has_teardown_to_finish()) {
    Reap(now, sweep ? Effort::kSweep : Effort::kQuick);
    return;
  }
  Reap(now, Effort::kDrain);
  if (std::exchange(has_work_to_flush_, false)) FlushClosedEndpoints();
  for (const GrantId grant : std::exchange(withdrawn_grants_, {})) {
    events_.push_back({.kind = Kind::kRevoked, .grant = grant});
  }
  for (const LinkId link : std::exchange(finished_links_, {})) {
    links_.Take(link);
    events_.push_back({.kind = Kind::kLinkClosed, .link = link});
  }
}

void Adapter::DetachQuietLinks() {
  for (const LinkId id : finished_links_) {
    Endpoint& endpoint = *links_[id].endpoint;
    if (!endpoint.closed_) endpoint.Detach(id);
  }
}

bool Adapter::CloseRetiredEndpoints(TimePoint now) {
  fence_is_waiting_ = false;
  std::vector<std::shared_ptr<Endpoint>> closed;
  std::erase_if(retired_, [&](const std::shared_ptr<Endpoint>& endpoint) {
    if (endpoint->links_at_work_ > 0) return false;
    endpoint->close_was_tried_ = true;
    endpoint->closed_ = endpoint->Close(now);
    fence_is_waiting_ = fence_is_waiting_ || !endpoint->closed_;
    if (endpoint->closed_) closed.push_back(endpoint);
    return endpoint->closed_;
  });
  for (const std::shared_ptr<Endpoint>& endpoint : closed) {
    std::ranges::copy(std::exchange(endpoint->revoking_, {}), std::back_inserter(fenced_grants_));
    for (const auto& entry : std::exchange(endpoint->links_, {})) {
      if (links_[entry.first].closing) finished_links_.push_back(entry.first);
      has_work_to_flush_ = has_work_to_flush_ || links_[entry.first].outstanding > 0;
    }
  }
  return !closed.empty();
}

void Adapter::WithdrawKeys(TimePoint now) {
  for (const GrantId grant : std::exchange(fenced_grants_, {})) {
    RunAside(
        kFenceJob, [key = grants_[grant].key.get()] { return key->Withdraw(); },
        [this, grant, now](bool is_gone) {
          if (is_gone) {
            grants_.Take(grant);
            withdrawn_grants_.push_back(grant);
          } else {
            refused_grants_.push_back(grant);
            withdraw_again_at_ = std::min(withdraw_again_at_, Later(now, kWithdrawalPause));
          }
        });
  }
}

// Makes up the completions that the provider dropped.
void Adapter::FlushClosedEndpoints() {
  for (const OpId op : ops_.Keys()) {
    if (links_[ops_[op].link].endpoint->closed_) Complete(op, WorkError::kFlushed);
  }
}

Duration Adapter::Arm(TimePoint now, Waits& descriptors) {
  const size_t closable =
      std::ranges::count_if(retired_, [](const std::shared_ptr<Endpoint>& endpoint) {
        return endpoint->links_at_work_ == 0 && !endpoint->close_was_tried_;
      });
  if (closable > 0 || !events_.empty() || has_teardown_to_finish()) return {};
  return std::min({executor_ != nullptr ? executor_->Arm(now, descriptors) : Duration::max(),
                   ArmBackEnd(now, descriptors), fence_is_waiting_ ? kFenceNap : Duration::max(),
                   refused_grants_.empty() ? Duration::max() : Until(now, withdraw_again_at_)});
}

void Adapter::CloseEverything() {
  if (executor_ != nullptr) executor_->Finish();
  executor_ = nullptr;
  for (const LinkId link : links_.Keys()) RetireEndpoint(*links_[link].endpoint);
  for (const std::shared_ptr<Endpoint>& endpoint : retired_) endpoint->Close(kNever);
  grants_ = {};
  links_ = {};
  retired_.clear();
}

}  // namespace fenceline::internal
