#include "bindings/mooncake/native/node.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "bindings/mooncake/native/address.h"
#include "bindings/mooncake/native/errors.h"

namespace fenceline::mooncake {
namespace {

// Lengths are checked later, and must not overflow the deadline meanwhile.
constexpr uint64_t kMostBytesThatCount = uint64_t{1} << 50;

rpc::Server ServeListing(Engine& engine, Regions& regions) {
  const auto answer = [&regions](rpc::Request request) {
    // If the lane has ended, the peer asks again.
    static_cast<void>(request.Reply(regions.Answer(Question::Decode(request.data())).Encode()));
  };
  return rpc::Server::Start(engine,
                            {.service = kListingService,
                             .max_request_bytes = kQuestionBytes,
                             .max_response_bytes = kPageBytes},
                            answer)
      .value();
}

// Our own tcp and shm place a write with the peer's processor.
bool HasNic(const std::string& device) {
  const std::string first = device.substr(0, device.find_first_of(":,"));
  return first != "tcp" && first != "shm";
}

void RefuseStrays(Ranges ranges, std::span<const uint64_t> addresses,
                  std::span<const uint64_t> lengths, const std::string& where) {
  if (const std::optional<size_t> block = FindStray(ranges, addresses, lengths)) {
    Refuse("block " + std::to_string(*block) + " has " +
           BytesAt(lengths[*block], addresses[*block]) + ", which are not all registered " + where +
           "; register them first, or correct the address. Nothing has moved");
  }
}

}  // namespace

// Callers cannot take back-pressure. Their threads and BatchIds bound the batches instead.
Node::Node(Engine engine, std::string_view local_hostname, const Settings& settings)
    : timeout_(settings.transfer_timeout),
      on_nic_(HasNic(engine.device())),
      engine_(std::move(engine)),
      agent_(transfer::Agent::Start(engine_, {.max_batches = SIZE_MAX}).value()),
      regions_(engine_, agent_),
      peers_(engine_, settings.restart_quarantine),
      server_(ServeListing(engine_, regions_)),
      port_(ListenAs(engine_, local_hostname, settings)),
      driver_(engine_) {}

Node::Call Node::Begin(std::string_view target, const Request& request) {
  const size_t count = request.lengths.size();
  if (request.local.size() != count || request.remote.size() != count) {
    Refuse("there are " + std::to_string(request.local.size()) + " buffers, " +
           std::to_string(request.remote.size()) + " peer addresses and " + std::to_string(count) +
           " lengths; give as many of each");
  }
  uint64_t bytes = 0;
  for (const uint64_t length : request.lengths) bytes += length;
  const bool is_empty = std::ranges::all_of(request.lengths, std::logical_not());
  const Clock::time_point now = Clock::now();
  return {
      .request = request,
      .began = now,
      .deadline = now + timeout_ + std::chrono::nanoseconds(std::min(bytes, kMostBytesThatCount)),
      .peer = is_empty ? nullptr : peers_.Find(target)};
}

std::optional<Plan> Node::PlanFromRecent(const Call& call) {
  Peer::Table remote = call.peer->Recent(call.began);
  // A freed region may have been registered anew, of which no segment would tell us.
  if (!remote || remote->has_freed) return std::nullopt;
  return Plan::Make(agent_, call.request, regions_.table(), *call.peer, std::move(remote), on_nic_);
}

// Our own side comes first, as that needs no peer.
Plan Node::PlanAfresh(const Call& call) {
  const Request& request = call.request;
  const std::shared_ptr<const LocalTable> local = regions_.table();
  RefuseStrays(local->ranges, request.local, request.lengths, "in this process");
  driver_.Resume();
  const Peer::Table remote = call.peer->Fetch(call.began, call.deadline, Peer::OnRestart::kRefuse);
  std::optional<Plan> plan = Plan::Make(agent_, request, local, *call.peer, remote, on_nic_);
  if (!plan) {
    RefuseStrays(remote->ranges, request.remote, request.lengths, "at " + call.peer->address());
  }
  return std::move(plan.value());
}

Status Node::Run(const Plan& plan, const Call& call, const Driver::Turn& turn) {
  const std::shared_ptr<Flight> flight = Flight::Start(agent_, plan, call.peer, call.deadline);
  const auto is_finished = [&] { return flight->is_finished(); };
  while (turn.drives() && !is_finished()) {
    if (!engine_.RunUntil(is_finished, Flight::kLookInterval)) flight->LookAtPeer();
  }
  return flight->Wait();
}

// A call is never tried again: what is at its addresses by then is not what it was meant for.
void Node::Transfer(std::string_view target, const Request& request) {
  const Call call = Begin(target, request);
  if (!call.peer) return;
  std::optional<Status> status;
  if (const std::optional<Plan> plan = PlanFromRecent(call)) {
    const Driver::Turn turn(driver_);
    if (plan->IsBound()) status = Run(*plan, call, turn);
  }
  if (!status) {
    const Plan plan = PlanAfresh(call);
    status = Run(plan, call, Driver::Turn(driver_));
  }
  if (!status->ok()) throw Error(*status);
}

uint64_t Node::Submit(std::string_view target, const Request& request) {
  const Call call = Begin(target, request);
  batch_ids_.MakeRoom();
  if (!call.peer) return batch_ids_.Add(std::make_shared<Flight>(agent_));
  driver_.Resume();
  std::optional<Plan> plan = PlanFromRecent(call);
  if (plan && !plan->IsBound()) plan.reset();
  if (!plan) plan = PlanAfresh(call);
  return batch_ids_.Add(Flight::Start(agent_, *plan, call.peer, call.deadline));
}

Peer::Table Node::Probe(std::string_view target) {
  const Clock::time_point now = Clock::now();
  driver_.Resume();
  return peers_.Find(target)->Fetch(now, now + timeout_, Peer::OnRestart::kAccept);
}

}  // namespace fenceline::mooncake
