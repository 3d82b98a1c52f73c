#include <fenceline/fenceline.h>

#include <fstream>
#include <iostream>
#include <string>

namespace checkpoint = fenceline::checkpoint;

int main() try {
  const auto check = [](const fenceline::Status& status) {
    if (!status.ok()) throw fenceline::Error(status);
  };

  // The receiver, usually `fenceline receive`. value() throws if a step failed.
  fenceline::Engine store = fenceline::Open("tcp").value();
  const std::string address = store.Listen("127.0.0.1:0").value();
  const checkpoint::Receiver receiver =
      checkpoint::Receiver::Start(store, "saved", {.keep_listening = true, .keep = 3}).value();

  // A rank of the job.
  fenceline::Engine engine = fenceline::Open("tcp").value();
  const std::string weights = "hello, world\n";
  checkpoint::Sender sender =
      checkpoint::Sender::Start(engine, address, {.name = "step-100", .rank = 0}).value();
  check(sender.AddMemory("rank-0/weights", weights));  // Or AddPath(), or Open() for a Writer.
  check(sender.Commit());
  // Training goes on here.
  check(sender.Wait());  // The whole checkpoint, of all ranks, is in place and synced.

  // After a restart: this rank's files of the newest checkpoint.
  check(checkpoint::Fetcher::Start(engine, address, "restored", {.rank = 0}).value().Wait());
  std::cout << std::ifstream("restored/step-100/rank-0/weights").rdbuf();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
