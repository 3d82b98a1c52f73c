#include "directory/membership.h"

#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/random.h"
#include "transport/base/signals.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

using namespace std::chrono_literals;

constexpr Duration kRetryPause = 250ms;
constexpr Duration kLongestLeaving = 2s;
// How soon a member that listens nowhere notices that it does.
constexpr Duration kAddressPause = 100ms;
constexpr const char* kEpochKey = "epoch";
constexpr std::string_view kHolders = "holder/";
constexpr std::string_view kAddresses = "address/";

TimePoint RealNow() { return std::chrono::steady_clock::now(); }

// So that no deployment's keys lie under another's prefix.
std::string PrefixOf(const EtcdOptions& options, const std::string& deployment) {
  std::string prefix = options.prefix;
  for (const char c : deployment) prefix += c == '/' ? "%2F" : c == '%' ? "%25" : std::string(1, c);
  return prefix + "/";
}

// What somebody has put there by hand counts as the newest.
uint64_t ClaimOf(const Etcd::Entry& holder) {
  const size_t space = holder.value.find(' ');
  if (space == std::string::npos) return UINT64_MAX;
  const Result<uint64_t> epoch = ParseCount(holder.value.substr(space + 1));
  return epoch.ok() ? *epoch : UINT64_MAX;
}

}  // namespace

Membership::Membership(std::shared_ptr<Loop> loop, DirectoryOptions options,
                       const std::string& deployment)
    : loop_(std::move(loop)),
      options_(std::move(options)),
      word_(fmt::format("{:016x}{:016x} ", SystemRandom(), SystemRandom())),
      holder_key_(std::string(kHolders) + options_.name),
      address_key_(std::string(kAddresses) + options_.name),
      etcd_(options_.etcd, PrefixOf(options_.etcd, deployment)) {}

void Membership::Join() {
  const TimePoint deadline = Later(RealNow(), options_.timeout);
  etcd_.set_deadline(deadline);
  address_ = options_.address;
  FollowAddress();
  {
    const std::stop_callback stop(options_.stop_joining, [this] { etcd_.Interrupt(); });
    TryUntil(deadline);
  }
  if (etcd_.interrupted()) throw Error({Code::kCancelled, "joining the directory was stopped"});
  etcd_.set_deadline(kNever);
  const SignalsBlocked blocked;
  thread_ = std::thread([this] { Maintain(); });
}

void Membership::TryUntil(TimePoint deadline) {
  // A mistake of ours is final once every endpoint has had its say.
  for (size_t failures = 1; !joined_; ++failures) {
    try {
      RenewOrGrantLease();
      view_ = etcd_.List();
      Settle();
      joined_ = true;
    } catch (const Error& error) {
      if (etcd_.interrupted()) return;
      const bool went_round = failures % options_.etcd.endpoints.size() == 0;
      const Duration pause = went_round ? kRetryPause : 0s;
      if ((went_round && error.code() != Code::kUnavailable) ||
          Later(RealNow(), pause + kRetryPause / 10) >= deadline)
        throw;
      etcd_.Rest(pause);
    }
  }
}

// A process with no name has a lease too: renewing it is how it notices an outage.
void Membership::RenewOrGrantLease() {
  const TimePoint asked = RealNow();
  if (lease_ == 0 || !etcd_.RenewLease(lease_))
    lease_ = etcd_.GrantLease(std::chrono::ceil<std::chrono::seconds>(options_.lease));
  renew_at_ = Later(asked, options_.lease / 3);
}

void Membership::ShareAmongEndpoints(Duration time) {
  const int64_t endpoints = std::ssize(options_.etcd.endpoints);
  if (endpoints == 1) return etcd_.set_patience(Etcd::kUsualPatience);
  etcd_.set_patience(std::clamp<Duration>(time / endpoints, 1ms, Etcd::kUsualPatience));
}

bool Membership::FollowAddress() {
  if (options_.name.empty() || !options_.address.empty()) return false;
  const Result<std::string> address = [&] {
    const Loop::QuietLock lock(*loop_);
    return loop_->AddressForPeers("DirectoryOptions::address");
  }();
  if (address.ok()) return std::exchange(address_, *address) != *address;
  if (std::exchange(warned_of_address_, true)) return false;
  const Loop::Lock lock(*loop_);
  if (loop_->closed()) return false;
  loop_->core().reporter().Log(LogLevel::kError, "the directory cannot list '{}' anew: {}",
                               Printable(options_.name), address.status().message());
  return false;
}

