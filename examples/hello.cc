#include <fenceline/fenceline.h>

#include <iostream>
#include <string>

namespace rpc = fenceline::rpc;

int main() try {
  // The server, usually a process of its own. value() throws if a step failed.
  fenceline::Engine server_engine = fenceline::Open("tcp").value();
  const std::string address = server_engine.Listen("127.0.0.1:0").value();
  const rpc::Server server = rpc::Server::Start(server_engine, {}, [](rpc::Request request) {
                               // It fails only if the caller has been answered otherwise.
                               (void)request.Reply("hello, " + std::string(request.data().text()));
                             }).value();
  const fenceline::Runner runner(server_engine);  // A thread that drives the engine.

  // The client. A blocking call drives its engine by itself.
  fenceline::Engine engine = fenceline::Open("tcp").value();
  rpc::Client client = rpc::Client::Connect(engine, {.shards = {address}}).value();
  const rpc::Answer answer =
      client.Invoke({.request = "world", .timeout = std::chrono::seconds(5)});
  if (!answer.status.ok()) {
    // kNotRun is safe to retry. After kUnknown the handler may have run.
    std::cerr << answer.status.message() << " (" << ToString(answer.outcome) << ")\n";
    return 1;
  }
  std::cout << answer.text() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
