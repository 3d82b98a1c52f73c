#include "tests/support/command.h"

namespace fenceline::test {
namespace {

TEST(Metrics, CallsAreCountedTimedAndClassified) {
  Rig rig("sim:rc");
  EchoServer echo(rig.Start("server"));
  Engine& engine = rig.Start("client");
  rpc::Client client = ReadyClient(rig, engine, {.shards = {echo.address}});
  Finish(rig, Track(client, {.request = Pattern(100, 1)}));
  const auto held = Track(client, {.method = EchoServer::kHold, .request = "1", .timeout = 1s});
  EXPECT_EQ(Metrics::Of(engine).gauges.at("rpc_calls_in_flight"), 1U);
  EXPECT_EQ(Metrics::Of(engine).gauges.at("operations_in_flight"), 1U);
  Finish(rig, held);

  const Metrics metrics = Metrics::Of(engine);
  EXPECT_EQ(metrics.gauges.at("rpc_calls_in_flight"), 0U);
  EXPECT_EQ(metrics.counters.at("rpc_sent_bytes"), 101U);
  EXPECT_EQ(metrics.counters.at("rpc_received_bytes"), 100U);
  EXPECT_EQ(echo.engine.counters().at("rpc_received_bytes"), 101U);
  EXPECT_EQ(metrics.errors.at("rpc_call").at("timeout"), 1U);
  const Histogram& times = metrics.latencies.at("rpc_call");
  EXPECT_NEAR(times.total_seconds, 1, 0.01);
  for (const Histogram::Bucket& bucket : times.buckets) {
    if (bucket.up_to < 1ms) continue;
    EXPECT_EQ(bucket.count, bucket.up_to > 1s ? 2U : 1U) << bucket.up_to.count();
  }
}

TEST(Metrics, ARetriedBatchCountsItsBytesOnceAndItsErrorByClass) {
  sim::Cluster cluster = sim::Cluster::Create().value();
  Engine target = cluster.Start("target").value();
  Engine engine =
      cluster.Start("source", {.faults = "completion-error after=4 status=remote-access"}).value();
  std::string from(8000, 'x');
  std::string to(8000, ' ');
  const Memory source = engine.Register(from.data(), from.size()).value();
  const Memory pool = target.Register(to.data(), to.size()).value();
  transfer::Agent theirs = transfer::Agent::Start(target).value();
  transfer::Agent ours = transfer::Agent::Start(engine, {.slice_bytes = 1000}).value();
  const transfer::Exposure exposure = theirs.Expose("pool", pool).value();
  const transfer::Segment segment = ours.Open(target.Listen("127.0.0.1:0").value(), "pool").value();
  const std::array blocks{transfer::Block{.bytes = 8000}};
  ASSERT_TRUE(ours.Run({.memory = &source, .segment = &segment, .blocks = blocks}).status.ok());

  const Metrics metrics = Metrics::Of(engine);
  EXPECT_EQ(metrics.counters.at("transfer_written_bytes"), 8000U);
  EXPECT_EQ(metrics.errors.at("operation").at("remote-access"), 1U);
  EXPECT_EQ(metrics.latencies.at("transfer_batch").buckets.back().count, 1U);
  EXPECT_EQ(metrics.gauges.at("transfer_batches_in_flight"), 0U);
}

TEST(Metrics, PromtoolTakesTheTextOfSeveralEngines) {
  std::vector engines{Metrics::Of(Open("sim").value()),
                      Metrics::Of(Open("sim", {.faults = "delay every=9"}).value())};
  EXPECT_THAT(ToPrometheus(engines).status().message(), HasSubstr("same labels"));
  engines[1].labels["engine"] = "a \"b\"\\\n} 1 é";
  const std::string text = ToPrometheus(engines).value();
  EXPECT_THAT(text,
              HasSubstr("\nfenceline_quarantined_bytes{engine=\"a \\\"b\\\"\\\\\\n} 1 é\"} 0\n"));
  EXPECT_THAT(text, HasSubstr("\nfenceline_rpc_call_duration_seconds_bucket{le=\"+Inf\"} 0\n"));
  Succeeded(Process({"/bin/sh", "-c", "/usr/bin/promtool check metrics <\"$0\"",
                     TemporaryFile("metrics", text)})
                .Wait());
  for (const char* name : {"", "9lives", "le", "a-b"}) {
    engines[0].labels = {{name, "x"}};
    EXPECT_THAT(ToPrometheus(engines[0]).status().message(), HasSubstr("cannot name a label"));
  }
}

}  // namespace
}  // namespace fenceline::test
