#include "hw/adapter.h"

#include <fenceline/bytes.h>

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
    if (job.cost.pinned_bytes > 0) {
      ++pinning_jobs_;
      job.then = [this, then = std::move(job.then)]() mutable {
        --pinning_jobs_;
        then();
      };
    }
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
    const MemoryRange& pinned = regions_[id].memory;
    const auto key_bytes = status.ok() && pinned.is_pool ? SharedKeyBytes(pinned) : std::nullopt;
    if (!key_bytes) return EndRegistration(id, status);
    pool_keys_.Add(id, pinned, *key_bytes, [this, id](const Status& refusal) {
      if (refusal.ok()) return EndRegistration(id, refusal);
      LetGo(id, [this, id, refusal] { EndRegistration(id, refusal); });
    });
  });
  return id;
}

void Adapter::EndRegistration(RegionId id, const Status& status) {
  regions_[id].registered = true;
  if (!status.ok()) regions_.Take(id);
  Report({.kind = Kind::kRegistered, .region = id}, {.status = status});
}

void Adapter::Deregister(RegionId region) {
  FL_CHECK(std::exchange(regions_[region].registered, false));
  LetGo(region, [this, region] {
    regions_.Take(region);
    events_.push_back({.kind = Kind::kDeregistered, .region = region});
  });
}

void Adapter::LetGo(RegionId id, Callback<void()> done) {
  if (!pool_keys_.Has(id)) return Unpin(id, std::move(done));
  pool_keys_.Remove(id,
                    [this, id, done = std::move(done)]() mutable { Unpin(id, std::move(done)); });
}

GrantId Adapter::Grant(LinkId link, RegionId region, std::span<std::byte> bytes, Rights rights) {
  const std::shared_ptr<Endpoint> endpoint = links_[link].endpoint;
  FL_CHECK(endpoint != nullptr && IsRegistered(region));
  const bool is_public = links_[link].is_public;
  const GrantId id = grants_.Insert({.endpoint = endpoint,
                                     .link = link,
                                     .by_key = links_[link].by_key,
                                     .is_shared = !is_public && pool_keys_.Has(region)});
  if (endpoint->closed_ || links_[link].down) {
    EndGrant(id, LinkIsDown());
  } else if (bytes.size() > limits_.max_grant_bytes && !is_public) {
    EndGrant(
        id, Failure(Code::kUnavailable,
                    "one key for {} exceeds the device's limit of {}; use smaller slots or buffers",
                    FormatSize(bytes.size()), FormatSize(limits_.max_grant_bytes)));
  } else if (grants_[id].is_shared) {
    pool_keys_.Lend(id, link, region, bytes);
  } else {
    endpoint->Expose(region, bytes, rights, [this, id](Result<std::unique_ptr<Key>> key) {
      if (!key.ok()) return EndGrant(id, key.status());
      grants_[id].key = std::move(*key);
      EndGrant(id, grants_[id].key->remote());
    });
  }
  return id;
}

void Adapter::EndGrant(GrantId id, const Result<RemoteKey>& key) {
  Report({.kind = Kind::kGranted, .grant = id},
         {.status = key.status(), .key = key.ok() ? *key : RemoteKey()});
  if (!key.ok()) grants_.Take(id);
}

void Adapter::KeyExpiring(GrantId id) {
  events_.push_back({.kind = Kind::kKeyExpiring, .grant = id});
}

void Adapter::Revoke(GrantId id, Quiet quiet) {
  GrantRecord& grant = grants_[id];
  Endpoint& endpoint = *grant.endpoint;
  FL_CHECK(grant.is_shared || grant.key != nullptr);
  grant.quiet = quiet;
  if (grant.is_shared) pool_keys_.Revoke(id, quiet);
  if (quiet == Quiet::kYes || endpoint.closed_) return fenced_grants_.push_back(id);
  Release(endpoint, grant.link);
  LinkDown(grant.link, WorkError::kFlushed);
  if (*grant.by_key) return fenced_grants_.push_back(id);
  // Withdrawing the key is no fence: most providers check it once, when a write begins.
  endpoint.revoking_.push_back(id);
  RetireEndpoint(endpoint);
}

void Adapter::EndRevoke(GrantId id) {
  grants_.Take(id);
  withdrawn_grants_.push_back(id);
}

LinkId Adapter::OpenLink(const LinkOptions& options) {
  const LinkId id = links_.Insert({.endpoint = {},
                                   .is_public = options.public_key.has_value(),
                                   .longest_close = options.longest_close});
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
  if (link.down) return LinkIsDown();
  Status status = link.endpoint->Connect(id, remote_address);
  if (status.ok()) *link.by_key = link.endpoint->FencesByKey(id);
  return status;
}

void Adapter::CloseLink(LinkId id, Quiet quiet) {
  Link& link = links_[id];
  FL_CHECK(link.endpoint != nullptr && !link.closing);
  Endpoint& endpoint = *link.endpoint;
  link.closing = link.down = true;
  Release(endpoint, id);
  pool_keys_.StopWaiting(id);
  // Removing an address with work in flight is undefined, and stops nothing.
  const bool can_leave = !limits_.fences_alone && quiet == Quiet::kYes && link.outstanding == 0;
  if (endpoint.closed_ || can_leave) {
    Leave(id);
  } else if (*link.by_key) {
    draining_links_.try_emplace(id);
  } else {
    RetireEndpoint(endpoint);
  }
}