void Membership::Maintain() {
  pthread_setname_np(pthread_self(), "fenceline-etcd");
  // Only this thread sets `fenced_`.
  for (size_t failures = 0; !etcd_.interrupted() && !fenced_ && !EngineIsClosed();) {
    const bool in_touch = failures == 0;
    // That much of the lease is left when its renewal is due.
    if (in_touch) ShareAmongEndpoints(options_.lease * 2 / 3);
    try {
      const bool renews = !in_touch || RealNow() >= renew_at_;
      if (renews) RenewOrGrantLease();
      // The watch could go on from its revision, but not if etcd was restored from a backup.
      if (!in_touch) view_ = etcd_.List();
      const bool is_due = FollowAddress() || renews;
      Duration wait = is_due ? 0s : Until(RealNow(), renew_at_);
      if (address_.empty() && !options_.name.empty()) wait = std::min(wait, kAddressPause);
      if (etcd_.Follow(view_, wait) || is_due) Settle();
      failures = 0;
    } catch (const Error& error) {
      if (etcd_.interrupted()) return;
      SetStatus({Code::kUnavailable, error.what()});
      if (++failures % options_.etcd.endpoints.size() != 0) continue;
      etcd_.Rest(kRetryPause + Duration(SystemRandom() % kRetryPause.count()));
    }
  }
}

uint64_t Membership::StoredEpoch() const {
  const Etcd::Entry entry = view_.Find(kEpochKey);
  const Result<uint64_t> epoch = entry.revision == 0 ? 0 : ParseCount(Trim(entry.value));
  if (epoch.ok() && *epoch < UINT64_MAX) return *epoch;
  throw Error(
      Failure(Code::kInvalidArgument,
              "the directory's key '{}' has '{}'; set it to a number above every epoch in use",
              kEpochKey, Printable(entry.value, 64)));
}

uint64_t Membership::OwnEpoch() const {
  const Loop::QuietLock lock(*loop_);
  return Number(loop_->core().epoch());
}

bool Membership::EngineIsClosed() const {
  const Loop::QuietLock lock(*loop_);
  return loop_->closed();
}

// After etcd has lost data, a process that we replaced may have the name again, with an older
// claim. With no holder, either our successor has come and gone, which raised the epoch, or ours
// was lost.
bool Membership::Replaced() const {
  const Etcd::Entry holder = view_.Find(holder_key_);
  if (!joined_ || holder.value.starts_with(word_)) return false;
  return holder.revision != 0 ? ClaimOf(holder) >= claim_ : StoredEpoch() > OwnEpoch();
}

void Membership::Settle() {
  while (!options_.name.empty()) {
    if (Replaced()) return Fence();
    const Etcd::Entry holder = view_.Find(holder_key_);
    if (holder.value.starts_with(word_)) {
      claim_ = ClaimOf(holder);
      const Etcd::Entry listed = view_.Find(address_key_);
      if (listed_under_ == lease_ && listed.revision != 0 && listed.value == address_) break;
    }
    if (TryToClaim()) listed_under_ = lease_;
    view_ = etcd_.List();
  }
  // After AdvanceEpoch() or a restore. Otherwise the next replacement would fence nobody.
  while (OwnEpoch() > std::max<uint64_t>(StoredEpoch(), 1)) {
    etcd_.Commit({{kEpochKey, view_.Find(kEpochKey).revision}},
                 {{kEpochKey, std::to_string(OwnEpoch())}});
    view_ = etcd_.List();
    if (!options_.name.empty() && Replaced()) return Fence();
  }
  Publish();
}

// It may be repeated after an answer was lost, for then the holder is us.
bool Membership::TryToClaim() {
  const Etcd::Entry holder = view_.Find(holder_key_);
  const bool ours = holder.value.starts_with(word_);
  const uint64_t epoch =
      std::max(StoredEpoch(), OwnEpoch()) + (holder.revision != 0 && !ours ? 1 : 0);
  std::vector<Etcd::Change> changes{{address_key_, address_, lease_}};
  if (!ours) changes.push_back({holder_key_, fmt::format("{}{}", word_, epoch)});
  if (epoch != StoredEpoch()) changes.push_back({kEpochKey, std::to_string(epoch)});
  return etcd_.Commit({{holder_key_, holder.revision}, {kEpochKey, view_.Find(kEpochKey).revision}},
                      changes);
}

