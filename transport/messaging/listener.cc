#include "transport/messaging/listener.h"

#include <algorithm>

namespace fenceline::internal {
namespace {

constexpr std::string_view kListenerGone = "the listener has closed";

}  // namespace

MessageListener::MessageListener(Core& core, Consumer* consumer, ConnectionOptions options)
    : Machine(core, consumer), Output(consumer, *this), options_(std::move(options)) {}

Status MessageListener::Start() { return core().AddService(options_.service, *this); }

bool MessageListener::OnHello(MessageSession& session, const MessageHello& hello) {
  if (const auto found = connections_.find(hello.connection); found != connections_.end()) {
    return found->second->OnHello(session, hello);
  }
  const auto ended =
      std::ranges::find(ended_, hello.connection, [](const auto& entry) { return entry.first; });
  if (ended != ended_.end() || closed()) {
    session.Close(ended != ended_.end() ? ended->second
                                        : Encode(CloseKind::kRefused, uint64_t{0}, kListenerGone));
    return true;
  }
  MessageConnection& connection = NewConnection(options_);
  connections_[hello.connection] = requests_.emplace_back(connection);
  connection.Await(*this, session.lane().peer_name(), hello);
  Emit();
  return connection.OnHello(session, hello);
}

Shared<MessageConnection> MessageListener::NextRequest() {
  if (requests_.empty()) return nullptr;
  Shared<MessageConnection> next = std::move(requests_.front());
  requests_.pop_front();
  return next;
}

void MessageListener::Forget(uint64_t connection, const std::string& close_reason) {
  constexpr size_t kRemembered = 1024;
  if (!close_reason.empty()) ended_.emplace_back(connection, close_reason);
  if (ended_.size() > kRemembered) ended_.pop_front();
  connections_.erase(connection);
  MaybeStopServing();
}

// Its connections still need new lanes.
void MessageListener::MaybeStopServing() {
  if (closed() && connections_.empty()) core().RemoveService(options_.service, *this);
}

// Connections that only linger do not hold the name. They keep the lanes that they have.
bool MessageListener::GiveWay(Service& /*successor*/) {
  const auto lingers = [](const auto& entry) { return entry.second->lingering(); };
  return closed() && std::ranges::all_of(connections_, lingers);
}

void MessageListener::OnShutdown() {
  while (const Shared<MessageConnection> request = NextRequest()) request->Refuse(kListenerGone);
  options_.shared_pool = nullptr;
  MaybeStopServing();
}

}  // namespace fenceline::internal