void Adapter::HurryClose(LinkId id, Duration limit) {
  const auto found = draining_links_.find(id);
  if (found == draining_links_.end()) return;
  links_[id].longest_close = limit;
  found->second.reset();
}

void Adapter::Leave(LinkId id) {
  Endpoint& endpoint = *links_[id].endpoint;
  endpoint.links_.erase(id);
  if (endpoint.links_.empty()) RetireEndpoint(endpoint);
  // The job is empty, but lets the simulator charge for this command too.
  RunAside(kFenceJob, [] {}, [this, id] { finished_links_.push_back(id); });
}

void Adapter::AdvanceDrainingLinks(TimePoint now) {
  for (auto next = draining_links_.begin(); next != draining_links_.end();) {
    auto& [id, deadline] = *next++;
    const Link& link = links_[id];
    Endpoint& endpoint = *link.endpoint;
    if (!deadline) deadline = Later(now, link.longest_close);
    // Work that never completes may have filled the queue, and leaves only with the endpoint.
    const bool is_blocked = link.refused_at == endpoint.posts_ && !ops_.empty();
    if (link.outstanding == 0 && !is_blocked) {
      Leave(draining_links_.extract(id).key());
    } else if (now >= *deadline || endpoint.links_at_work_ == 0) {
      deadline = kNever;
      RetireEndpoint(endpoint);
    }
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
  if (accepted == 0) link.refused_at = link.endpoint->posts_;
  link.endpoint->posts_ += accepted;
  return accepted;
}

void Adapter::CompleteWithText(OpId id, WorkError error, int vendor_code, std::string text) {
  if (ops_.Find(id) == nullptr) return;
  Complete(id, error, vendor_code);
  const CommandResult& kept =
      results_.emplace_front(CommandResult{{Code::kInterrupted, std::move(text)}});
  events_.back().message = Bytes(kept.status.message());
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
  if (!refused_.empty() && now >= withdraw_again_at_) {
    withdraw_again_at_ = Later(now, kWithdrawalPause);
    for (const auto& withdrawal : std::exchange(refused_, {})) TryToWithdraw(withdrawal);
  }
  if (retired_.empty() && !has_teardown_to_finish()) {
    Reap(now, sweep ? Effort::kSweep : Effort::kQuick);
  } else {
    TearDown(now, sweep);
  }
  if (!draining_links_.empty()) [[unlikely]]
    AdvanceDrainingLinks(now);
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
  WithdrawKeys();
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
      draining_links_.erase(entry.first);
      has_work_to_flush_ = has_work_to_flush_ || links_[entry.first].outstanding > 0;
    }
  }
  return !closed.empty();
}

void Adapter::WithdrawKeys() {
  for (const GrantId id : std::exchange(fenced_grants_, {})) {
    const GrantRecord& grant = grants_[id];
    if (grant.is_shared) {
      pool_keys_.Return(id, grant.quiet);
      continue;
    }
    Withdraw(grant.key, grant.quiet, 0, [this, id](bool is_gone) {
      if (is_gone) EndRevoke(id);
    });
  }
  pool_keys_.Advance();
}

void Adapter::Withdraw(std::shared_ptr<Key> key, Quiet quiet, size_t pinned_bytes,
                       Callback<void(bool)> after_each_try) {
  TryToWithdraw(std::make_shared<Withdrawal>(
      Withdrawal{std::move(key), quiet, pinned_bytes, std::move(after_each_try)}));
}

void Adapter::TryToWithdraw(const std::shared_ptr<Withdrawal>& withdrawal) {
  // A pool that only ends must not keep the fences' threads.
  const bool only_unpins = withdrawal->quiet == Quiet::kYes && withdrawal->pinned_bytes > 0;
  RunAside(
      {.kind = only_unpins ? JobCost::Kind::kCommand : JobCost::Kind::kFence,
       .pinned_bytes = withdrawal->pinned_bytes},
      [&key = *withdrawal->key, quiet = withdrawal->quiet] {
        return quiet == Quiet::kYes ? key.Withdraw() : key.Retire();
      },
      [this, withdrawal](bool is_gone) {
        // A NIC that refuses is no reason to go on waiting; see IsPinning().
        withdrawal->pinned_bytes = 0;
        // The callback may free the endpoint that the key refers to.
        is_gone ? withdrawal->key.reset() : refused_.push_back(withdrawal);
        withdrawal->after_each_try(is_gone);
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
      std::ranges::count_if(retired_, [](const std::shared_ptr<Endpoint>& endpoint) {
        return endpoint->links_at_work_ == 0 && !endpoint->close_was_tried_;
      });
  if (closable > 0 || !events_.empty() || has_teardown_to_finish()) return {};
  TimePoint due = refused_.empty() ? kNever : withdraw_again_at_;
  for (const auto& entry : draining_links_) due = std::min(due, entry.second.value_or(now));
  return std::min({executor_ != nullptr ? executor_->Arm(now, descriptors) : Duration::max(),
                   ArmBackEnd(now, descriptors), fence_is_waiting_ ? kFenceNap : Duration::max(),
                   Until(now, due)});
}

void Adapter::CloseEverything() {
  if (executor_ != nullptr) executor_->Finish();
  executor_ = nullptr;
  for (const LinkId link : links_.Keys()) RetireEndpoint(*links_[link].endpoint);
  for (const std::shared_ptr<Endpoint>& endpoint : retired_) endpoint->Close(kNever);
  refused_.clear();
  grants_ = {};
  pool_keys_.Clear();
  links_ = {};
  retired_.clear();
}

}  // namespace fenceline::internal
