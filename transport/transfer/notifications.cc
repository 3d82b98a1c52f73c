#include "transport/transfer/notifications.h"

#include <algorithm>

#include "transport/transfer/agent.h"

namespace fenceline::internal {
namespace {

constexpr size_t kRememberedSenders = 16384;

}  // namespace

void Delivery::Settle(Seen seen) {
  if (answer) return;
  answer = seen;
  name = payload = {};
  for (InboundSession* session : agent->target().notifications().SessionsOf(sender)) {
    session->SendAnswers();
  }
}

Notifications::Notifications(TransferAgent& agent) : Task(agent.tasks()), agent_(agent) {}

void Notifications::OnSessionOpened(uint64_t sender, InboundSession& session) {
  Sender& record = senders_[sender];
  if (record.sessions.empty()) departed_.erase(record.departure);
  record.sessions.push_back(&session);
}

void Notifications::OnSessionFenced(uint64_t sender, InboundSession& session) {
  Sender& record = senders_[sender];
  std::erase(record.sessions, &session);
  if (!record.sessions.empty()) return;
  departed_[record.departure = ++departures_] = sender;
  if (departed_.size() > kRememberedSenders) {
    senders_.erase(departed_.extract(departed_.begin()).mapped());
  }
}

std::span<InboundSession* const> Notifications::SessionsOf(uint64_t sender) const {
  const auto found = senders_.find(sender);
  return found != senders_.end() ? found->second.sessions : std::span<InboundSession* const>();
}

std::shared_ptr<Delivery> Notifications::Receive(const Arrival& arrival, const Exposed& exposed) {
  Sender& sender = senders_[arrival.sender];
  sender.floor = std::max(sender.floor, arrival.floor);
  sender.known.erase(sender.known.begin(), sender.known.lower_bound(sender.floor));
  if (const auto found = sender.known.find(arrival.serial); found != sender.known.end()) {
    ++agent_.core().counters().transfer_notifications_repeated;
    return found->second;
  }
  auto delivery = std::make_shared<Delivery>();
  // Below the floor it may be a repeat that we have forgotten, and nobody waits for its answer.
  if (exposed.ending() || arrival.serial < sender.floor) {
    delivery->answer = Seen::kTooLate;
    return delivery;
  }
  delivery->agent = &agent_;
  delivery->sender = arrival.sender;
  delivery->exposure = exposed.terms().id;
  delivery->name = exposed.terms().name;
  delivery->payload = arrival.payload;
  waiting_.push_back(sender.known[arrival.serial] = delivery);
  agent_.core().tasks().Push(*this);
  return delivery;
}

void Notifications::Drop(uint64_t exposure) {
  for (const std::shared_ptr<Delivery>& delivery : waiting_) {
    if (delivery->exposure == exposure) delivery->Settle(Seen::kTooLate);
  }
}

// All that are due, so that none comes after the word that its pages are safe. The answer follows
// the callback, because the initiator may then write to the same bytes again.
void Notifications::Run(Loop& loop) {
  const std::shared_ptr<TransferAgent> agent = agent_.shared_from_this();
  for (size_t due = waiting_.size(); due > 0 && !waiting_.empty(); --due) {
    const std::shared_ptr<Delivery> next = std::move(waiting_.front());
    waiting_.pop_front();
    if (next->answer) continue;
    const std::string name = std::move(next->name);
    const std::string payload = std::move(next->payload);
    auto callback = agent->on_notification();
    bool returned = callback == nullptr;
    if (callback != nullptr) {
      loop.CallUser(agent->tasks(), [&] {
        (*std::exchange(callback, {}))(
            {.exposure = name, .payload = payload, .delivery = next.get()});
        returned = true;
      });
    }
    if (!next->deferred) next->Settle(returned ? Seen::kYes : Seen::kNotHandled);
  }
}

}  // namespace fenceline::internal
