#include "bindings/mooncake/native/peer.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "bindings/mooncake/native/errors.h"

namespace fenceline::mooncake {
namespace {

using namespace std::chrono_literals;

// A peer that unregisters waits 100 ms for us to hear of it, and then fences us unheard. Within
// half of that since it listed a region, either the region is there or its segment knows.
constexpr Duration kRecent = 50ms;
// A peer that is down is dialled every 250 ms, so one that has just come back is found in this.
constexpr Duration kRedial = 300ms;
constexpr Duration kLookAtPeer = 10ms;

[[noreturn]] void Restarted(const std::string& address) {
  throw Error({Code::kStale, address +
                                 " has restarted, and this call may carry addresses of its old "
                                 "process; get the new one's, and accept it with send_probe"});
}

}  // namespace

transfer::Segment& RemoteRegion::Open(transfer::Agent& agent, const std::string& address) {
  if (listed.is_freed) {
    Refuse(address + " has freed its region of " +
           BytesAt(listed.range.bytes(), listed.range.base) +
           " while it was registered; unregister memory before freeing it");
  }
  const std::scoped_lock lock(mutex_);
  if (!segment_) segment_ = agent.Open(address, listed.ticket).value();
  return *segment_;
}

Peer::Peer(Engine& engine, std::string address, Duration quarantine)
    : engine_(engine), address_(std::move(address)), quarantine_(quarantine) {}

Peer::Table Peer::Recent(Clock::time_point began) const {
  const std::scoped_lock lock(mutex_);
  return began - confirmed_at_ < kRecent && began > restart_accepted_at_ ? table_ : nullptr;
}

Peer::Table Peer::Fetch(Clock::time_point began, Clock::time_point deadline, OnRestart on_restart) {
  const std::unique_lock lock(asking_, deadline);
  if (!lock) {
    throw Error({Code::kTimeout, address_ + " has not listed its regions in time; check its log"});
  }
  if (asked_at_ <= began || (failure_ && (timed_out_ || on_restart == OnRestart::kAccept))) {
    asked_at_ = Clock::now();
    failure_ = nullptr;
    try {
      Adopt(Download(table_, deadline), on_restart);
    } catch (const Error& error) {
      timed_out_ = error.code() == Code::kTimeout;
      failure_ = std::current_exception();
      gone_since_ = gone_since_.value_or(Clock::now());
      Replace(nullptr);
    }
  }
  if (failure_) std::rethrow_exception(failure_);
  if (began <= restart_accepted_at_ && on_restart == OnRestart::kRefuse) Restarted(address_);
  return table_;
}

void Peer::Adopt(Table table, OnRestart on_restart) {
  if (process_ != 0 && process_ != table->stamp.process) {
    if (on_restart == OnRestart::kRefuse && !has_served_quarantine()) Restarted(address_);
    const Clock::time_point now = Clock::now();
    const std::scoped_lock lock(mutex_);
    restart_accepted_at_ = std::min(now, gone_since_.value_or(now) + quarantine_);
  }
  process_ = table->stamp.process;
  incarnation_ = engine_.peer(address_).incarnation;
  gone_since_.reset();
  Replace(std::move(table));
}

// The old table goes after the lock has, as closing its segments waits for the engine.
void Peer::Replace(Table table) {
  const std::scoped_lock lock(mutex_);
  table_.swap(table);
  confirmed_at_ = asked_at_;
}

// Regions that change between two pages do no harm. Each that is listed was there after the first
// question, and the first page's stamp makes the next fetch a whole one.
Peer::Table Peer::Download(const Table& old, Clock::time_point deadline) {
  Page page = Ask({.known = old ? old->stamp : Stamp(), .from = 0}, deadline);
  if (old && page.stamp == old->stamp) return old;
  const auto table = std::make_shared<RemoteTable>();
  table->stamp = page.stamp;
  for (;;) {
    for (const ListedRegion& listed : page.regions) {
      const size_t index = old ? FindRange(old->ranges, listed.range.base) : 0;
      const bool is_known = old && index < old->regions.size() && !listed.is_freed &&
                            old->regions[index]->listed.ticket == listed.ticket;
      table->has_freed = table->has_freed || listed.is_freed;
      table->ranges.push_back(listed.range);
      table->regions.push_back(is_known ? old->regions[index]
                                        : std::make_shared<RemoteRegion>(listed));
    }
    if (!page.has_more) return table;
    page = Ask({.known = {}, .from = table->ranges.back().end}, deadline);
    if (page.stamp.process != table->stamp.process) Restarted(address_);
  }
}

void Peer::Dial() {
  if (client_) return;
  client_ = rpc::Client::Connect(engine_, {.shards = {address_},
                                           .service = kListingService,
                                           .lanes = 1,
                                           .slots_per_lane = 1,
                                           .request_bytes = kQuestionBytes,
                                           .response_bytes = kPageBytes})
                .value();
}

// The engine does not fail fast, so that batches under way outlast a peer's silence. A question,
// which comes before any byte has moved, gives up on a peer that is down.
Page Peer::Ask(const Question& question, Clock::time_point deadline) {
  Dial();
  for (;;) {
    Clock::time_point hopeful_at = Clock::now();
    const Duration timeout = std::max<Duration>(deadline - hopeful_at, 1ms);
    rpc::Future future = client_->Submit({.request = question.Encode(), .timeout = timeout});
    while (future.wait_for(kLookAtPeer) != std::future_status::ready) {
      const PeerStatus peer = engine_.peer(address_);
      if (peer.state != PeerStatus::State::kDown) hopeful_at = Clock::now();
      if (Clock::now() - hopeful_at < kRedial) continue;
      client_.reset();
      throw Error({Code::kUnavailable, address_ + " is down: " + peer.detail});
    }
    const rpc::Answer answer = future.get();
    if (answer.status.ok()) return Page::Decode(answer.data, question.from);
    if (answer.status.code() != Code::kInterrupted || Clock::now() >= deadline) {
      throw Error(answer.status);
    }
  }
}

Status Peer::CheckListening() const {
  const PeerStatus peer = engine_.peer(address_);
  if (peer.state != PeerStatus::State::kDown || peer.vendor_code != ECONNREFUSED) return {};
  return {Code::kUnavailable, address_ + " has ended during the call: " + peer.detail};
}

bool Peer::has_served_quarantine() const {
  return gone_since_ && Clock::now() - *gone_since_ >= quarantine_;
}

void Peer::Tidy() {
  const std::unique_lock lock(asking_, std::try_to_lock);
  if (!lock) return;
  using State = PeerStatus::State;
  const PeerStatus peer = engine_.peer(address_);
  const bool answers = peer.state == State::kUp || peer.state == State::kBusy;
  if (answers && peer.incarnation == incarnation_) return gone_since_.reset();
  if (!gone_since_) {
    if (peer.state == State::kUnknown || peer.state == State::kConnecting) return;
    gone_since_ = Clock::now();
  }
  // A call that began before this must ask again.
  asked_at_ = {};
  Replace(nullptr);
  process_ != 0 && !has_served_quarantine() ? Dial() : client_.reset();
}

bool Peer::MayBeForgotten() {
  const std::unique_lock lock(asking_, std::try_to_lock);
  return lock && !client_ && (process_ == 0 || has_served_quarantine());
}

}  // namespace fenceline::mooncake
