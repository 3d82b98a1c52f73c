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
constexpr Duration kLongestListing = 30s;
// How soon a member that listens nowhere notices that it does.
constexpr Duration kAddressPause = 100ms;
// Up to so many names, an epoch for each costs little, and nobody waits to share one.
constexpr int64_t kFewNames = 8;
// How long a reservation waits for a second one, and then at most for the rest of the job.
constexpr Duration kWaitAlone = 50ms;
constexpr Duration kWaitForEachName = 5ms;
constexpr Duration kLongestWait = 1s;
// After this, and up to half as much again, a reservation counts as abandoned.
constexpr Duration kAbandonedAfter = 2 * kLongestWait;
constexpr const char* kEpochKey = "epoch";
constexpr std::string_view kHolders = "holder/";
constexpr std::string_view kAddresses = "address/";
// Enough for a process that joins to tell whether there are reservations.
constexpr Etcd::Part kNewestHolders{.key = kHolders, .is_folder = true, .newest = 3};

TimePoint RealNow() { return std::chrono::steady_clock::now(); }

Duration RandomUpTo(Duration most) { return Duration(SystemRandom() % (most.count() + 1)); }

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

// The epoch that a holder needs. One that was put there by hand needs none.
uint64_t EpochOf(const Etcd::Entry& holder) {
  const uint64_t claim = ClaimOf(holder);
  return claim < UINT64_MAX - 1 ? claim : 0;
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
      etcd_.set_patience(Etcd::kUsualPatience);
      RenewOrGrantLease();
      view_ = {};
      if (options_.name.empty()) List();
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

void Membership::RestAndRenew(Duration time) {
  const TimePoint end = Later(RealNow(), time);
  do {
    etcd_.Rest(Until(RealNow(), std::min(end, renew_at_)));
    if (RealNow() >= renew_at_) RenewOrGrantLease();
  } while (RealNow() < end && !etcd_.interrupted());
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
      if (!in_touch) List();
      const bool is_due = FollowAddress() || renews || RealNow() >= owed_at_;
      Duration wait = is_due ? 0s : Until(RealNow(), std::min(renew_at_, owed_at_));
      if (address_.empty() && !options_.name.empty()) wait = std::min(wait, kAddressPause);
      if (etcd_.Follow(view_, wait) || is_due) Settle();
      failures = 0;
    } catch (const Error& error) {
      if (etcd_.interrupted()) return;
      SetStatus({Code::kUnavailable, error.what()});
      if (++failures % options_.etcd.endpoints.size() != 0) continue;
      etcd_.Rest(kRetryPause + RandomUpTo(kRetryPause));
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

bool Membership::HoldsName() const { return view_.Find(holder_key_).value.starts_with(word_); }

bool Membership::IsListed() const {
  const Etcd::Entry listed = view_.Find(address_key_);
  return HoldsName() && EpochOf(view_.Find(holder_key_)) <= StoredEpoch() &&
         listed_under_ == lease_ && listed.revision != 0 && listed.value == address_;
}

void Membership::Settle() {
  const bool named = !options_.name.empty();
  for (;; List()) {
    if (named && Replaced()) {
      if (OwnEpoch() < std::max(StoredEpoch(), EpochOf(view_.Find(holder_key_)))) return Fence();
      // Our successor did not know that our epoch had risen, and would share it, now or later.
      etcd_.Commit({{kEpochKey, view_.Find(kEpochKey).revision}},
                   {{kEpochKey, std::to_string(OwnEpoch() + 1)}});
      continue;
    }
    if (named && HoldsName()) claim_ = ClaimOf(view_.Find(holder_key_));
    if (named && !IsListed()) {
      Claim();
      continue;
    }
    const uint64_t due = EpochDue();
    if (due <= std::max<uint64_t>(StoredEpoch(), 1)) return Publish();
    // If our name has been reserved meanwhile, our epoch must not become our successor's.
    etcd_.Commit({{kEpochKey, view_.Find(kEpochKey).revision},
                  {holder_key_, view_.Find(holder_key_).revision}},
                 {{kEpochKey, std::to_string(due)}});
  }
}

// Ours is above the stored one after AdvanceEpoch() or a restore, and the next replacement would
// then fence nobody. And whoever reserved a name may have died, with the old holder still accepted.
uint64_t Membership::EpochDue() {
  const uint64_t stored = std::max<uint64_t>(StoredEpoch(), 1);
  if (owed_ <= stored) {
    owed_ = ReservedByOthers();
    owed_at_ = kNever;
    if (owed_ > stored)
      owed_at_ = Later(RealNow(), kAbandonedAfter + RandomUpTo(kAbandonedAfter / 2));
  }
  return std::max(OwnEpoch(), RealNow() >= owed_at_ ? owed_ : 0);
}

uint64_t Membership::ReservedByOthers() const {
  uint64_t highest = 0;
  for (const auto& [key, entry] : view_.entries) {
    if (key.starts_with(kHolders) && key != holder_key_)
      highest = std::max(highest, EpochOf(entry));
  }
  return highest > StoredEpoch() ? highest : 0;
}

void Membership::List() {
  if (joined_) {
    view_ = etcd_.List();
    return;
  }
  // When a whole job joins, these lists are most of etcd's work. So they leave out the other
  // holders, and are waited for: to ask again would only add to it.
  const Duration share = Until(RealNow(), etcd_.deadline()) / std::ssize(options_.etcd.endpoints);
  etcd_.set_patience(std::clamp(share, Etcd::kUsualPatience, kLongestListing));
  const Etcd::Part addresses{.key = kAddresses, .is_folder = true};
  view_ = etcd_.ListSome({{kEpochKey}, {holder_key_}, addresses, kNewestHolders}).view;
}

int64_t Membership::Glance() {
  Etcd::Sample sample =
      etcd_.ListSome({{kEpochKey}, {holder_key_}, {address_key_}, kNewestHolders});
  view_ = std::move(sample.view);
  return sample.in_last_part;
}

void Membership::Claim() {
  for (;; RestAndRenew(0s)) {
    const int64_t names = Glance();
    if (Replaced() || IsListed()) return;
    const bool takes_over = view_.Find(holder_key_).revision != 0 && !HoldsName();
    // A member that is at work cannot wait, for its rival may be in its epoch. And nobody reserves
    // twice, or two rivals could take the name from each other for ever.
    if (takes_over && names > kFewNames && !joined_ && reserved_ == 0) {
      if (TryToReserve()) AwaitOtherReservations(names);
    } else if (TryToClaim()) {
      listed_under_ = lease_;
      return;
    }
  }
}

// Each holder's is above the last one's, even if that was only reserved: Replaced() goes by it.
uint64_t Membership::EpochToClaim() const {
  const Etcd::Entry holder = view_.Find(holder_key_);
  return std::max({StoredEpoch(), OwnEpoch(), EpochOf(holder), reserved_}) +
         (holder.revision != 0 && !HoldsName() ? 1 : 0);
}

// The old address goes, or it would pass for ours.
bool Membership::TryToReserve() {
  const uint64_t epoch = EpochToClaim();
  const bool done =
      etcd_.Commit({{holder_key_, view_.Find(holder_key_).revision},
                    {kEpochKey, view_.Find(kEpochKey).revision}},
                   {{holder_key_, fmt::format("{}{}", word_, epoch)}, {address_key_}});
  if (done) reserved_ = epoch;
  return done;
}

// With no watch, which would send every claim to every claimant.
void Membership::AwaitOtherReservations(int64_t names) {
  const Duration longest =
      std::min({kLongestWait, kWaitForEachName * names, Until(RealNow(), etcd_.deadline()) / 4});
  if (ReservedByOthers() == 0) {
    RestAndRenew(std::min(kWaitAlone, longest));
    Glance();
    if (ReservedByOthers() == 0 || StoredEpoch() >= reserved_) return;
  }
  RestAndRenew(longest / 2 + RandomUpTo(longest / 2));
}

// Takes the name, raises the epoch and lists our address, as far as each is still to do. So it may
// be repeated after an answer was lost.
bool Membership::TryToClaim() {
  const uint64_t epoch = EpochToClaim();
  std::map<std::string, int64_t> unchanged{{holder_key_, view_.Find(holder_key_).revision}};
  std::vector<Etcd::Change> changes{{address_key_, address_, lease_}};
  if (!HoldsName()) changes.push_back({holder_key_, fmt::format("{}{}", word_, epoch)});
  if (epoch != StoredEpoch()) changes.push_back({kEpochKey, std::to_string(epoch)});
  if (changes.size() > 1) unchanged[kEpochKey] = view_.Find(kEpochKey).revision;
  return etcd_.Commit(unchanged, changes);
}

void Membership::Publish() {
  std::map<std::string, Etcd::Entry> members;
  for (const auto& [key, entry] : view_.entries) {
    if (key.starts_with(kAddresses)) members[key.substr(kAddresses.size())] = entry;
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
      "another process has taken the name '{}', and the deployment goes on in epoch {}; stop "
      "this one",
      Printable(options_.name), std::max(StoredEpoch(), EpochOf(view_.Find(holder_key_))));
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
    // A successor may have the same address, but never the same lease.
    if (old == before.end() || old->second.lease != member.lease ||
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
