// The steps of batch transfer's scenarios, and how they are drawn.
#include <array>

#include "chaos/transfer_workload.h"

namespace fenceline::internal {
namespace {

constexpr auto kOps = std::to_array<std::string_view>({"write", "read"});
constexpr auto kAbortBy = std::to_array<std::string_view>({"id", "memory", "segment"});
constexpr auto kTakeBackBy = std::to_array<std::string_view>({"call", "memory"});

enum TransferStep : uint8_t { kBatch, kAbort, kTakeBack, kRenew };

Line DrawTransferSetup(Random& random, uint32_t /*nodes*/) {
  Line setup(TransferTransport().setup);
  if (random.Chance(0.5)) setup.Set("slice", random.Chance(0.5) ? 256 : 700);
  if (random.Chance(0.2)) setup.Set("retries", random.Below(2));
  if (random.Chance(0.2)) setup.Set("links", 1 + random.Below(2));
  if (random.Chance(0.4)) setup.Set("regions", 2 + random.Below(2));
  return setup;
}

Line DrawTransferStep(Random& random, uint32_t nodes, const Line& setup) {
  const std::vector<KindSpec>& kinds = TransferTransport().steps;
  const uint64_t target = random.Chance(0.75) ? 1 : 1 + random.Below(nodes);
  const uint64_t initiator = random.Chance(0.05) ? 1 : 2 + random.Below(nodes - 1);
  const uint64_t pick = random.Below(100);
  if (pick < 22) {
    return Line(kinds[kTakeBack]).Set("node", target).Set("by", random.Chance(0.05) ? 1 : 0);
  }
  if (pick < 30) {
    return Line(kinds[kAbort])
        .Set("node", initiator)
        .Set("by", random.Chance(0.3) ? 1 + random.Below(2) : 0);
  }
  if (pick < 31) return Line(kinds[kRenew]).Set("node", random.Chance(0.5) ? target : initiator);
  Line batch(kinds[kBatch]);
  batch.Set("node", initiator).Set("to", target).Set("pages", 1 + random.Below(3));
  if (random.Chance(0.35)) batch.SetWord("op", "read");
  if (random.Chance(0.5)) batch.SetWord("notify", "yes");
  if (setup.Get("regions") > 1 && random.Chance(0.6)) batch.SetWord("series", "yes");
  if (random.Chance(0.25)) batch.Set("pages", 1).SetWord("named", "yes");
  if (random.Chance(0.4)) {
    batch.Set("timeout", kMicrosecond * random.Below(random.Chance(0.3) ? 30 : 1500));
  }
  return batch;
}

TransportSpec MakeTransferTransport() {
  using enum KeySpec::Type;
  return {
      .name = "transfer",
      .setup = {"transfer",
                {{.name = "page-size", .type = kSize, .fallback = 1200, .min = 8, .max = 1 << 20},
                 {.name = "slice", .type = kSize, .max = 1 << 20},
                 {.name = "retries", .fallback = 8, .max = 1000},
                 {.name = "links", .fallback = 1024, .min = 1},
                 {.name = "regions", .fallback = 1, .min = 1, .max = 6}}},
      .steps = {{"batch",
                 {kNodeKey,
                  kToKey,
                  {.name = "op", .type = kWord, .words = kOps},
                  {.name = "pages", .fallback = 1, .min = 1, .max = kTransferPoolPages},
                  {.name = "notify", .type = kWord, .words = kNoOrYes},
                  {.name = "named", .type = kWord, .words = kNoOrYes},
                  {.name = "series", .type = kWord, .words = kNoOrYes},
                  {.name = "timeout",
                   .type = kTime,
                   .fallback = 3000 * kMicrosecond,
                   .max = 30'000'000 * kMicrosecond}}},
                {"abort", {kNodeKey, {.name = "by", .type = kWord, .words = kAbortBy}}},
                {"take-back", {kNodeKey, {.name = "by", .type = kWord, .words = kTakeBackBy}}},
                {"new-agent", {kNodeKey}}},
      .draw_setup = DrawTransferSetup,
      .draw_step = DrawTransferStep,
      .make = MakeTransferWorkload};
}

}  // namespace

const TransportSpec& TransferTransport() {
  static const TransportSpec transport = MakeTransferTransport();
  return transport;
}

}  // namespace fenceline::internal
