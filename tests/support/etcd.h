// A real etcd, on loopback or wherever `launcher` puts it.
#pragma once

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <optional>
#include <sstream>
#include <thread>

#include "directory/http.h"
#include "tests/support/command.h"
#include "tests/support/eventually.h"

namespace fenceline::test {

class EtcdServer {
 public:
  struct Options {
    std::string host = "127.0.0.1";
    Words launcher = {};
    // It is the authority, the server's and the client's, with its key beside it in FILE.key.
    std::string certificate = {};
    // For one of several servers: where the others reach it, and all of them as URL=URL,...
    std::string peer_url = {};
    std::string cluster = {};
  };

  explicit EtcdServer(Options options)
      : url((options.certificate.empty() ? "http://" : "https://") + options.host + ":" +
            FreePort()),
        options_(std::move(options)),
        folder_(TemporaryFile("etcd-" + url.substr(url.rfind(':') + 1), "") + ".d") {
    Start();
  }
  EtcdServer() : EtcdServer(Options()) {}
  ~EtcdServer() { Wipe(); }

  void Start() {
    const bool alone = options_.cluster.empty();
    const std::string peers = alone ? "http://127.0.0.1:" + FreePort() : options_.peer_url;
    Words command =
        options_.launcher + Words{"/usr/bin/etcd",
                                  "--name",
                                  peers,
                                  "--data-dir",
                                  folder_,
                                  "--listen-client-urls",
                                  url,
                                  "--advertise-client-urls",
                                  url,
                                  "--listen-peer-urls",
                                  peers,
                                  "--initial-advertise-peer-urls",
                                  peers,
                                  "--initial-cluster",
                                  alone ? peers + "=" + peers : options_.cluster,
                                  "--heartbeat-interval=20",
                                  alone ? "--election-timeout=200" : "--election-timeout=1000",
                                  "--bcrypt-cost=4"};
    if (const std::string& file = options_.certificate; !file.empty()) {
      command = command + Words{"--cert-file",       file, "--key-file",        file + ".key",
                                "--trusted-ca-file", file, "--client-cert-auth"};
    }
    process.emplace(command);
    if (alone) AwaitReady();
  }

  void AwaitReady() const {
    EXPECT_TRUE(Eventually([&] {
      return process->err().find("ready to serve") != std::string::npos;
    })) << process->err();
  }

  void Wipe() {
    process.reset();
    std::filesystem::remove_all(folder_);
  }

  std::string Control(const Words& words) const {
    Words command =
        options_.launcher + Words{"/usr/bin/etcdctl", "--command-timeout=60s", "--endpoints", url};
    if (const std::string& file = options_.certificate; !file.empty()) {
      command = command + Words{"--cacert", file, "--cert", file, "--key", file + ".key"};
    }
    return Succeeded(Process(command + words).Wait());
  }

  // The sum of the lines of /metrics that start so.
  double Metric(const std::string& start) const {
    const auto http = internal::Http::Open({}).value();
    const auto exchange = http->Post(url + "/metrics", "", "", kPatience);
    while (!exchange->end) http->Wait(kPatience);
    std::istringstream lines(exchange->received);
    double sum = 0;
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with(start)) sum += std::stod(line.substr(line.rfind(' ')));
    }
    return sum;
  }

  const std::string url;
  std::optional<Process> process;

 private:
  const Options options_;
  const std::string folder_;
};

// Three servers, of which the last was the leader at the start.
class EtcdCluster {
 public:
  EtcdCluster() {
    Words peers;
    std::string cluster;
    for (int i = 0; i < 3; ++i) {
      peers.push_back("http://127.0.0.1:" + FreePort());
      cluster += (i == 0 ? "" : ",") + peers.back() + "=" + peers.back();
    }
    for (const std::string& peer : peers) {
      servers.push_back(
          std::make_unique<EtcdServer>(EtcdServer::Options{.peer_url = peer, .cluster = cluster}));
    }
    for (const auto& server : servers) server->AwaitReady();
    std::ranges::partition(
        servers, [](const auto& server) { return server->Metric("etcd_server_is_leader") == 0; });
  }

  EtcdOptions options() const {
    return {.endpoints = {servers[0]->url, servers[1]->url, servers[2]->url}};
  }

  std::vector<std::unique_ptr<EtcdServer>> servers;
};

}  // namespace fenceline::test
