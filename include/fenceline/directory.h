// A directory on etcd: names for peers, and epochs that fence a process which has been replaced.
// Without it, peers are given each other's addresses. docs/cluster.md is the guide.
#pragma once

#include <fenceline/engine.h>
#include <fenceline/status.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

namespace fenceline {

namespace internal {
struct DirectoryState;
}

struct EtcdOptions {
  // Each is "http://HOST:PORT" or "https://HOST:PORT". They are tried in turn.
  std::vector<std::string> endpoints = {};
  // In PEM. Without `ca_file` the system's authorities are trusted. With a `user`, etcd takes no
  // certificate that has a CommonName.
  std::string ca_file = {};
  std::string certificate_file = {};
  std::string key_file = {};
  std::string user = {};
  std::string password = {};
  // All keys start with it, and then with the engine's deployment.
  std::string prefix = "/fenceline/";
};

struct DirectoryOptions {
  EtcdOptions etcd = {};
  // Up to 255 bytes. With none, this process is not listed, and cannot be replaced.
  std::string name = {};
  // What peers dial. The default is where the engine listens, which may be nowhere, and of several
  // addresses the first that is not loopback. The list follows a later Listen().
  std::string address = {};
  // A process that cannot reach etcd for this long leaves the list until it can. 2 s to 1 hour.
  Duration lease = std::chrono::seconds(10);
  // How long Join() tries.
  Duration timeout = std::chrono::seconds(10);

  // These run from the engine's loop, which may be before Join() returns.

  // A member has come, has been replaced or has a new address, or, with no address, has gone. Those
  // that are there at the start are told too. Changes that follow each other closely may be told as
  // the last alone.
  std::function<void(const std::string& name, const std::optional<std::string>& address)>
      on_change = {};
  // Once: another process has taken our name. The engine stays in its old epoch, so that every peer
  // that has heard from etcd refuses it, and the directory is followed no longer. Only this is
  // final: kRefused and kSuperseded also meet a member that is a moment behind the others.
  std::function<void(const Status&)> on_fenced = {};

  // Lets another thread end Join(), which then fails with kCancelled. Afterwards it has no effect.
  std::stop_token stop_joining = {};
};

// Keeps an engine listed and in the deployment's epoch, from a thread of its own. While etcd is out
// of reach, nothing changes for the engine. If others reach it and raise the epoch meanwhile, they
// refuse this engine until it has caught up.
// Destroying it gives the name up, so that its next holder needs no new epoch: stop serving first.
// That takes up to 2 s if etcd is silent, and longer if DNS is. No callback runs afterwards.
class Directory {
 public:
  // Blocks until the name is ours. If another process has it, or had it and did not leave in good
  // order, the deployment's epoch rises. Every member then rebuilds its lanes. That may have
  // happened even if this fails for want of an answer.
  static Result<Directory> Join(Engine& engine, DirectoryOptions options);

  // Waits until the name is listed with an address, and drives the engine's loop meanwhile if no
  // other thread does.
  Result<std::string> Resolve(std::string_view name, Duration timeout) const;
  // Names and addresses, as last heard.
  std::map<std::string, std::string> members() const;
  uint64_t epoch() const;
  // kUnavailable while etcd is out of reach, and kRefused once we are fenced.
  Status status() const;

 private:
  detail::Handle<internal::DirectoryState> handle_;
};

}  // namespace fenceline
