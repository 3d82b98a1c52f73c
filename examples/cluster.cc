// A ledger and its one writer, who find each other through etcd. Start a second writer, and the
// first is fenced: the ledger takes nothing more from it, even if it goes on trying, as this one
// does.
//
//   cluster ETCD_URL LISTEN_ADDRESS           the ledger
//   cluster ETCD_URL LISTEN_ADDRESS LABEL     a writer
//
// Beyond loopback, CLUSTER_SECRET holds the shared secret.
#include <fenceline/fenceline.h>

#include <cstdlib>
#include <iostream>
#include <string>
#include <utility>

namespace {

using namespace std::chrono_literals;
namespace rpc = fenceline::rpc;

void SayIfNew(std::string& last, const std::string& line) {
  if (std::exchange(last, line) != line) std::cout << line << '\n' << std::flush;
}

void KeepLedger(fenceline::Engine& engine) {
  std::string last;
  const rpc::Server server = rpc::Server::Start(engine, {}, [&](rpc::Request request) {
                               SayIfNew(last, "entries from " + std::string(request.data().text()));
                               (void)request.Reply();
                             }).value();
  engine.RunFor(fenceline::kForever);
}

void Write(fenceline::Engine& engine, const fenceline::Directory& directory,
           const std::string& label) {
  const std::string ledger = directory.Resolve("ledger", 1min).value();
  rpc::Client client = rpc::Client::Connect(engine, {.shards = {ledger}}).value();
  for (std::string last;; engine.RunFor(20ms)) {
    const rpc::Answer answer = client.Invoke({.request = label, .timeout = 500ms});
    SayIfNew(last, "the ledger says: " + std::string(ToString(answer.status.code())));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3 && argc != 4) {
    std::cerr << "usage: cluster ETCD_URL LISTEN_ADDRESS [LABEL]\n";
    return 2;
  }
  const std::string etcd_url = argv[1];
  const std::string name = argc == 3 ? "ledger" : "writer";
  const char* secret = secure_getenv("CLUSTER_SECRET");
  fenceline::Engine engine =
      fenceline::Open("", {.secret = secret != nullptr ? secret : ""}).value();
  engine.Listen(argv[2]).value();

  const auto on_fenced = [](const fenceline::Status& why) {
    std::cout << "fenced: " << why.message() << '\n' << std::flush;
  };
  const fenceline::DirectoryOptions options{
      .etcd = {.endpoints = {etcd_url}}, .name = name, .on_fenced = on_fenced};
  const fenceline::Directory directory = fenceline::Directory::Join(engine, options).value();
  std::cout << "joined in epoch " << directory.epoch() << '\n' << std::flush;

  argc == 3 ? KeepLedger(engine) : Write(engine, directory, argv[3]);
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
