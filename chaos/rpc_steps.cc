// The steps of slot RPC's scenarios, and how they are drawn.
#include <array>

#include "chaos/rpc_workload.h"
#include "transport/base/errors.h"

namespace fenceline::internal {
namespace {

constexpr auto kHandlers =
    std::to_array<std::string_view>({"now", "later", "gather", "fail", "drop"});
constexpr auto kCancelBy = std::to_array<std::string_view>({"id", "memory"});
constexpr auto kReplaceBy = std::to_array<std::string_view>({"destroy", "drain"});
constexpr uint64_t kLargestSlot = uint64_t{1} << 20;

enum RpcStep : uint8_t { kCall, kAnswer, kCancel, kDisconnect, kReplaceServer };

Line DrawRpcSetup(Random& random, uint32_t /*nodes*/) {
  return Line(RpcTransport().setup)
      .Set("shards", random.Chance(0.3) ? 2 : 1)
      .Set("lanes", random.Chance(0.3) ? 2 : 1)
      .Set("slots", 1 + random.Below(3));
}

Line DrawRpcStep(Random& random, uint32_t nodes, const Line& setup) {
  const std::vector<KindSpec>& kinds = RpcTransport().steps;
  const uint64_t shards = setup.Get("shards");
  const uint64_t server = 1 + random.Below(shards);
  // Now and then a server calls too, so that it dials and is dialled at once.
  const uint64_t client =
      random.Chance(0.03) ? 1 + random.Below(nodes) : shards + 1 + random.Below(nodes - shards);
  const uint64_t pick = random.Below(100);
  if (pick < 15) return Line(kinds[kAnswer]).Set("node", server);
  if (pick < 21) {
    return Line(kinds[kCancel]).Set("node", client).Set("by", random.Chance(0.2) ? 1 : 0);
  }
  if (pick < 22) return Line(kinds[kDisconnect]).Set("node", client);
  if (pick < 24) return Line(kinds[kReplaceServer]).Set("node", server).Set("by", random.Below(2));

  const auto size = [&] {
    return random.Chance(0.55) ? random.Below(200) : random.Below(setup.Get("slot-size") + 1);
  };
  Line call(kinds[kCall]);
  call.Set("node", client).Set("to", server).Set("size", size()).Set("reply", size());
  if (random.Chance(0.5)) {
    call.Set("timeout", kMicrosecond * random.Below(random.Chance(0.3) ? 30 : 1500));
  }
  if (random.Chance(0.3)) call.SetWord("lend", "yes");
  if (random.Chance(0.4)) {
    call.Set("handler", random.Chance(0.85) ? 1 + random.Below(2) : 3 + random.Below(2));
  }
  return call;
}

Status CheckRpcLine(const Line& line, uint32_t nodes, const Line& setup) {
  if (line.Is("rpc") && line.Get("shards") > nodes) {
    return line.Error(fmt::format("each shard needs a node, and there are {}; add nodes", nodes));
  }
  if (!line.Is("call")) return {};
  if (line.Get("to") > setup.Get("shards")) {
    return line.Error(fmt::format("node {} serves no shard; give to=1 to {}", line.Get("to"),
                                  setup.Get("shards")));
  }
  if (std::max(line.Get("size"), line.Get("reply")) > setup.Get("slot-size")) {
    return line.Error(fmt::format("a slot holds {} bytes; lower size and reply, or raise slot-size",
                                  setup.Get("slot-size")));
  }
  return {};
}

TransportSpec MakeRpcTransport() {
  using enum KeySpec::Type;
  return {
      .name = "rpc",
      .setup = {"rpc",
                {{.name = "shards", .fallback = 1, .min = 1, .max = 64},
                 {.name = "lanes", .fallback = 1, .min = 1, .max = 8},
                 {.name = "slots", .fallback = 2, .min = 1, .max = 64},
                 {.name = "slot-size",
                  .type = kSize,
                  .fallback = 2048,
                  .min = 64,
                  .max = kLargestSlot}}},
      .steps = {{"call",
                 {kNodeKey,
                  kToKey,
                  {.name = "size", .type = kSize, .fallback = 16},
                  {.name = "reply", .type = kSize, .fallback = 16},
                  {.name = "timeout",
                   .type = kTime,
                   .fallback = 3000 * kMicrosecond,
                   .max = 30'000'000 * kMicrosecond},
                  {.name = "lend", .type = kWord, .words = kNoOrYes},
                  {.name = "handler", .type = kWord, .words = kHandlers}}},
                {"answer", {kNodeKey}},
                {"cancel", {kNodeKey, {.name = "by", .type = kWord, .words = kCancelBy}}},
                {"disconnect", {kNodeKey}},
                {"replace-server", {kNodeKey, {.name = "by", .type = kWord, .words = kReplaceBy}}}},
      .draw_setup = DrawRpcSetup,
      .draw_step = DrawRpcStep,
      .check = CheckRpcLine,
      .make = MakeRpcWorkload,
  };
}

}  // namespace

const TransportSpec& RpcTransport() {
  static const TransportSpec transport = MakeRpcTransport();
  return transport;
}

}  // namespace fenceline::internal
