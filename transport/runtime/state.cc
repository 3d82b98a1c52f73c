#include <fenceline/state.h>

#include <nlohmann/json.hpp>

#include "transport/runtime/entry.h"

namespace fenceline {
namespace {

using Json = nlohmann::json;

double InSeconds(Duration time) { return std::chrono::duration<double>(time).count(); }

Json JsonOf(const EngineState::Peer& peer) {
  return {{"address", peer.address},
          {"is_dialled", peer.is_dialled},
          {"state", ToString(peer.status.state)},
          {"incarnation", std::to_string(peer.status.incarnation)},
          {"detail", peer.status.detail},
          {"silent_for", InSeconds(peer.silent_for)}};
}

Json JsonOf(const EngineState::Lane& lane) {
  return {{"id", lane.id},
          {"generation", lane.generation},
          {"peer", lane.peer},
          {"service", lane.service},
          {"rail", lane.rail},
          {"state", lane.state},
          {"detail", lane.detail},
          {"age", InSeconds(lane.age)},
          {"in_quarantine", InSeconds(lane.in_quarantine)},
          {"operations_in_flight", lane.operations_in_flight},
          {"operations_queued", lane.operations_queued},
          {"granted_bytes", lane.granted_bytes},
          {"sent_bytes", lane.sent_bytes},
          {"received_bytes", lane.received_bytes}};
}

Json JsonOf(const EngineState::Lease& lease) {
  return {{"kind", lease.kind},
          {"state", lease.state},
          {"age", InSeconds(lease.age)},
          {"address", lease.address},
          {"lanes", lease.lanes}};
}

Json JsonOf(const EngineState::Operation& operation) {
  return {{"kind", operation.kind},
          {"peer", operation.peer},
          {"age", InSeconds(operation.age)},
          {"waiting_for", operation.waiting_for}};
}

template <typename Element>
Json JsonOf(const std::vector<Element>& elements) {
  Json list = Json::array();
  for (const Element& element : elements) list.push_back(JsonOf(element));
  return list;
}

}  // namespace

EngineState EngineState::Of(const Engine& engine) {
  return internal::Enter<internal::Entering::kQuiet>(
      internal::Access::loop(engine).get(), [](internal::Loop& loop) {
        EngineState state = loop.core().Describe(loop.host().Now());
        state.device = loop.device_name();
        return state;
      });
}

std::string ToJson(const EngineState& state) {
  const Json json{{"device", state.device},
                  {"epoch", state.epoch},
                  {"incarnation", std::to_string(state.incarnation)},
                  {"peers", JsonOf(state.peers)},
                  {"lanes", JsonOf(state.lanes)},
                  {"leases", JsonOf(state.leases)},
                  {"oldest", state.oldest ? JsonOf(*state.oldest) : Json()}};
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace fenceline
