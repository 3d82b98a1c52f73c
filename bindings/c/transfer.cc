#include "bindings/c/boundary.h"

using namespace fenceline;
using namespace fenceline::internal::c;

struct fl_transfer_agent {
  transfer::Agent object;
};

struct fl_exposure {
  transfer::Exposure object;
};

struct fl_segment {
  transfer::Segment object;
};

namespace {

static_assert(FL_FATE_UNKNOWN == static_cast<int>(transfer::Fate::kUnknown) &&
              sizeof(transfer::Fate) == 1);
static_assert(sizeof(fl_block) == sizeof(transfer::Block) &&
              offsetof(fl_block, remote) == offsetof(transfer::Block, remote) &&
              offsetof(fl_block, bytes) == offsetof(transfer::Block, bytes));

std::span<const transfer::Block> BlocksAt(const fl_block* blocks, size_t count) {
  return Listed(reinterpret_cast<const transfer::Block*>(blocks), count, "the batch's blocks");
}

// The result refers to `pairs`.
transfer::Batch BatchOf(const fl_batch& given, std::vector<transfer::RegionPair>& pairs) {
  transfer::Batch batch{.op = OpOf(given.op),
                        .memory = ObjectOf(given.memory),
                        .segment = ObjectOf(given.segment),
                        .blocks = BlocksAt(given.blocks, given.block_count),
                        .more = given.more};
  // Its `regions` would be overlooked, and no program that is older than they are has such memory.
  if (given.size == 0 && batch.memory != nullptr && batch.memory->regions() > 1)
    Reject("batch: size is not set; set it to sizeof");
  for (const fl_region_pair& pair : Listed(given.regions, given.region_count, "regions")) {
    pairs.push_back({.local = pair.local, .remote = pair.remote});
    if (pair.blocks != nullptr || pair.block_count > 0)
      pairs.back().blocks = BlocksAt(pair.blocks, pair.block_count);
  }
  if (given.regions != nullptr) batch.regions = pairs;
  Override(batch.timeout, given.timeout_ns);
  if (given.notify != nullptr || given.notify_bytes > 0)
    batch.notify = BytesAt(given.notify, given.notify_bytes, "notify");
  return batch;
}

// What is refused here never reaches the agent, which would then notify without it.
template <typename Use>
auto WithBatch(const fl_batch* pointer, const Use& use) {
  const fl_batch given = ReadOperation(pointer, "batch");
  try {
    std::vector<transfer::RegionPair> pairs;
    return use(BatchOf(given, pairs));
  } catch (const Error& refusal) {
    if (given.more && given.segment != nullptr) {
      given.segment->object.FailSeries({refusal.code(), refusal.what()});
    }
    throw;
  }
}

fl_report ReportOf(const transfer::Report& report, const void* fates) {
  return {.blocks = static_cast<const uint8_t*>(fates),
          .block_count = report.blocks.size(),
          .notification = static_cast<fl_fate>(report.notification),
          .peer_is_quiet = report.peer_is_quiet};
}

}  // namespace

fl_code fl_transfer_agent_start(fl_engine* engine, const fl_transfer_options* options,
                                fl_transfer_agent** agent, fl_error* error) {
  return Create(agent, error, [&] {
    const fl_transfer_options given = ReadOptions(options);
    transfer::AgentOptions chosen{.slice_bytes = given.slice_bytes};
    Override(chosen.service, given.service);
    Override(chosen.max_links, given.max_links);
    Override(chosen.max_batches, given.max_batches);
    if (given.on_notification != nullptr) {
      chosen.on_notification = [given](const transfer::Notification& news) {
        given.on_notification(given.context, std::string(news.exposure).c_str(),
                              news.payload.data(), news.payload.size());
      };
    }
    return transfer::Agent::Start(Given(engine, "engine")->object, std::move(chosen));
  });
}

void fl_transfer_agent_destroy(fl_transfer_agent* agent) { delete agent; }

fl_code fl_transfer_expose(fl_transfer_agent* agent, const char* name, const fl_memory* memory,
                           fl_access access, fl_exposure** exposure, fl_error* error) {
  return Create(exposure, error, [&] {
    return Given(agent, "agent")
        ->object.Expose(Given(name, "name"), Given(memory, "memory")->object, AccessOf(access));
  });
}

fl_code fl_transfer_lend(fl_transfer_agent* agent, const fl_memory* memory, size_t page_bytes,
                         const uint32_t* pages, size_t page_count, fl_access access,
                         fl_exposure** exposure, fl_error* error) {
  return Create(exposure, error, [&] {
    return Given(agent, "agent")
        ->object.Lend(Given(memory, "memory")->object, page_bytes,
                      Listed(pages, page_count, "pages"), AccessOf(access));
  });
}

const char* fl_exposure_name(const fl_exposure* exposure) {
  return exposure != nullptr ? exposure->object.name().c_str() : "";
}

fl_code fl_exposure_take_back(fl_exposure* exposure, void (*on_safe)(void*), void* context,
                              fl_error* error) {
  return Guarded(error, [&] {
    return Given(exposure, "exposure")->object.TakeBack(Plain(Given(on_safe, "on_safe"), context));
  });
}

void fl_exposure_destroy(fl_exposure* exposure) { delete exposure; }

fl_code fl_segment_open(fl_transfer_agent* agent, const char* address, const char* name,
                        fl_segment** segment, fl_error* error) {
  return Create(segment, error, [&] {
    return Given(agent, "agent")->object.Open(Given(address, "address"), Given(name, "name"));
  });
}

void fl_segment_destroy(fl_segment* segment) { delete segment; }

fl_code fl_transfer_run(fl_transfer_agent* agent, const fl_batch* batch, fl_report* report,
                        fl_error* error) {
  return Guarded(error, [&] {
    if (report != nullptr) *report = ReportOf({}, nullptr);
    const transfer::Report done = WithBatch(batch, [&](const transfer::Batch& made) {
      return Given(agent, "agent")->object.Run(made);
    });
    if (report != nullptr) *report = ReportOf(done, Copied(done.blocks));
    return done.status;
  });
}

void fl_report_free(fl_report* report) {
  if (report == nullptr) return;
  std::free(const_cast<uint8_t*>(std::exchange(report->blocks, nullptr)));
  report->block_count = 0;
}

fl_code fl_transfer_submit(fl_transfer_agent* agent, const fl_batch* batch,
                           void (*on_done)(void*, const fl_error*, const fl_report*),
                           void (*on_failure)(void*, const fl_error*), void* context, uint64_t* id,
                           fl_error* error) {
  return Guarded(error, [&] {
    const auto submit = [&](const transfer::Batch& made) {
      const auto answer = [callback = Given(on_done, "on_done"),
                           context](const transfer::Report& report) {
        const CStatus status(report.status);
        const fl_report converted = ReportOf(report, report.blocks.data());
        callback(context, &status, &converted);
      };
      return Given(agent, "agent")->object.Submit(made, answer, WithStatus(on_failure, context));
    };
    const transfer::BatchId started = WithBatch(batch, submit).value();
    if (id != nullptr) *id = static_cast<uint64_t>(started);
  });
}

bool fl_transfer_cancel(fl_transfer_agent* agent, uint64_t id) {
  return Or(false, [&] { return Given(agent, "agent")->object.Cancel(transfer::BatchId{id}); });
}
