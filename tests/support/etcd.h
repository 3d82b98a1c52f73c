// A real etcd, on loopback or wherever `launcher` puts it.
#pragma once

#include <csignal>
#include <filesystem>
#include <optional>
#include <thread>

#include "tests/support/command.h"

namespace fenceline::test {

// In real time, for what other threads and processes do.
inline bool Eventually(const std::function<bool()>& holds) {
  const auto end = std::chrono::steady_clock::now() + kPatience;
  for (; !holds(); std::this_thread::sleep_for(10ms)) {
    if (std::chrono::steady_clock::now() > end) return false;
  }
  return true;
}

class EtcdServer {
 public:
  struct Options {
    std::string host = "127.0.0.1";
    Words launcher = {};
    // It is the authority, the server's and the client's, with its key beside it in FILE.key.
    std::string certificate = {};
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
    const std::string peers = "http://127.0.0.1:" + FreePort();
    Words command = options_.launcher + Words{"/usr/bin/etcd",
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
                                              "default=" + peers,
                                              "--heartbeat-interval=20",
                                              "--election-timeout=200",
                                              "--bcrypt-cost=4"};
    if (const std::string& file = options_.certificate; !file.empty()) {
      command = command + Words{"--cert-file",       file, "--key-file",        file + ".key",
                                "--trusted-ca-file", file, "--client-cert-auth"};
    }
    process.emplace(command);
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

  const std::string url;
  std::optional<Process> process;

 private:
  const Options options_;
  const std::string folder_;
};

}  // namespace fenceline::test
