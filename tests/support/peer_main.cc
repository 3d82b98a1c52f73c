// The other process in tests with real signals.
//   peer serve DEVICE ADDRESS   prints its address; echoes, and fails a request that it saw before
//   peer load DEVICE ADDRESS SIZE   prints a line once calls succeed; keeps eight in flight
//   peer idle DEVICE ADDRESS [COUNT]   prints a line once as many engines are connected; no call
#include <fenceline/fenceline.h>

#include <cstring>
#include <iostream>
#include <random>
#include <tuple>
#include <unordered_set>

namespace {

namespace rpc = fenceline::rpc;

// With this method the request is the name of a counter, and the response is its value.
constexpr uint32_t kCounter = 1;

void Serve(fenceline::Engine& engine, const std::string& address) {
  std::unordered_set<uint64_t> seen;
  const auto handler = [&](rpc::Request request) {
    if (request.method() == kCounter) {
      (void)request.Reply(std::to_string(engine.counters().at(std::string(request.data().text()))));
      return;
    }
    uint64_t id = 0;
    std::memcpy(&id, request.data().data(), sizeof id);
    (void)(seen.insert(id).second ? request.Reply(request.data())
                                  : request.Fail("the call ran twice"));
  };
  const rpc::Server server = rpc::Server::Start(engine, {}, handler).value();
  std::cout << engine.Listen(address).value() << '\n' << std::flush;
  engine.RunFor(fenceline::kForever);
}

void Load(fenceline::Engine& engine, const std::string& address, size_t size) {
  rpc::Client client = rpc::Client::Connect(engine, {.shards = {address}}).value();
  std::vector<uint64_t> request(size / 8, std::mt19937_64(std::random_device()())());
  uint64_t succeeded = 0;
  std::function<void()> call = [&] {
    ++request[0];
    const auto on_response = [&](const rpc::Response& response) {
      if (response.status.ok() && ++succeeded == 20) std::cout << "running\n" << std::flush;
      call();
    };
    client.Start({.request = request}, on_response).value();
  };
  for (int depth = 0; depth < 8; ++depth) call();
  engine.RunFor(fenceline::kForever);
}

void Idle(fenceline::Engine& engine, const std::string& address, size_t count) {
  std::vector<std::tuple<fenceline::Engine, rpc::Client, fenceline::Runner>> others;
  while (others.size() + 1 < count) {
    fenceline::Engine other = fenceline::Open(engine.device()).value();
    rpc::Client client = rpc::Client::Connect(other, {.shards = {address}}).value();
    (void)client.WaitUntilReady(fenceline::kForever);
    fenceline::Runner runner(other);
    others.emplace_back(std::move(other), std::move(client), std::move(runner));
  }
  rpc::Client client = rpc::Client::Connect(engine, {.shards = {address}}).value();
  std::cout << ToString(client.WaitUntilReady(fenceline::kForever).code()) << '\n' << std::flush;
  engine.RunFor(fenceline::kForever);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  fenceline::Engine engine = fenceline::Open(words.at(1)).value();
  if (words.at(0) == "serve") Serve(engine, words.at(2));
  if (words.at(0) == "load") Load(engine, words.at(2), std::stoul(words.at(3)));
  if (words.at(0) == "idle") Idle(engine, words.at(2), words.size() > 3 ? std::stoul(words[3]) : 1);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