void Membership::Publish() {
  std::map<std::string, Etcd::Entry> members;
  for (const auto& [key, entry] : view_.entries) {
    if (!key.starts_with(kAddresses)) continue;
    const std::string name = key.substr(kAddresses.size());
    members[name] = {entry.value, view_.Find(std::string(kHolders) + name).revision};
  }
  const Epoch epoch{StoredEpoch()};
  SetStatus({});
  const Loop::Lock lock(*loop_);
  members_.swap(members);
  if (loop_->closed()) return;
  loop_->Tick();
  if (epoch > loop_->core().epoch()) (void)loop_->core().AdvanceEpoch(epoch);
  TellSoon();
}

void Membership::Fence() {
  const Status status = Failure(
      Code::kRefused,
      "another process has taken the name '{}', and the deployment is in epoch {}; stop this one",
      Printable(options_.name), StoredEpoch());
  const Loop::Lock lock(*loop_);
  fenced_ = true;
  status_ = status;
  if (loop_->closed()) return;
  loop_->core().reporter().Log(LogLevel::kError, "fenced: {}", status.message());
  TellSoon();
}

void Membership::SetStatus(const Status& status) {
  const Loop::Lock lock(*loop_);
  if (std::exchange(status_, status).ok() == status.ok() || loop_->closed()) return;
  loop_->core().reporter().Log(status.ok() ? LogLevel::kInfo : LogLevel::kWarning, "{}",
                               status.ok() ? "etcd answers again" : status.message());
}

void Membership::TellSoon() {
  if (std::exchange(telling_, true)) return;
  Callback<void()> tell = [weak = weak_from_this()] {
    if (const std::shared_ptr<Membership> self = weak.lock()) self->RunCallbacks();
  };
  loop_->After({}, tell);
}

void Membership::RunCallbacks() {
  const std::scoped_lock gate(callbacks_);
  std::map<std::string, Etcd::Entry> members;
  std::optional<Status> fenced;
  {
    const Loop::QuietLock lock(*loop_);
    telling_ = false;
    members = members_;
    if (fenced_ && !std::exchange(told_fenced_, true)) fenced = status_;
  }
  const auto tell = [&](const auto& callback, const auto&... args) {
    try {
      if (!left_ && callback) callback(args...);
    } catch (...) {
      const Loop::Lock lock(*loop_);
      loop_->LogException(std::current_exception());
    }
  };
  if (fenced) tell(options_.on_fenced, *fenced);
  const std::map<std::string, Etcd::Entry> before = std::exchange(told_, members);
  for (const auto& [name, member] : before) {
    if (!members.contains(name)) tell(options_.on_change, name, std::nullopt);
  }
  for (const auto& [name, member] : members) {
    const auto old = before.find(name);
    if (old == before.end() || old->second.revision != member.revision ||
        old->second.value != member.value)
      tell(options_.on_change, name, member.value);
  }
}

void Membership::Leave() {
  {
    const std::scoped_lock gate(callbacks_);
    left_ = true;
  }
  etcd_.Interrupt();
  if (thread_.joinable()) thread_.join();
  const Etcd::Entry holder = view_.Find(holder_key_);
  if (!joined_ || fenced_ || !holder.value.starts_with(word_)) return;
  etcd_.Interrupt(false);
  etcd_.set_deadline(Later(RealNow(), kLongestLeaving));
  ShareAmongEndpoints(kLongestLeaving);
  // Each endpoint once, and the first again with a new token.
  for (size_t tries_left = options_.etcd.endpoints.size();; --tries_left) {
    try {
      etcd_.Commit({{holder_key_, holder.revision}}, {{holder_key_}, {address_key_}});
      return;
    } catch (const Error& error) {
      if (tries_left > 0) continue;
      return SetStatus(Failure(error.code(), "'{}' stays listed until its lease ends: {}",
                               Printable(options_.name), error.what()));
    }
  }
}

}  // namespace fenceline::internal
