// --metrics, with a real Prometheus.
#include <httplib.h>

#include <filesystem>

#include "tests/support/command.h"
#include "tests/support/eventually.h"

namespace fenceline::test {
namespace {

std::string MetricsAddress(const Process& command) {
  constexpr std::string_view kBefore = "metrics on http://";
  EXPECT_TRUE(Eventually([&] { return command.err().find("/metrics\n") != std::string::npos; }));
  const std::string err = command.err();
  const size_t start = err.find(kBefore) + kBefore.size();
  return err.substr(start, err.find('/', start) - start);
}

class Prometheus {
 public:
  explicit Prometheus(const Words& targets)
      : address_("127.0.0.1:" + FreePort()),
        process_({"/usr/bin/prometheus", "--config.file", Configure(targets),
                  "--web.listen-address", address_, "--storage.tsdb.path",
                  ::testing::TempDir() + "prometheus"}) {}

  // Waits until the query has that many results.
  bool Finds(const std::string& query, size_t results = 1) const {
    return Eventually([&] {
      const httplib::Result answer =
          httplib::Client(address_).Get("/api/v1/query", {{"query", query}}, httplib::Headers());
      return answer && answer->status == 200 &&
             Json::parse(answer->body).at("data").at("result").size() == results;
    });
  }

 private:
  // JSON is YAML.
  static std::string Configure(const Words& targets) {
    const Json job{{"job_name", "fenceline"}, {"static_configs", {{{"targets", targets}}}}};
    const Json all{{"global", {{"scrape_interval", "200ms"}, {"evaluation_interval", "200ms"}}},
                   {"rule_files", {std::filesystem::absolute("examples/alerts.yml")}},
                   {"scrape_configs", Json::array({job})}};
    return TemporaryFile("prometheus.yml", all.dump());
  }

  const std::string address_;
  const Process process_;
};

TEST(Exporter, PrometheusScrapesEachCommandAndTheManualsAlertsFire) {
  const Words any{"127.0.0.1:0", "--metrics", "127.0.0.1:0"};
  const std::string folder = ::testing::TempDir() + "exported";
  const Process server(Command(Words{"bench", "transfer", "--listen"} + any));
  const std::string target = ListeningAddress(server);
  const Process client(Command({"bench", "transfer", "--connect", target, "--seconds", "600",
                                "--faults", "completion-error every=200", "--metrics", any[0]}));
  const Process receiver(Command(Words{"receive", folder, "--keep-listening", "--listen"} + any));
  const std::string file = TemporaryFile("step", "text");
  Succeeded(Fenceline({"send", file, "--to", ListeningAddress(receiver)}));
  const Words nobody{"127.0.0.1:1", "--deadline", "10min", "--metrics", any[0]};
  const Process sender(Command(Words{"send", file, "--to"} + nobody));
  const Process fetcher(Command(Words{"fetch", folder + "-back", "--from"} + nobody));
  Words targets;
  for (const Process* each : {&server, &client, &receiver, &sender, &fetcher})
    targets.push_back(MetricsAddress(*each));

  const Prometheus prometheus(targets);
  ASSERT_TRUE(prometheus.Finds("up == 1", targets.size()));
  EXPECT_TRUE(prometheus.Finds("fenceline_transfer_target_written_bytes_total > 0"));
  EXPECT_TRUE(prometheus.Finds("fenceline_checkpoints_received_total == 1"));
  EXPECT_TRUE(prometheus.Finds(R"(ALERTS{alertname="FencelinePeerDown",peer="127.0.0.1:1"})", 2));
  EXPECT_TRUE(
      prometheus.Finds(R"(ALERTS{alertname="FencelinePeerFailing",peer=")" + target + "\"}"));
  EXPECT_TRUE(prometheus.Finds(R"(ALERTS{alertname="FencelineRailFailing",rail="0",instance=")" +
                               targets[1] + "\"}"));
  // The others would take minutes to fire, so this only shows that they have their series.
  const std::string rules = Contents("examples/alerts.yml");
  for (size_t at = 0; (at = rules.find("fenceline_", at + 1)) != std::string::npos;) {
    const std::string name = rules.substr(at, rules.find_first_of(" [", at) - at);
    EXPECT_TRUE(prometheus.Finds("count(" + name + ")")) << name;
  }

  httplib::Client http(targets[3]);
  const Json state = Json::parse(http.Get("/state")->body);
  EXPECT_THAT(state.at("oldest").at("waiting_for").get<std::string>(),
              HasSubstr("nothing listens"));
  EXPECT_EQ(state.at("checkpoint").at("bytes"), 0);
  EXPECT_EQ(http.Get("/other")->status, 404);
}

TEST(Exporter, AnAddressThatCannotServeIsRefused) {
  const Words serve{"bench", "rpc", "--listen", "127.0.0.1:0", "--metrics"};
  const Process first(Command(serve + Words{"127.0.0.1:0"}));
  const Process::Ended taken = Fenceline(serve + Words{MetricsAddress(first)});
  EXPECT_EQ(taken.status, 1);
  EXPECT_THAT(taken.err, ::testing::AllOf(HasSubstr("--metrics"), HasSubstr("in use")));
  const Process::Ended malformed = Fenceline(serve + Words{"9100"});
  EXPECT_EQ(malformed.status, 2);
  EXPECT_THAT(malformed.err, HasSubstr("--metrics"));
}

}  // namespace
}  // namespace fenceline::test
