#include "bindings/c/boundary.h"

using namespace fenceline;
using namespace fenceline::internal::c;

static_assert(FL_LANE_REBUILT == static_cast<int>(Event::Kind::kLaneRebuilt));
static_assert(FL_STATE_REFUSED == static_cast<int>(PeerStatus::State::kRefused));

const char* fl_version() { return FENCELINE_VERSION; }

void fl_free(void* allocated) { std::free(allocated); }

fl_code fl_engine_open(const char* device, const fl_engine_options* options, fl_engine** engine,
                       fl_error* error) {
  return Guarded(error, [&] {
    *Given(engine, "the place for the handle") = nullptr;
    const fl_engine_options given = ReadOptions(options);
    EngineOptions chosen{
        .secret = std::string(BytesAt(given.secret, given.secret_bytes, "secret").text()),
        .allow_unauthenticated = given.allow_unauthenticated};
    Override(chosen.deployment, given.deployment);
    Override(chosen.epoch, given.epoch);
    Override(chosen.peer_timeout, given.peer_timeout_ns);
    Override(chosen.linger, given.linger_ns);
    Override(chosen.max_peer_metrics, given.max_peer_metrics);
    chosen.fail_fast = given.fail_fast;
    if (given.faults != nullptr) chosen.faults = given.faults;
    const auto level = Chosen<LogLevel>(given.log_level, 0, FL_LOG_DEBUG, "fl_log_level");
    if (level != LogLevel::kOff) chosen.log_level = level;
    if (given.on_log != nullptr) {
      chosen.on_log = [given](LogLevel of_line, std::string_view line) {
        given.on_log(given.context, static_cast<fl_log_level>(of_line), std::string(line).c_str());
      };
    }
    if (given.on_event != nullptr) {
      chosen.on_event = [given](const Event& event) {
        const fl_event converted{static_cast<fl_event_kind>(event.kind), event.peer.c_str(),
                                 event.incarnation, event.generation, event.detail.c_str()};
        given.on_event(given.context, &converted);
      };
    }
    auto opened = std::make_unique<fl_engine>();
    opened->object = Open(device != nullptr ? device : "", std::move(chosen)).value();
    if (!given.own_loop) opened->runner.emplace(opened->object);
    *engine = opened.release();
  });
}

void fl_engine_destroy(fl_engine* engine) { delete engine; }

fl_code fl_engine_listen(fl_engine* engine, const char* address, const char** bound,
                         fl_error* error) {
  return Guarded(error, [&] {
    std::string text = Given(engine, "engine")->object.Listen(Given(address, "address")).value();
    const std::scoped_lock lock(engine->mutex);
    if (bound != nullptr) *bound = engine->addresses.emplace_back(std::move(text)).c_str();
  });
}

fl_code fl_engine_peer(fl_engine* engine, const char* address, fl_peer_status* status,
                       fl_error* error) {
  return Guarded(error, [&] {
    const PeerStatus peer = Given(engine, "engine")->object.peer(Given(address, "address"));
    Given(status, "status")->state = static_cast<fl_peer_state>(peer.state);
    status->incarnation = peer.incarnation;
    status->detail[peer.detail.copy(status->detail, sizeof status->detail - 1)] = '\0';
  });
}

fl_code fl_engine_advance_epoch(fl_engine* engine, uint64_t epoch, fl_error* error) {
  return Guarded(error, [&] { return Given(engine, "engine")->object.AdvanceEpoch(epoch); });
}

size_t fl_engine_poll(fl_engine* engine) {
  return Or<size_t>(0, [&] { return Given(engine, "engine")->object.Poll(); });
}

int64_t fl_engine_arm(fl_engine* engine) {
  return Or<int64_t>(0, [&] { return Given(engine, "engine")->object.Arm().count(); });
}

fl_code fl_engine_descriptor(fl_engine* engine, int* descriptor, fl_error* error) {
  return Guarded(error, [&] {
    *Given(descriptor, "descriptor") = Given(engine, "engine")->object.descriptor().value();
  });
}

fl_code fl_engine_metrics(fl_engine* engine, char** text, fl_error* error) {
  return Guarded(error, [&] {
    *Given(text, "text") = nullptr;
    *text = static_cast<char*>(
        Copied(ToPrometheus(Metrics::Of(Given(engine, "engine")->object)).value()));
  });
}

fl_code fl_engine_state(fl_engine* engine, char** json, fl_error* error) {
  return Guarded(error, [&] {
    *Given(json, "json") = nullptr;
    *json = static_cast<char*>(Copied(ToJson(EngineState::Of(Given(engine, "engine")->object))));
  });
}

fl_code fl_memory_register(fl_engine* engine, void* data, size_t bytes,
                           const fl_memory_options* options, fl_memory** memory, fl_error* error) {
  const fl_region only{.data = data, .bytes = bytes, .options = options};
  return fl_memory_register_regions(engine, &only, 1, memory, error);
}

fl_code fl_memory_register_regions(fl_engine* engine, const fl_region* regions, size_t count,
                                   fl_memory** memory, fl_error* error) {
  return Create(memory, error, [&] {
    std::vector<MemoryRegion> converted;
    for (const fl_region& region : Listed(regions, count, "regions")) {
      const fl_memory_options given = ReadOptions(region.options);
      converted.push_back({.data = region.data,
                           .bytes = region.bytes,
                           .options = {.read_only = given.read_only,
                                       .gpu = given.has_gpu ? given.gpu : -1,
                                       .dmabuf = given.has_dmabuf ? given.dmabuf : -1,
                                       .dmabuf_offset = given.dmabuf_offset}});
    }
    return Given(engine, "engine")->object.Register(converted);
  });
}

int fl_memory_gpu(const fl_memory* memory, size_t region) {
  return memory != nullptr ? memory->object.gpu(region) : -1;
}

void fl_memory_destroy(fl_memory* memory) { delete memory; }
