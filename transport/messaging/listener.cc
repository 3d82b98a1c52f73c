#include <algorithm>

#include "transport/messaging/connection.h"

namespace fenceline::internal {
namespace {

constexpr std::string_view kListenerGone = "the listener has closed";

std::shared_ptr<TaskGroup>& OrNew(std::shared_ptr<TaskGroup>& group) {
  if (group == nullptr) group = std::make_shared<TaskGroup>();
  return group;
}

}  // namespace

MessageListener::MessageListener(std::shared_ptr<Loop> loop, messaging::Options options,
                                 std::shared_ptr<BufferPool> shared,
                                 std::shared_ptr<TaskGroup> group)
    : Task(*OrNew(group)),
      loop_(std::move(loop)),
      options_(std::move(options)),
      shared_buffers_(std::move(shared)),
      shares_tasks_(group.use_count() > 1),
      tasks_(std::move(group)) {}

Status MessageListener::Start(OnRequest& on_request) {
  if (Status status = loop_->core().AddService(options_.service, *this); !status.ok())
    return status;
  serving_ = true;
  on_request_ = std::move(on_request);
  loop_->tenants().PushBack(*this);
  return {};
}

std::shared_ptr<LaneUser> MessageListener::NewLaneUser() {
  return std::make_shared<MessageSession>(shared_from_this());
}

bool MessageListener::OnHello(MessageSession& session, const MessageHello& hello) {
  if (const auto found = connections_.find(hello.connection); found != connections_.end()) {
    return std::shared_ptr(found->second)->OnHello(session, hello);
  }
  const auto ended =
      std::ranges::find(ended_, hello.connection, [](const auto& entry) { return entry.first; });
  if (ended != ended_.end()) {
    session.Close(ended->second);
    return true;
  }
  if (!Tenant::linked()) {
    session.Close(Encode(Farewell::kRefused, uint64_t{0}, kListenerGone));
    return true;
  }
  const auto connection = std::make_shared<MessageConnection>(
      loop_, options_, shared_buffers_, shares_tasks_ ? tasks_ : std::make_shared<TaskGroup>());
  connections_[hello.connection] = connection;
  connection->Await(shared_from_this(), hello);
  messaging::Request& request = requests_.emplace_back();
  request.connection_ = connection;
  request.peer_ = session.peer();
  request.greeting_ = hello.greeting;
  loop_->core().tasks().Push(*this);
  return connection->OnHello(session, hello);
}

void MessageListener::Run(Loop& loop) {
  const std::shared_ptr<MessageListener> self = shared_from_this();
  while (!requests_.empty()) {
    messaging::Request next = std::move(requests_.front());
    requests_.pop_front();
    OnRequest held = Tenant::linked() ? on_request_ : nullptr;
    loop.CallUser(*tasks_, [&] {
      messaging::Request request = std::move(next);
      const OnRequest on_request = std::move(held);
      on_request != nullptr ? (*on_request)(std::move(request)) : request.Refuse(kListenerGone);
    });
  }
}

void MessageListener::Forget(uint64_t connection, const std::string& last_word) {
  constexpr size_t kRemembered = 1024;
  if (!last_word.empty()) ended_.emplace_back(connection, last_word);
  if (ended_.size() > kRemembered) ended_.pop_front();
  connections_.erase(connection);
  MaybeStopServing();
}

// Its connections still need new lanes.
void MessageListener::MaybeStopServing() {
  if (Tenant::linked() || !connections_.empty() || !std::exchange(serving_, false)) return;
  loop_->core().RemoveService(options_.service);
}

// Connections that only linger do not hold the name. They keep the lanes that they have.
bool MessageListener::GiveWay() {
  const auto lingers = [](const auto& entry) { return entry.second->lingers(); };
  serving_ = Tenant::linked() || !std::ranges::all_of(connections_, lingers);
  return !serving_;
}

void MessageListener::Shutdown() {
  if (Tenant::linked()) loop_->tenants().Remove(*this);
  shared_buffers_ = nullptr;
  MaybeStopServing();
}

void MessageListener::End() {
  Shutdown();
  loop_->Finish(*tasks_, kNever, [] { return true; });
  OnRequest on_request = std::move(on_request_);
  const Loop::Unlock unlock(*loop_);
  on_request = nullptr;
}

}  // namespace fenceline::internal
