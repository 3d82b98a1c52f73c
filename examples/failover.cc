// A call goes to the first replica that is not down, without waiting for the one that is.
#include <fenceline/fenceline.h>

#include <iostream>
#include <list>
#include <string>
#include <vector>

namespace rpc = fenceline::rpc;

namespace {

// Usually a process of its own.
struct Replica {
  explicit Replica(const std::string& name)
      : server(rpc::Server::Start(engine, {}, [name](rpc::Request request) {
                 (void)request.Reply(name);
               }).value()) {}

  fenceline::Engine engine = fenceline::Open("tcp").value();
  std::string address = engine.Listen("127.0.0.1:0").value();
  rpc::Server server;
  fenceline::Runner runner{engine};
};

}  // namespace

int main() try {
  std::list<Replica> replicas;
  const std::vector addresses{replicas.emplace_back("the primary").address,
                              replicas.emplace_back("the backup").address};
  replicas.pop_front();

  fenceline::Engine engine = fenceline::Open("tcp", {.fail_fast = true}).value();
  for (const std::string& address : addresses) {
    rpc::Client client = rpc::Client::Connect(engine, {.shards = {address}}).value();
    const rpc::Answer answer = client.Invoke({.timeout = std::chrono::minutes(1)});
    if (answer.status.ok()) {
      std::cout << answer.text() << " has answered\n";
      return 0;
    }
    const fenceline::PeerStatus peer = engine.peer(address);
    if (peer.state == fenceline::PeerStatus::State::kDown) std::cout << peer.detail << '\n';
    if (answer.outcome != rpc::Outcome::kNotRun) break;  // It must not run twice.
  }
  return 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
